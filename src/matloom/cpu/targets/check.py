"""Before a target is used, its primitives must agree with their fallbacks on this processor."""

import ctypes
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from matloom import jit
from matloom.cpu.targets import fallbacks
from matloom.cpu.targets.record import Target
from matloom.jit import F32, I32, I64, PTR, U8, U16, Builder, Pointer, Value, vectors

_TRIALS = 64


def _apply(code: Builder, name: str, primitive: Callable[..., Any], words: Pointer, lanes: int) -> Value:
    """Run a primitive on arbitrary bits, brought within its contract."""
    a, b, c = (words.vector(index * lanes, lanes) for index in range(3))
    count = (words[0] & 0xFF).to(I64) % (lanes + 1)
    match name:
        case "widen_half":
            return primitive(code, code.select(a & 0x7C00 == 0x7C00, a & 0xFC00, a).to(U16))
        case "narrow_half":
            return primitive(code, ((a & 0x8FFFFFFF) + (100 << 23) + (b & 0x08000000)).view(F32))
        case "narrow_bfloat":
            return primitive(code, (a | 1 << 23).view(F32))
        case "broadcast":
            return primitive(code, words[0], lanes)
        case "byte_pairs":
            return primitive(code, a & 0x7F7F7F7F, b)
        case "bfloat_dot":
            a, b = (each & 0x80708070 | 0x3F803F80 for each in (a, b))
            return primitive(code, (c & 0xFF).to(F32), a, b)
        case "load_partial":
            return primitive(code, words, count, lanes)
        case "store_partial":
            staged = code.buffer(I32, lanes)
            staged[0] = a
            primitive(code, staged, b, count)
            return staged.vector(0, lanes)
    return primitive(code, c, a, b)


def disagreements(target: Target) -> list[str]:
    """The names of the primitives that gave other bits than their fallbacks."""
    names, lanes = list(target.primitives), target.lanes(I32)
    code = Builder()
    with code.function("check", [PTR], returns=I64) as (data,):
        wrong = code.variable(I64, 0)
        with code.loop(_TRIALS) as trial:
            words = data.pointer(I32) + trial * lanes
            for bit, name in enumerate(names):
                own, fallback = (
                    _apply(code, name, getattr(of, name), words, lanes) for of in (target, fallbacks)
                )
                differ = vectors.fold((own.view(U8) ^ fallback.view(U8)).view(I64), operator.or_) != 0
                wrong.value |= differ.to(I64) << bit
        code.leave(wrong.value)
    samples = (np.arange((_TRIALS + 2) * lanes, dtype=np.uint32) + 1) ** 3 * np.uint32(0x9E3779B1)
    samples ^= samples >> 15
    samples[: 4 * lanes] = np.repeat(np.array([0xFFFFFFFF, 0x80808080, 0x80008000, 0x7F7F7F7F]), lanes)
    check = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(jit.load(code.text(), target.machine, "check"))
    mask = check(samples.tobytes())
    return [name for bit, name in enumerate(names) if mask >> bit & 1]

"""x86 with 512-bit vectors, and the dot products that later generations added."""

from dataclasses import replace

from matloom.cpu.targets.avx2 import AVX2, VNNI, VNNI_TUNING, X86
from matloom.cpu.targets.record import THIRTY_TWO_REGISTERS, Target, masked_load, masked_store
from matloom.jit import U16, Builder, Machine, Value, vectors

_FEATURES = f"{AVX2.machine.features},+avx512f,+avx512bw,+avx512dq,+avx512vl"


def _machine(extras: str = "") -> Machine:
    return Machine(X86, "x86-64", _FEATURES + extras, tuning=VNNI_TUNING if extras else "skylake-avx512")


def _bfloat_dot(code: Builder, sums: Value, a: Value, b: Value) -> Value:
    return code.intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, a, b)


def _narrow_bfloat(code: Builder, numbers: Value) -> Value:
    if numbers.type.lanes == 16:
        return code.intrinsic("x86.avx512bf16.cvtneps2bf16.512", U16.vector(16), numbers)
    parts = vectors.split(numbers, 16)
    pairs = zip(parts[1::2], parts[::2], strict=True)
    return vectors.join(
        [code.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", U16.vector(32), *it) for it in pairs]
    )


AVX512_BASE = Target(
    "avx512_base",
    _machine(),
    vector_bytes=64,
    shapes=THIRTY_TWO_REGISTERS,
    primitives={**AVX2.primitives, "load_partial": masked_load, "store_partial": masked_store},
)
AVX512_VNNI = replace(
    AVX512_BASE,
    name="avx512_vnni",
    machine=_machine(",+avx512vnni"),
    primitives={**AVX512_BASE.primitives, **VNNI},
)
AVX512_BF16 = replace(
    AVX512_BASE,
    name="avx512_bf16",
    machine=_machine(",+avx512vnni,+avx512bf16"),
    primitives={**AVX512_VNNI.primitives, "bfloat_dot": _bfloat_dot, "narrow_bfloat": _narrow_bfloat},
)

"""One frozen record per instruction set, and the choice among them."""

import os
import warnings
from dataclasses import replace
from functools import cache

from matloom.cpu import host
from matloom.cpu.targets.avx2 import AVX2, AVX2_VNNI
from matloom.cpu.targets.avx512 import AVX512_BASE, AVX512_BF16, AVX512_VNNI
from matloom.cpu.targets.check import disagreements
from matloom.cpu.targets.neon import NEON_BASE, NEON_DOTPROD
from matloom.cpu.targets.record import Target
from matloom.jit import Machine, once

__all__ = ["NAMES", "PORTABLE", "TARGETS", "Target", "current", "named", "runnable"]

PORTABLE = Target("portable", Machine(host.TRIPLE), vector_bytes=16, registers=16)

# The best first.
TARGETS = (AVX512_BF16, AVX512_VNNI, AVX512_BASE, AVX2_VNNI, AVX2, NEON_DOTPROD, NEON_BASE, PORTABLE)

# A family's name stands for the best of its members that the processor has.
_CHOICES = {
    "avx512": (AVX512_BF16, AVX512_VNNI, AVX512_BASE),
    "neon": (NEON_DOTPROD, NEON_BASE),
    **{target.name: (target,) for target in TARGETS},
}
NAMES = tuple(sorted(_CHOICES))


def _choices(name: str) -> tuple[Target, ...]:
    try:
        return _CHOICES[name.strip().lower()]
    except KeyError:
        raise ValueError(f"unknown CPU target {name!r}; the targets are {', '.join(NAMES)}") from None


def named(name: str) -> Target:
    """A target's record, whether or not it runs here."""
    return _choices(name)[0]


def _is_present(target: Target) -> bool:
    return all(feature[1:] in host.features() for feature in target.machine.features.split(",") if feature)


def _is_worthwhile(target: Target) -> bool:
    # Intel's bfloat16 dot product takes longer than the two multiply-adds that it replaces.
    return not target.has("bfloat_dot") or host.microarchitecture().startswith("znver")


@once
def _checked(target: Target) -> Target | None:
    """The target as this system runs it, or None with a warning if its instructions misbehave."""
    local = replace(
        target,
        machine=target.machine._replace(triple=host.TRIPLE),
        has_one_multiplier=host.microarchitecture() in ("znver1", "znver2"),
    )
    if host.microarchitecture() == "znver1":
        # Its masked loads take twenty cycles.
        local = replace(
            local, primitives={name: own for name, own in local.primitives.items() if name != "load_partial"}
        )
    if wrong := local.primitives and disagreements(local):
        message = (
            f"matloom's {target.name} target failed its check ({', '.join(wrong)}); using the next one down"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return local


def _best(candidates: tuple[Target, ...]) -> Target:
    for target in candidates:
        if _is_present(target) and _is_worthwhile(target) and (checked := _checked(target)):
            return checked
    return PORTABLE


@cache
def runnable(name: str) -> Target:
    """The named target, ready to run here: emulated, if the processor lacks it."""
    choices = _choices(name)
    present = [target for target in choices if _is_present(target)]
    if not present:
        return replace(choices[0], machine=_best(TARGETS).machine, emulated=True)
    return (len(choices) == 1 and _checked(present[0])) or _best(TARGETS[TARGETS.index(present[0]) :])


@cache
def current() -> Target:
    """The target of this process: the one that MATLOOM_TARGET names, else the best."""
    name = os.environ.get("MATLOOM_TARGET", "").strip()
    try:
        return runnable(name) if name else _best(TARGETS)
    except ValueError as error:
        raise ValueError(f"MATLOOM_TARGET: {error}") from None

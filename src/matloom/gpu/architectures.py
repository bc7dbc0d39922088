"""What the kernels need to know of each GPU generation, as data. It imports neither torch nor Triton."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


class Tile(NamedTuple):
    """One program's share of the result, and how it is computed.

    `depth` is the bytes of a row that one step of the inner loop takes, so that a tile needs the same shared
    memory in every format. `stages` is how many steps' loads are in flight.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns} tiles, {self.warps} warps, {self.stages} stages"


@dataclass(frozen=True, eq=False)
class Architecture:
    """A GPU generation. `tiles` maps a kind of work to its tile; the planners say which work is which."""

    name: str
    backend: Literal["cuda", "hip"]
    version: int | str
    shared_bytes: int  # the most that one block may have
    processors: int  # of a typical device, for compiling without one
    tiles: dict[str, Tile]
    # How float8 is multiplied. `widened`: as float16, for want of an instruction. `flushed`: the tensor cores
    # keep about 14 bits of a sum, so each step's sum is added to a float32 one. `native`: they keep enough.
    float8: Literal["widened", "flushed", "native"]

    @property
    def is_supported(self) -> bool:
        """Before Ampere there is no bfloat16, and Triton uses no tensor cores."""
        return not isinstance(self.version, int) or self.version >= 80

    @property
    def warp_size(self) -> int:
        return 64 if self.backend == "hip" else 32

    @property
    def has_copy_engine(self) -> bool:
        """Whether tiles can be moved by the tensor memory accelerator (TMA)."""
        return "matmul streamed" in self.tiles

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start while the one before it on the stream finishes."""
        return isinstance(self.version, int) and self.version >= 90


_AMPERE_TILES = {
    "matmul large": Tile(128, 256, 128, 8, 3),
    "matmul medium": Tile(64, 64, 128, 4, 4),
    "matmul skinny": Tile(16, 64, 256, 4, 4),
    "matmul scalar": Tile(64, 64, 64, 4, 3),
    "linear large": Tile(128, 128, 128, 8, 3),
    "linear skinny": Tile(16, 64, 256, 4, 4),
    "linear grouped": Tile(64, 128, 256, 4, 3),
    "linear grouped skinny": Tile(16, 128, 256, 4, 3),
    "linear pieces": Tile(32, 128, 256, 4, 2),
    "linear scalar": Tile(32, 64, 64, 4, 3),
    "linear scalar skinny": Tile(4, 128, 128, 4, 3),
    "attention 64": Tile(128, 64, 0, 4, 3),
    "attention 128": Tile(128, 64, 0, 8, 3),
    "attention 256": Tile(64, 32, 0, 4, 2),
    "attention skinny": Tile(16, 64, 0, 4, 2),
    "attention scalar": Tile(16, 16, 0, 4, 1),
}

SM_80 = Architecture("sm_80", "cuda", 80, 163 * 1024, 108, _AMPERE_TILES, "widened")

SM_89 = Architecture(
    "sm_89",
    "cuda",
    89,
    99 * 1024,
    128,
    _AMPERE_TILES
    | {
        "matmul large": Tile(128, 128, 128, 8, 3),
        "attention 128": Tile(128, 32, 0, 8, 3),
    },
    "flushed",
)

_HOPPER_TILES = _AMPERE_TILES | {
    "matmul streamed": Tile(128, 256, 128, 8, 4),
    "matmul large": Tile(128, 128, 128, 4, 3),
    "attention 128": Tile(128, 128, 0, 8, 3),
    "attention 256": Tile(64, 32, 0, 4, 3),
}

# Chosen by timing, which says nothing of other generations.
_HOPPER_ONLY_TILES = {
    "linear grouped 32": Tile(32, 128, 256, 4, 3),
    "linear grouped": Tile(64, 64, 256, 4, 3),
    "linear grouped 128": Tile(128, 128, 256, 8, 4),
    "attention 64": Tile(128, 64, 0, 8, 3),
    "attention streamed 64": Tile(64, 128, 0, 4, 2),
    "attention streamed 128": Tile(64, 64, 0, 4, 3),
}

SM_90 = Architecture("sm_90", "cuda", 90, 227 * 1024, 132, _HOPPER_TILES | _HOPPER_ONLY_TILES, "flushed")

# With four warps, Triton multiplies float32 as TF32 here whenever one operand was widened from 16 bits.
_BLACKWELL_TILES = _HOPPER_TILES | {
    "matmul scalar": Tile(32, 64, 64, 2, 3),
    "linear scalar": Tile(16, 64, 64, 2, 3),
    "linear scalar skinny": Tile(4, 64, 128, 2, 3),
}

SM_100 = Architecture("sm_100", "cuda", 100, 227 * 1024, 148, _BLACKWELL_TILES, "native")

# Its float8 is the `fnuz` kind, whose bits mean other numbers than those of e4m3fn and e5m2.
GFX942 = Architecture(
    "gfx942",
    "hip",
    "gfx942",
    64 * 1024,
    304,
    {kind: tile._replace(stages=min(tile.stages, 2)) for kind, tile in _AMPERE_TILES.items()}
    | {
        "matmul large": Tile(128, 128, 128, 4, 2),
        "linear scalar skinny": Tile(16, 64, 128, 4, 2),
        "attention 128": Tile(128, 64, 0, 4, 1),
        "attention 256": Tile(64, 32, 0, 4, 1),
        "attention skinny": Tile(16, 64, 0, 4, 1),
    },
    "widened",
)

ARCHITECTURES = {record.name: record for record in (SM_80, SM_89, SM_90, SM_100, GFX942)}


def nearest_architecture(name: str) -> Architecture:
    """The record for a device such as `sm_86` or `gfx90a`: its own, or that of its closest relative."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name.startswith("gfx"):
        return replace(GFX942, name=name, version=name)
    version = int(name.removeprefix("sm_"))
    relative = SM_100 if version // 10 in (10, 11) else SM_89
    return replace(
        relative, name=name, version=version, float8=relative.float8 if version >= 89 else "widened"
    )

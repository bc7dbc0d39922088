"""The size of the step that is timed."""

from dataclasses import dataclass

MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True)
class Workload:
    """`blocks` feed-forward blocks of a transformer, trained with AdamW. `dtype` is that of the products."""

    tokens: int
    width: int
    hidden: int
    blocks: int
    dtype: str
    device: str

    @property
    def flops(self) -> int:
        return 12 * self.tokens * self.width * self.hidden * self.blocks

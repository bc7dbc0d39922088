"""A model as the planner sees it: how many weights of each kind, and what attention costs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    """Alike attention layers. `cached` is values per token and layer, the flops are per query and key."""

    layers: int
    kv_heads: int
    cached: int
    prefill_flops: int
    decode_flops: int
    window: int | None = None
    chunked: bool = False

    def kept(self, context: int) -> int:
        """Tokens in the cache."""
        return min(context, self.window or context)

    def pairs(self, length: int) -> float:
        """Pairs of query and key in a causal pass over `length` tokens."""
        span = self.kept(length)
        if self.chunked and span:
            chunks, rest = divmod(length, span)
            return (chunks * span * (span + 1) + rest * (rest + 1)) / 2
        return span * (span + 1) / 2 + (length - span) * span


@dataclass(frozen=True)
class Experts:
    """Routed experts. Shared ones serve every token, so they count among the model's dense weights."""

    layers: int = 0
    count: int = 1
    per_token: int = 1
    weights: int = 0

    @property
    def active(self) -> int:
        return self.weights // self.count * self.per_token


@dataclass(frozen=True)
class Model:
    """Sizes, and parameters by the way that they are used."""

    name: str
    layers: int
    width: int
    heads: int
    vocabulary: int
    attention: tuple[Attention, ...]
    dense: int  # matrices that multiply every token
    table: int  # embeddings, which are only looked up
    head: int  # the output matrix; when `tied` it is also the table, and counts once
    tied: bool
    vectors: int  # norms and biases
    attention_width: int  # values per token that a layer's attention makes
    feed_forward_width: int  # and its feed-forward part, on average
    experts: Experts = Experts()
    tower: int = 0  # an image encoder, held in memory and idle for text
    state: int = 0  # values per sequence in recurrent layers
    context: int | None = None
    generates: bool = True
    quantizes_only_experts: bool = False
    notes: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        untied_head = 0 if self.tied else self.head
        return self.dense + self.experts.weights + self.table + untied_head + self.vectors + self.tower

    @property
    def active_parameters(self) -> int:
        """All but the experts that a token is not routed to."""
        return self.parameters - self.experts.weights + self.experts.active

"""The parameters of a layer's parts: attention of each kind, feed-forward networks and experts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from matloom.planner.models.config import Config
from matloom.planner.models.families import Family
from matloom.planner.models.shape import Attention, Experts
from matloom.planner.parsing import show

FULL, SLIDING, CHUNKED, LINEAR = (f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear"))


@dataclass
class Tally:
    """Running totals over a model's layers."""

    matrices: int = 0
    vectors: int = 0

    def linear(self, inputs: int, outputs: int, bias: bool, times: int = 1) -> None:
        self.matrices += times * inputs * outputs
        self.vectors += times * outputs * bias


class Blocks:
    """Counts a config's layers into `tally`."""

    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.family = config, family
        self.layers = config.size("num_hidden_layers", most=10_000)
        self.width = config.size("hidden_size", most=1_000_000)
        self.heads = config.size("num_attention_heads", most=10_000)
        self.tally = Tally()
        self.state = 0
        norms = 1 if config.flag(family.parallel_block) else family.norms
        self.tally.vectors += self.layers * (norms * family.norm_vectors * self.width + family.layer_scalars)

    def attention(self) -> tuple[tuple[Attention, ...], int]:
        """The kinds of attention layer, and the values per token that one makes."""
        kinds = Counter(self._layer_types())
        if recurrent := kinds.pop(LINEAR, 0):
            self._delta_net(recurrent)
        count = self._latent if self.family.latent else self._grouped
        costs, made = count(self.layers - recurrent)
        window_keys = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
        return tuple(
            Attention(layers, *costs, self._window(window_keys.get(kind)), kind == CHUNKED)
            for kind, layers in kinds.items()
        ), made

    def _window(self, key: str | None) -> int | None:
        return (self.config.count(key) or None) if key else None

    def _layer_types(self) -> list[str]:
        config, scheme = self.config, self.family.windows
        known = [FULL, SLIDING, CHUNKED, *([LINEAR] if self.family.output_gate else [])]
        if listed := config.listed("layer_types"):
            if strange := [kind for kind in listed if kind not in known]:
                raise ValueError(f"layers of type {show(strange[0])} cannot be counted")
            if len(listed) < self.layers:
                raise ValueError(f"layer_types has {len(listed)} entries for {self.layers} layers")
            return listed[: self.layers]
        if self.family.output_gate:
            return self._full_every(config.size("full_attention_interval"), LINEAR)
        if scheme == "pattern":
            spelled = config.get("sliding_window_pattern")  # a period, or letters such as LLLG
            period = len(spelled) if isinstance(spelled, str) else config.count("sliding_window_pattern")
            return self._full_every(period or 1, SLIDING)
        if scheme == "chunked":
            return self._full_every(config.size("no_rope_layer_interval", 4), CHUNKED)
        if scheme == "upper" and config.flag("use_sliding_window"):
            return [FULL if i < config.count("max_window_layers") else SLIDING for i in range(self.layers)]
        return [SLIDING if scheme == "all" else FULL] * self.layers

    def _full_every(self, period: int, otherwise: str) -> list[str]:
        return [otherwise if (i + 1) % period else FULL for i in range(self.layers)]

    def _grouped(self, layers: int) -> tuple[tuple[int, int, int, int], int]:
        config, family, tally = self.config, self.family, self.tally
        head = self.width // self.heads
        if family.own_head_width:
            head = config.size("head_dim", head, most=100_000)
        kv_heads = 1 if config.flag(family.multi_query) else config.size("num_key_value_heads", self.heads)
        if not head or kv_heads > self.heads:
            raise ValueError(
                f"{self.heads} heads do not suit width {self.width} and {kv_heads} key-value heads"
            )
        queries, cached = self.heads * head, 2 * kv_heads * head
        projected = queries * (2 if family.output_gate else 1) + cached
        tally.linear(self.width, projected, config.flag(family.qkv_bias), layers)
        tally.linear(queries, self.width, config.flag(family.output_bias), layers)
        if config.flag(family.qk_norm):
            normed = self.heads + kv_heads if family.qk_norm_per_head else 2
            tally.vectors += layers * normed * head * family.qk_norm_vectors
        tally.vectors += layers * self.heads * family.sinks
        return (kv_heads, cached, 4 * queries, 4 * queries), projected + queries

    def _latent(self, layers: int) -> tuple[tuple[int, int, int, int], int]:
        config, tally, heads = self.config, self.tally, self.heads
        rank, rotary, plain, value = map(
            config.size, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        bias = config.flag(self.family.qkv_bias)
        query_rank = config.count("q_lora_rank")
        tally.linear(self.width, query_rank, bias, layers)
        tally.linear(query_rank or self.width, heads * (plain + rotary), False, layers)
        tally.linear(self.width, rank + rotary, bias, layers)
        tally.linear(rank, heads * (plain + value), False, layers)
        tally.linear(heads * value, self.width, bias, layers)
        tally.vectors += layers * (query_rank + rank)
        # Prefill expands keys and values; decoding attends to the latent vectors themselves.
        expanded = 2 * heads * (plain + rotary + value)
        return (1, rank + rotary, expanded, 2 * heads * (2 * rank + rotary)), expanded

    def _delta_net(self, layers: int) -> None:
        key_heads, key, value_heads, value, kernel = (
            self.config.size(f"linear_{name}")
            for name in (
                "num_key_heads",
                "key_head_dim",
                "num_value_heads",
                "value_head_dim",
                "conv_kernel_dim",
            )
        )
        values = value_heads * value
        convolved = 2 * key_heads * key + values
        self.tally.linear(self.width, convolved + values + 2 * value_heads, False, layers)
        self.tally.linear(values, self.width, False, layers)
        self.tally.vectors += layers * (convolved * kernel + 2 * value_heads + value)
        self.state = layers * (values * key + convolved * kernel)

    def feed_forward(self) -> tuple[Experts, int]:
        """The routed experts, and the inner values per token that an average layer makes."""
        config, family = self.config, self.family
        sparse, experts, used = self._sparse_layers(), Experts(), 0
        if plain := self.layers - sparse:
            usual = family.feed_forward_ratio and int(
                self.width * config.ratio("expansion_ratio", family.feed_forward_ratio)
            )
            inner = config.size(family.dense_width, usual)
            self._network(self.tally, inner, plain)
            used += plain * inner
        if sparse and family.expert_width:
            count, inner = config.size("num_experts", most=100_000), config.size(family.expert_width)
            per_token = config.size("num_experts_per_tok", most=count)
            routed = Tally()
            self._network(routed, inner, sparse * count)
            self.tally.vectors += routed.vectors
            experts = Experts(sparse, count, per_token, routed.matrices)
            self.tally.linear(self.width, count, family.router_bias, sparse)
            shared = config.count(family.shared_width) if family.shared_width else 0
            shared = shared or inner * config.count("n_shared_experts")
            if shared:
                self._network(self.tally, shared, sparse)
            self.tally.linear(self.width, family.shared_gate, False, sparse)
            used += sparse * (per_token * inner + shared)
        return experts, used * (3 if family.gated else 2) // self.layers

    def _network(self, tally: Tally, inner: int, times: int) -> None:
        bias = self.config.flag(self.family.feed_forward_bias)
        tally.linear(self.width, inner * (2 if self.family.gated else 1), bias, times)
        tally.linear(inner, self.width, bias, times)

    def _sparse_layers(self) -> int:
        config = self.config
        if not self.family.expert_width or config.optional("num_experts", 0) == 0:
            return 0
        if (kinds := config.listed("mlp_layer_types")) is not None:
            return kinds[: self.layers].count("sparse")
        if (chosen := self._layer_numbers("moe_layers")) is not None:
            return len(chosen)
        step = config.size("decoder_sparse_step", 1) * config.size("interleave_moe_layer_step", 1)
        frequency, dense = config.size("moe_layer_freq", 1), self._layer_numbers("mlp_only_layers") or set()
        return sum(
            (i + 1) % step == 0 and i % frequency == 0 and i not in dense
            for i in range(config.count("first_k_dense_replace"), self.layers)
        )

    def _layer_numbers(self, key: str) -> set[int] | None:
        listed = self.config.listed(key)
        if listed and not all(isinstance(number, int) for number in listed):
            raise ValueError(f"{key} must list layer numbers, not {show(listed)}")
        return None if listed is None else set(listed) & set(range(self.layers))

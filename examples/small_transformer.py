"""A small language model over bytes, in plain PyTorch, and text to train it on."""

from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256


@dataclass(frozen=True)
class Size:
    width: int = 256
    layers: int = 2
    head_width: int = 64
    context: int = 128


class Embedding(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Embedding(size.context, size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.head_width = size.width, size.head_width
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # The number of heads follows from the width, so a rank may hold just some of them.
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.feed_forward_norm(x))))


def transformer(size: Size, seed: int = 0) -> nn.Sequential:
    """From (batch, tokens) bytes to the logits of each next one."""
    torch.manual_seed(seed)
    blocks = [Block(size) for _ in range(size.layers)]
    return nn.Sequential(
        Embedding(size), *blocks, nn.LayerNorm(size.width), nn.Linear(size.width, VOCABULARY)
    )


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@cache
def _text() -> Tensor:
    """The language reference that comes with Python."""
    return torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)


def batch(step: int, sequences: int, context: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets, the same for a step whenever it is asked for."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(_text()) - context, (sequences, 1), generator=generator)
    tokens = _text()[starts + torch.arange(context + 1)].long()
    return tokens[:, :-1], tokens[:, 1:]

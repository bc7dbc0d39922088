"""A Hugging Face causal language model, and its speed, memory and distance from float32."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from matloom.bench.peers import optional_module

PROMPT_TOKENS = 512
DECODED_TOKENS = 8  # in one timed call

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by architecture and version


def load(name: str) -> tuple[Any, Any]:
    """The model in float32, and the first tokens of our passage as a batch of one."""
    torch, transformers = optional_module("torch"), optional_module("transformers")
    if not (torch and transformers):
        raise ImportError(
            "the model suite needs PyTorch and transformers: pip install 'matloom[torch]' transformers"
        )
    transformers.logging.disable_progress_bar()
    try:
        options = {"trust_remote_code": False}
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # the hub, the tokenizer and the files each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name!r} as a causal language model: {cause}") from error
    passage = files("matloom.bench").joinpath("passage.txt").read_text(encoding="utf-8")
    positions = getattr(model.config, "max_position_embeddings", None) or 2 * PROMPT_TOKENS
    count = min(PROMPT_TOKENS, positions - DECODED_TOKENS)
    tokens = tokenizer(passage, return_tensors="pt", verbose=False).input_ids[:, : max(count, 0)]
    if not tokens.numel():
        raise ValueError(f"{name!r} has no tokenizer, or too short a context, to read a text")
    return model.eval().requires_grad_(False), tokens


def twin(model: Any, dtype: Any) -> Any:
    """Another model in `dtype`, which shares the parameters that have it already."""
    parameters = {
        id(each): type(each)(each.data.to(dtype), requires_grad=False) for each in model.parameters()
    }
    return copy.deepcopy(model, parameters)


def weight_bytes(model: Any) -> int:
    return sum({each.data_ptr(): each.nbytes for each in (*model.parameters(), *model.buffers())}.values())


def log_probabilities(model: Any, tokens: Any, output_layer: Any = None) -> Any:
    """Of each next token. `output_layer` stands in for the model's own."""

    def replace(_: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        return None if output_layer is None else output_layer(inputs[0].float())

    with model.get_output_embeddings().register_forward_hook(replace):
        return model(tokens, use_cache=False).logits[0].float().log_softmax(-1)


def divergence(reference: Any, other: Any) -> float:
    """The mean KL divergence of one set of log-probabilities from the other, in nats."""
    return max(float((reference.exp() * (reference - other)).sum(-1).mean()), 0.0)


def timers(model: Any, tokens: Any) -> tuple[Callable[[], float], Callable[[], float]]:
    """Functions that time a prefill, and decoding after it. Call them in that order."""
    accepted = inspect.signature(model.forward).parameters
    # As in `generate`, only the last position goes through the output layer.
    options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})
    prefilled = {}

    def prefill() -> float:
        start = time.perf_counter()
        prefilled.update(model(tokens, **options))
        return time.perf_counter() - start

    def decode() -> float:
        cache_name = next((name for name in _CACHE_NAMES if name in prefilled), None)
        if cache_name is None:
            raise ValueError(f"{type(model).__name__} keeps no cache to decode from")
        output = copy.deepcopy(prefilled)
        start = time.perf_counter()
        for _ in range(DECODED_TOKENS):
            output = model(output["logits"][:, -1:].argmax(-1), **{cache_name: output[cache_name]}, **options)
        return time.perf_counter() - start

    return prefill, decode

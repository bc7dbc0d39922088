"""What the planner's tests share: the reference data, a small config, and transformers' own counts."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT.parent / "shared" / "planner"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="the reference data is absent")

SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 100,
}
# Two layers of attention, feed-forward and two norms; then the table, the head and the last norm.
SMALL_LLAMA_PARAMETERS = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96 + 2 * 64) + 2 * 100 * 64 + 64


def transformers_count(config) -> int:
    """The parameters of the model that transformers builds for a config object, on the meta device."""
    import torch
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(config, "vision_config", None) is not None:
        build = transformers.AutoModelForImageTextToText.from_config
    else:
        build = named or transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build(config).parameters())

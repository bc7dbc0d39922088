"""The image encoders and projectors of multimodal models."""

from __future__ import annotations

from collections.abc import Callable

from matloom.planner.models.config import Config

# The language model inside each multimodal type, for configs that do not name it.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "llava": "llama",
    "mistral3": "mistral",
    "paligemma": "gemma",
    **{name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    **{name: f"{name}_text" for name in ("qwen3_5", "qwen3_5_moe")},
}

_VIT_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 16,
    "vision_use_head": True,
}
_QWEN_VIT = {
    "depth": 32,
    "embed_dim": 1280,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
}


def tower_parameters(kind: str, outer: Config, text_width: int) -> int | None:
    """The parameters of a model's `vision_config` and projector; None if they cannot be counted."""
    values = outer.section("vision_config")
    if kind.startswith("qwen") and kind in TEXT_TYPES:
        return _qwen(kind, Config(values, _QWEN_VIT))
    count = _TOWERS.get(kind)
    return count(Config(values, _VIT_BASE), outer, text_width) if count else None


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _block(width: int, inner: int) -> int:
    """A transformer layer with biases and two LayerNorms."""
    return 4 * _linear(width, width) + _linear(width, inner) + _linear(inner, width) + 4 * width


def _vit(vision: Config) -> tuple[int, int]:
    """The width, and the parameters of patches, positions, layers and the closing norm."""
    width, patch = vision.size("hidden_size"), vision.size("patch_size")
    layers = vision.size("num_hidden_layers") * _block(width, vision.size("intermediate_size"))
    embeddings = vision.size("num_channels", 3) * patch**2 + (vision.size("image_size") // patch) ** 2
    return width, embeddings * width + layers + 2 * width


def _siglip(vision: Config) -> tuple[int, int]:
    width, body = _vit(vision)
    pooling = _block(width, vision.size("intermediate_size")) - width
    return width, body + width + pooling * vision.flag("vision_use_head")


def _clip(vision: Config) -> tuple[int, int]:
    width, body = _vit(vision)
    return width, body + 4 * width  # the class token, its position, and an opening norm


def _pixtral(vision: Config) -> tuple[int, int]:
    width = vision.size("hidden_size")
    layer = width * (4 * width + 3 * vision.size("intermediate_size") + 2)
    patches = vision.size("num_channels", 3) * vision.size("patch_size") ** 2 * width
    return width, patches + width + vision.size("num_hidden_layers") * layer


def _gemma3(vision: Config, outer: Config, text_width: int) -> int:
    width, tower = _siglip(vision)
    return tower + width * text_width + width


def _paligemma(vision: Config, outer: Config, text_width: int) -> int:
    width, tower = _siglip(vision)
    return tower + _linear(width, vision.size("projection_dim", text_width))


def _llava(vision: Config, outer: Config, text_width: int) -> int | None:
    towers = {"clip_vision_model": _clip, "siglip_vision_model": _siglip, "pixtral": _pixtral}
    count = towers.get(vision.text("model_type") or "clip_vision_model")
    if count is None or isinstance(outer.get("vision_feature_layer"), list):
        return None
    width, tower = count(vision)
    biased = outer.get("multimodal_projector_bias") is not False
    return tower + (width + text_width + 2 * biased) * text_width


def _mistral3(vision: Config, outer: Config, text_width: int) -> int:
    width, tower = _pixtral(vision)
    merger = width + (width * outer.size("spatial_merge_size", 2)) ** 2
    return tower + merger + (width + text_width + 2 * outer.flag("multimodal_projector_bias")) * text_width


def _llama4(vision: Config, outer: Config, text_width: int) -> int:
    inputs, outputs = vision.size("projector_input_dim"), vision.size("projector_output_dim")
    adapter = vision.size("intermediate_size") * inputs + outputs**2
    return _clip(vision)[1] + adapter + vision.size("vision_output_dim") * text_width


def _qwen(kind: str, vision: Config) -> int:
    first = kind == "qwen2_vl"
    width = vision.size("embed_dim" if first else "hidden_size")
    inner = int(width * vision.ratio("mlp_ratio", 4)) if first else vision.size("intermediate_size")
    merged = width * vision.size("spatial_merge_size") ** 2
    merger = _linear(merged, merged) + _linear(
        merged, vision.size("hidden_size" if first else "out_hidden_size")
    )
    patches = 3 * vision.size("temporal_patch_size") * vision.size("patch_size") ** 2 * width
    depth, block = vision.size("depth"), _block(width, inner)
    if first:
        return patches + depth * block + merger + 2 * width
    if kind == "qwen2_5_vl":  # gated, with RMS norms
        return patches + depth * (block + _linear(width, inner) - 2 * width) + merger + width
    taps = len(vision.listed("deepstack_visual_indexes") or []) if kind.startswith("qwen3_vl") else 0
    positions = vision.size("num_position_embeddings") * width
    return patches + positions + depth * block + merger + 3 * width + taps * (merger + 2 * merged)


_TOWERS: dict[str, Callable[[Config, Config, int], int | None]] = {
    "gemma3": _gemma3,
    "llama4": _llama4,
    "llava": _llava,
    "mistral3": _mistral3,
    "paligemma": _paligemma,
}

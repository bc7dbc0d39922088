"""From a transformers config to a `Model`, with the parameter count that transformers would give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from matloom.planner.models.blocks import Blocks
from matloom.planner.models.config import Config
from matloom.planner.models.families import Family, families
from matloom.planner.models.shape import Model
from matloom.planner.models.towers import TEXT_TYPES, tower_parameters
from matloom.planner.parsing import show

MAX_PARAMETERS = 10**15

_OLDER_TYPES = {"RefinedWeb": "falcon", "RefinedWebModel": "falcon"}
_KV_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv")
_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


def count_model(name: str, values: Mapping[str, Any]) -> Model:
    """The model that a config describes. What cannot be counted exactly is a ValueError."""
    try:
        model = _count(name, Config(values))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if model.parameters > MAX_PARAMETERS:
        raise ValueError(
            f"{name}: {model.parameters:.3g} parameters is past the limit of {MAX_PARAMETERS:.0e}"
        )
    return model


def _count(name: str, outer: Config) -> Model:
    outer_type = _model_type(outer)
    nested = outer.section("text_config")
    values = dict(nested or outer.values)
    kind = Config(values).text("model_type") or outer_type
    kind = TEXT_TYPES.get(kind, _OLDER_TYPES.get(kind, kind))
    if kind not in families():
        raise _uncountable(kind, outer)
    if nested and (tied := _tied(outer_type, outer)) is not None:
        values["tie_word_embeddings"] = tied
    family = families()[kind]
    defaults = family.defaults | (family.nested_defaults if nested else {})
    family, changes = _variant(kind, family, Config(values, defaults), outer_type)
    config = Config(values | changes, defaults)
    for rule in family.refused:
        if config.flag(rule):
            raise ValueError(f"the architecture {kind!r} cannot be counted with `{rule}`")
    model = _language_model(name, config, family)
    model = _encoder(model, kind, config) if family.encoder else model
    return _with_outer_parts(model, outer, outer_type)


def _tied(kind: str, outer: Config) -> bool | None:
    """Whether a multimodal model ties its head; None where its `text_config` decides."""
    stated = None if outer.get("tie_word_embeddings") is None else outer.flag("tie_word_embeddings")
    if kind in ("gemma3", "paligemma", "mistral3"):
        return stated is not False
    if kind.startswith("qwen3"):
        return bool(stated)
    return None if kind == "llama4" else stated or None


def _architecture(config: Config) -> str:
    return str((config.listed("architectures") or [""])[0])


def _model_type(config: Config) -> str:
    if kind := config.text("model_type"):
        return kind
    for head in _LANGUAGE_HEADS:
        stem = _architecture(config).removesuffix(head).lower()
        for kind in (*families(), *TEXT_TYPES):
            if stem == kind.replace("_", "").replace("-", ""):
                return kind
    if _architecture(config):
        raise _uncountable(_architecture(config), config)
    raise ValueError("it has no model_type, so it is not a transformers config")


def _uncountable(kind: str, config: Config) -> ValueError:
    named = _architecture(config)
    return ValueError(
        f"the architecture {show(kind)}{f' ({show(named)})' if named not in ('', kind) else ''} cannot be "
        "counted; for a rough plan give its size instead, such as 7B"
    )


def _variant(kind: str, family: Family, config: Config, outer_type: str) -> tuple[Family, dict[str, Any]]:
    """For architectures whose keys interact or are nested: the family, and the keys in their usual form."""
    if kind == "falcon":
        newer = config.flag("new_decoder_architecture") or outer_type == "RefinedWeb"
        norms = (
            config.size("num_ln_in_parallel_attn", 2 if newer else 1) if config.flag("parallel_attn") else 2
        )
        single = config.flag("multi_query") and not newer
        grouped = config.get("num_kv_heads") or config.get("n_head_kv") if newer else None
        return replace(family, norms=norms, multi_query=single), dict.fromkeys(_KV_KEYS, grouped)
    if kind == "gpt_bigcode":
        return family, dict.fromkeys(_KV_KEYS)
    if kind == "ernie4_5_moe":
        layers = config.size("num_hidden_layers", most=10_000)
        last = config.optional("moe_layer_end_index", -1)
        end = layers if last is None or last < 0 else min(layers, last + 1)
        span = range(config.count("moe_layer_start_index"), end)
        step = config.size("moe_layer_interval", 1)
        return family, {"moe_layers": [i for i in span if (i + 1) % step == 0]}
    if kind == "opt":
        closing = config.flag("do_layer_norm_before") and not config.flag("_remove_final_layer_norm")
        return replace(family, outer_norms=int(closing)), {}
    if kind == "mpt":
        attention = config.text("attn_config.attn_type")
        grouped = config.get("attn_config.kv_n_heads") if attention == "grouped_query_attention" else None
        return replace(family, multi_query=attention == "multiquery_attention"), {_KV_KEYS[0]: grouped}
    if kind == "dbrx":
        return family, {
            "num_key_value_heads": config.size("attn_config.kv_n_heads"),
            "intermediate_size": config.size("ffn_config.ffn_hidden_size"),
            "num_experts": config.size("ffn_config.moe_num_experts"),
            "num_experts_per_tok": config.size("ffn_config.moe_top_k"),
        }
    if kind == "gpt_neo" and (kinds := config.listed("attention_layers")):
        return family, {"layer_types": [f"{'sliding' if k == 'local' else 'full'}_attention" for k in kinds]}
    return family, {}


def _language_model(name: str, config: Config, family: Family) -> Model:
    blocks = Blocks(config, family)
    attention, attention_width = blocks.attention()
    experts, feed_forward_width = blocks.feed_forward()
    tally, width = blocks.tally, blocks.width
    vocabulary = config.size("vocab_size")
    embedding = config.size("word_embed_proj_dim", width)
    if embedding != width:
        tally.linear(embedding, width, False, times=2)
    positions = 0
    if config.flag(family.learned_positions):
        positions = config.size("max_position_embeddings") + family.position_offset
    tally.vectors += family.outer_norms * family.norm_vectors * width
    tally.vectors += vocabulary * config.flag(family.head_bias)
    notes = []
    if config.count("num_nextn_predict_layers"):
        notes.append("The checkpoint's multi-token prediction layers are left out, as in transformers.")
    return Model(
        name=name,
        layers=blocks.layers,
        width=width,
        heads=blocks.heads,
        vocabulary=vocabulary,
        attention=attention,
        dense=tally.matrices,
        table=vocabulary * embedding + positions * width,
        head=vocabulary * embedding,
        tied=config.flag("tie_word_embeddings"),
        vectors=tally.vectors,
        attention_width=attention_width,
        feed_forward_width=feed_forward_width,
        experts=experts,
        state=blocks.state,
        context=config.optional("max_position_embeddings", most=10**10),
        notes=tuple(notes),
    )


def _encoder(model: Model, kind: str, config: Config) -> Model:
    """A BERT: every token sees every other, nothing is cached, and the head depends on the task."""
    width, architecture = model.width, _architecture(config)
    layer = width * (width + 1)
    labels = (len(config.section("id2label")) or config.size("num_labels", 2)) * (width + 1)
    # Untied, the output bias is held twice.
    prediction = layer + 2 * width + model.vocabulary * (1 if model.tied or kind == "distilbert" else 2)
    heads = {
        "ForMaskedLM": prediction,
        "LMHeadModel": prediction,
        "ForCausalLM": prediction,
        "ForPreTraining": prediction + layer + 2 * (width + 1),
        "ForSequenceClassification": layer + labels,
        "ForTokenClassification": labels,
        "ForQuestionAnswering": labels,
    }
    task = next((task for task in heads if architecture.endswith(task)), None)
    if task is None and architecture and not architecture.endswith("Model"):
        raise _uncountable(kind, config)
    pooler = 0 if kind == "distilbert" else layer
    extra = heads[task] if task else pooler
    return replace(
        model,
        attention=tuple(replace(a, cached=0, prefill_flops=2 * a.prefill_flops) for a in model.attention),
        table=model.table + config.count("type_vocab_size") * width,
        head=model.head if extra >= prediction else 0,
        vectors=model.vectors + extra,
        generates=False,
    )


def _with_outer_parts(model: Model, outer: Config, outer_type: str) -> Model:
    notes, tower = list(model.notes), 0
    others = [key for key in ("vision_config", "audio_config") if outer.get(key)]
    if others == ["vision_config"] and (counted := tower_parameters(outer_type, outer, model.width)):
        tower = counted
        notes.append(f"The image encoder ({tower:,} parameters) is counted in memory; speeds are for text.")
    elif others:
        raise _uncountable(outer_type, outer)
    architecture = _architecture(outer)
    if model.generates and architecture and not architecture.endswith(_LANGUAGE_HEADS):
        notes.append(f"{show(architecture)} is counted with a language-model head.")
    quantization = Config(outer.section("quantization_config"))
    if method := quantization.text("quant_method"):
        notes.append(f"The checkpoint is quantized ({show(method)}); the plan is for the precision shown.")
    exempt = quantization.listed("modules_to_not_convert") or []
    only_experts = model.experts.layers > 0 and any(str(module).endswith("*.self_attn") for module in exempt)
    return replace(model, tower=tower, quantizes_only_experts=only_experts, notes=tuple(notes))

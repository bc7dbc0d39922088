"""What a user's `model` stands for: a file, a built-in name, a bare size or a Hugging Face name."""

from __future__ import annotations

import math
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from matloom.planner.files import MAX_BYTES, read_data, read_json
from matloom.planner.models.counting import MAX_PARAMETERS, count_model
from matloom.planner.models.shape import Model
from matloom.planner.parsing import candidates, parse_number, show, squash, unknown, whole_number, words

_OFFLINE_WAYS = (
    "offline, give a config.json or its folder, a built-in name such as llama-3-70b, or a size (70B)"
)
_HUB_NAME = re.compile(
    r"(?:https?://(?:huggingface\.co|hf\.co)/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})/?", re.ASCII
)
_HUB_SECONDS = 10
_TUNINGS = {"instruct", "chat", "it", "hf", "base", "meta"}
_SMALLEST = 10**6


@cache
def built_in() -> dict[str, dict[str, Any]]:
    """The configs of the models that work offline."""
    return read_data("models")


def find_model(model: object) -> Model:
    if isinstance(model, os.PathLike):
        return _from_path(Path(os.path.expanduser(model)))
    if isinstance(model, int | float):
        return _from_size(model)
    if not isinstance(model, str) or not model.strip():
        raise ValueError(f"model must be a name, a size or the path of a config.json, not {show(model)}")
    name = model.strip()
    path = os.path.expanduser(model)
    if os.path.isfile(path) or os.path.isfile(os.path.join(path, "config.json")):
        return _from_path(Path(path))
    if parse_number(name) is not None:
        return _from_size(name)
    if not name.lower().endswith(".json") and (found := _from_built_in(name)):
        return found
    if os.path.exists(path) or name.lower().endswith(".json"):
        return _from_path(Path(path))
    if repository := _HUB_NAME.fullmatch(name):
        return _from_hub(repository[1])
    if "/" in name or os.sep in name:
        return _from_path(Path(path))
    ways = "or give a Hugging Face name (owner/model), a config.json, or a size such as 70B"
    raise unknown("model", name, built_in(), f"`matloom plan --list` shows the built-in ones, {ways}")


def _from_path(path: Path) -> Model:
    file = path / "config.json" if os.path.isdir(path) else path
    if not os.path.exists(file):
        raise ValueError(f"there is no file {show(str(file))}")
    return count_model(str(path), read_json(file))


def _from_built_in(name: str) -> Model | None:
    models = built_in()
    if "/" in name:
        found = [key for key, config in models.items() if config["source"].lower() == name.lower()]
    else:
        untuned = " ".join(word for word in words(name) if word not in _TUNINGS)
        found = candidates(name, models) or candidates(untuned, models)
        found = found or [
            key for key, c in models.items() if squash(c["source"].split("/")[1]) == squash(name)
        ]
    if not found:
        return None
    taken, *others = found
    model = count_model(taken, models[taken])
    if "/" in name or squash(name) == squash(taken):
        return model
    rivals = f"; it could also be {', '.join(others)}" if others else ""
    return replace(model, notes=(f"{show(name)} was taken as {taken}{rivals}.", *model.notes))


def _from_size(size: object) -> Model:
    """A dense Llama with the usual proportions, and exactly `size` parameters."""
    parameters = whole_number("a model's size", size, MAX_PARAMETERS, kilo=1000)
    if parameters < _SMALLEST:
        raise ValueError(f"a model of {parameters:,} parameters is too small to plan; sizes read 135M or 70B")
    # Layers hold about 12 × width² weights, and there is one for every 110 of width.
    ideal = (parameters * 110 / 12) ** (1 / 3)
    head = 128 if ideal > 1500 else 32
    step = 1024 if ideal > 3500 else 4 * head
    width = step * max(1, round(ideal / step))
    heads, vocabulary = width // head, min(128_000, parameters // (16 * width))
    kv_heads = math.gcd(heads, 8)
    layers = max(1, round((parameters - 2 * vocabulary * width) / (12 * width**2)))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width * 13 // 4,
        "vocab_size": vocabulary,
    }
    model = count_model(str(size).strip(), config)
    assumed = (
        f"Only the size is known, so a dense Llama-like model is assumed: {layers} layers of width {width}, "
        f"{heads} heads, {kv_heads} key-value heads and a vocabulary of {vocabulary:,}."
    )
    return replace(model, dense=model.dense + parameters - model.parameters, notes=(assumed,))


def _from_hub(repository: str) -> Model:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        path = hub.try_to_load_from_cache(repository, "config.json")
        if not isinstance(path, str):
            if hub.constants.HF_HUB_OFFLINE:
                raise ConnectionError("HF_HUB_OFFLINE is set")
            # Asked first because it fails at once, where a download retries for half a minute.
            address = hub.hf_hub_url(repository, "config.json")
            if (hub.get_hf_file_metadata(address, timeout=_HUB_SECONDS).size or 0) > MAX_BYTES:
                raise ValueError(f"its config.json is larger than the limit of {MAX_BYTES // 10**6} MB")
            path = hub.hf_hub_download(repository, "config.json", etag_timeout=_HUB_SECONDS)
    except errors.GatedRepoError:
        problem = "it is gated: accept its licence on Hugging Face and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "there is no such folder or Hugging Face model, or it is private"
    except errors.HfHubHTTPError as error:
        status = getattr(error.response, "status_code", "an error")
        problem = (
            "it has no config.json" if status == 404 else f"Hugging Face answered {status}; it may be gated"
        )
    except Exception as error:  # which errors mean "no network" depends on the hub's HTTP library
        refused = type(error) is ValueError or isinstance(error, errors.HFValidationError)
        problem = str(error) if refused else f"the network or Hugging Face is unreachable ({error})"
    else:
        return count_model(repository, read_json(Path(path)))
    raise ValueError(f"cannot fetch {repository}: {problem}; {_OFFLINE_WAYS}")

"""Matrix multiplication at the hardware's limit, in every precision."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from matloom.cpu.quantized import codecs as _codecs  # noqa: F401 (It registers the formats.)
from matloom.cpu.runtime.threads import get_threads, set_threads
from matloom.formats import Weights, load, save
from matloom.lazy import import_late as _import_late

if TYPE_CHECKING:
    from matloom import gpu as gpu
    from matloom import torch as torch
    from matloom.api.attention import attention
    from matloom.api.convolution import avg_pool2d, conv2d, max_pool2d
    from matloom.api.explain import explain
    from matloom.api.linear import linear
    from matloom.api.lstm import lstm
    from matloom.api.matmul import matmul
    from matloom.api.models import load_model
    from matloom.api.pack import pack
    from matloom.lm.answers import Completion
    from matloom.lm.model import LanguageModel
    from matloom.planner import Plan, plan, rank_hardware
    from matloom.ufunc.switch import enabled

__all__ = [
    "Completion",
    "LanguageModel",
    "Plan",
    "Weights",
    "attention",
    "avg_pool2d",
    "conv2d",
    "enabled",
    "explain",
    "get_threads",
    "linear",
    "load",
    "load_model",
    "lstm",
    "matmul",
    "max_pool2d",
    "pack",
    "plan",
    "rank_hardware",
    "save",
    "set_threads",
]
__version__ = "0.1.0"

# These are imported when they are first used, which keeps `import matloom` quick.
_MODULES = {
    "attention": "api.attention",
    **dict.fromkeys(("avg_pool2d", "conv2d", "max_pool2d"), "api.convolution"),
    "enabled": "ufunc.switch",
    "explain": "api.explain",
    "load_model": "api.models",
    "LanguageModel": "lm.model",
    "Completion": "lm.answers",
    "linear": "api.linear",
    "lstm": "api.lstm",
    "matmul": "api.matmul",
    "pack": "api.pack",
    **dict.fromkeys(("Plan", "plan", "rank_hardware"), "planner"),
}


def __getattr__(name: str) -> Any:
    if name in ("gpu", "torch"):
        return import_module(f"matloom.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'matloom' has no attribute {name!r}")
    globals()[name] = getattr(_import_late(f"matloom.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})

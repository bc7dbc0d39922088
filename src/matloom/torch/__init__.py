"""matloom under PyTorch: `accelerate` for layers, `enabled` for torch's own products, `shard` for ranks."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("matloom.torch needs PyTorch: pip install 'matloom[torch]'") from error

# Modules that register swaps or overrides are imported here.
from matloom.torch import aten as aten
from matloom.torch import dtensor as dtensor
from matloom.torch import functional as functional
from matloom.torch import images as images
from matloom.torch import lstm as lstm
from matloom.torch import sdpa as sdpa
from matloom.torch import transformer as transformer
from matloom.torch.models import accelerate
from matloom.torch.sharding import shard
from matloom.torch.switch import enabled

__all__ = ["accelerate", "enabled", "shard"]

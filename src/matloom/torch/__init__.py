"""matloom under PyTorch: `accelerate` for a model's layers, and `enabled` for torch's own products."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("matloom.torch needs PyTorch: pip install 'matloom[torch]'") from error

# Modules that register swaps or overrides are imported here.
from matloom.torch.models import accelerate
from matloom.torch.switch import enabled

__all__ = ["accelerate", "enabled"]

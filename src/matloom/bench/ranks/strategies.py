"""A training step that is mostly products, in one process and under each strategy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import matloom
from matloom.bench.ranks.workload import MICROBATCHES_PER_RANK, Workload

# A rank's parameters, and what leaves the whole batch's gradients in them.
Split = tuple[nn.Module, Callable[[], Any]]


class Block(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.norm, self.dtype = nn.LayerNorm(work.width), getattr(torch, work.dtype)
        self.up, self.down = nn.Linear(work.width, work.hidden), nn.Linear(work.hidden, work.width)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return x + self.down(functional.silu(self.up(self.norm(x))))


def _whole(model: nn.Module, inputs: Tensor, targets: Tensor, mesh: DeviceMesh | None = None) -> Split:
    return model, lambda: functional.mse_loss(model(inputs), targets).backward()


def _own_rows(mesh: DeviceMesh, *tensors: Tensor) -> list[Tensor]:
    return [each.chunk(mesh.size())[mesh.get_local_rank()].clone() for each in tensors]


def _data(model: nn.Sequential, inputs: Tensor, targets: Tensor, mesh: DeviceMesh) -> Split:
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group(), gradient_as_bucket_view=True)
    inputs, targets = _own_rows(mesh, inputs, targets)
    return model, _whole(wrapped, inputs, targets)[1]


def _sharded(model: nn.Sequential, inputs: Tensor, targets: Tensor, mesh: DeviceMesh) -> Split:
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    inputs, targets = _own_rows(mesh, inputs, targets)
    return _whole(model, inputs, targets)


def _tensor(model: nn.Sequential, inputs: Tensor, targets: Tensor, mesh: DeviceMesh) -> Split:
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return _whole(model, inputs, targets)


def _pipeline(model: nn.Sequential, inputs: Tensor, targets: Tensor, mesh: DeviceMesh) -> Split:
    rank, ranks = mesh.get_local_rank(), mesh.size()
    own = model[len(model) * rank // ranks : len(model) * (rank + 1) // ranks]
    stage = PipelineStage(own, rank, ranks, inputs.device, group=mesh.get_group())
    schedule = Schedule1F1B(stage, MICROBATCHES_PER_RANK * ranks, loss_fn=functional.mse_loss)
    return own, lambda: schedule.step(*[inputs] * stage.is_first, target=targets, return_outputs=False)


_STRATEGIES = {"data": _data, "sharded": _sharded, "tensor": _tensor, "pipeline": _pipeline}


@dataclass
class Trainer:
    model: nn.Module
    backward: Callable[[], Any]
    optimizer: torch.optim.Optimizer

    def step(self) -> None:
        self.backward()
        self.update()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def first_gradients(self) -> dict[str, Tensor]:
        """Take a step, and give its gradients whole."""
        self.backward()
        found: dict[str, Any] = {name: each.grad for name, each in self.model.named_parameters()}
        whole = {
            name: (each.full_tensor() if isinstance(each, DTensor) else each).clone()
            for name, each in found.items()
        }
        self.update()
        return whole


def trainer(work: Workload, strategy: str, mesh: DeviceMesh | None, *, accelerated: bool) -> Trainer:
    """The same model and batch every time. Without a mesh, this process has all of both."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(*(Block(work) for _ in range(work.blocks))).to(work.device)
        inputs, targets = (torch.randn(work.tokens, work.width).to(work.device) for _ in range(2))
    if accelerated:
        matloom.torch.accelerate(model)
    own, backward = (
        _whole(model, inputs, targets)
        if mesh is None
        else _STRATEGIES[strategy](model, inputs, targets, mesh)
    )
    # One call cannot update both DTensors and plain tensors.
    kinds = dict.fromkeys(map(type, own.parameters()))
    groups = [{"params": [each for each in own.parameters() if type(each) is kind]} for kind in kinds]
    return Trainer(own, backward, torch.optim.AdamW(groups, lr=1e-5, fused=True))

"""Train one small transformer over several ranks. Every strategy gives the losses of one process.

torchrun --standalone --nproc-per-node 2 examples/train_parallel.py --strategy data --checkpoints run
torchrun --standalone --nproc-per-node 4 examples/train_parallel.py --strategy tensor --mesh 2x2
"""

import argparse
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import checkpoints
import torch
import torch.distributed as dist
from small_transformer import Block, Size, batch, loss_of, transformer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import matloom

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}

# From the whole batch's inputs and targets to its loss, leaving the gradients in this rank's parameters.
Step = Callable[[Tensor, Tensor], Tensor]


def autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bfloat16")


def split_batch(model: nn.Module, mesh: DeviceMesh, options: argparse.Namespace) -> Step:
    def step(*whole: Tensor) -> Tensor:
        inputs, targets = (each.chunk(mesh.size())[mesh.get_local_rank()] for each in whole)
        with autocast(options):
            loss = loss_of(model(inputs), targets)
        loss.backward()
        mean = loss.detach() / mesh.size()
        dist.all_reduce(mean, group=mesh.get_group())
        return mean

    return step


def data(model: nn.Sequential, mesh: DeviceMesh, options: argparse.Namespace) -> tuple[nn.Module, Step]:
    """Each rank has the whole model, and a part of the batch."""
    wrapped = DistributedDataParallel(
        model, process_group=mesh.get_group("data"), gradient_as_bucket_view=True
    )
    return wrapped, split_batch(wrapped, mesh["data"], options)


def sharded(model: nn.Sequential, mesh: DeviceMesh, options: argparse.Namespace) -> tuple[nn.Module, Step]:
    """The same, but a rank keeps only a part of each parameter, and gathers a block's when it needs them."""
    for module in (*(each for each in model if isinstance(each, Block)), model):
        fully_shard(module, mesh=mesh["data"])
    return model, split_batch(model, mesh["data"], options)


def tensor(model: nn.Sequential, mesh: DeviceMesh, options: argparse.Namespace) -> tuple[nn.Module, Step]:
    """Each rank has some of every block's heads and hidden units."""
    plan = {
        # As one DTensor, the input of query, key and value has its gradient reduced once, not thrice.
        "attention_norm": PrepareModuleOutput(
            output_layouts=Replicate(), desired_output_layouts=Replicate(), use_local_output=False
        ),
        **dict.fromkeys(("query", "key", "value", "up"), ColwiseParallel()),
        **dict.fromkeys(("output", "down"), RowwiseParallel()),
    }
    for block in model:
        if isinstance(block, Block):
            parallelize_module(block, mesh["model"], plan)
    if mesh["data"].size() > 1:
        return sharded(model, mesh, options)
    return model, split_batch(model, mesh["data"], options)


def pipeline(model: nn.Sequential, mesh: DeviceMesh, options: argparse.Namespace) -> tuple[nn.Module, Step]:
    """Each rank has some consecutive blocks, and the batch flows through them in pieces."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    edges = [0, *(1 + options.layers * each // ranks for each in range(1, ranks)), len(model)]
    own = model[edges[rank] : edges[rank + 1]]
    stage = PipelineStage(own, rank, ranks, next(own.parameters()).device)
    schedule = SCHEDULES[options.schedule](stage, options.microbatches, loss_fn=loss_of)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        losses = []
        with autocast(options):
            schedule.step(*[inputs] * stage.is_first, target=targets, losses=losses)
        mean = torch.stack(losses).detach().mean() if losses else torch.zeros((), device=inputs.device)
        dist.broadcast(mean, ranks - 1)
        return mean

    return own, step


STRATEGIES = {each.__name__: each for each in (data, sharded, tensor, pipeline)}


def mesh_shape(options: argparse.Namespace, ranks: int) -> tuple[int, int]:
    """Over how many ranks the batch is split, and over how many the model. Every rank refuses the same."""
    shape = (ranks, 1) if options.strategy in ("data", "sharded") else (1, ranks)
    if options.mesh:
        if options.strategy != "tensor" or not re.fullmatch("[0-9]+x[0-9]+", options.mesh):
            raise ValueError(
                f"--mesh is for --strategy tensor, and takes DATAxTENSOR, as in 2x2: {options.mesh}"
            )
        shape = tuple(map(int, options.mesh.split("x")))
        if shape[0] * shape[1] != ranks:
            raise ValueError(
                f"a mesh of {options.mesh} needs {shape[0] * shape[1]} ranks, and {ranks} are running"
            )
    if options.width % Size.head_width:
        raise ValueError(f"--width must be a multiple of {Size.head_width}, not {options.width}")
    if options.sequences % shape[0]:
        raise ValueError(f"{options.sequences} sequences do not divide among {shape[0]} ranks")
    if options.strategy == "tensor" and (heads := options.width // Size.head_width) % shape[1]:
        raise ValueError(f"{heads} heads do not divide among {shape[1]} ranks")
    if options.strategy == "pipeline" and min(options.layers, options.microbatches) < ranks:
        raise ValueError(
            f"{ranks} stages need as many layers and microbatches, "
            f"not {options.layers} and {options.microbatches}"
        )
    if options.strategy == "pipeline" and options.sequences % options.microbatches:
        raise ValueError(
            f"{options.sequences} sequences do not divide into {options.microbatches} microbatches"
        )
    return shape


def join(options: argparse.Namespace) -> DeviceMesh:
    """Meet the other ranks. Without torchrun, this process is the only one."""
    shape = mesh_shape(options, int(os.environ.get("WORLD_SIZE", 1)))
    timeout = timedelta(seconds=options.timeout)
    if options.device == "cuda":
        if (index := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise ValueError(f"local rank {index} needs a GPU, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(index)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo", timeout=timeout, **alone)
    torch.set_num_threads(matloom.get_threads())  # This rank's share of the machine's cores.
    mesh = init_device_mesh(options.device, shape, mesh_dim_names=("data", "model"))
    for group in mesh.get_all_groups():  # They start with torch's default of half an hour.
        dist.distributed_c10d._set_pg_timeout(timeout, group)
    return mesh


def train(options: argparse.Namespace, mesh: DeviceMesh) -> None:
    size = Size(width=options.width, layers=options.layers, context=options.context)
    model = matloom.torch.accelerate(transformer(size)).to(options.device)
    model, run_step = STRATEGIES[options.strategy](model, mesh, options)
    # One call cannot update both DTensors and plain tensors.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    folder, settings = options.checkpoints, f"{size} on {options.sequences} sequences"
    done = checkpoints.resume(folder, model, optimizer, settings) if folder else 0
    if done and dist.get_rank() == 0:
        print(f"resumed after step {done}", flush=True)
    for step in range(done + 1, options.steps + 1):
        optimizer.zero_grad()
        loss = run_step(
            *(each.to(options.device) for each in batch(step - 1, options.sequences, size.context))
        )
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)
        if folder and (step % options.save_every == 0 or step == options.steps):
            checkpoints.save(folder, step, model, optimizer, settings)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", choices=STRATEGIES, default="data")
    parser.add_argument(
        "--mesh", metavar="DATAxTENSOR", help="for tensor: also split the batch, as sharded does"
    )
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b", help="for pipeline")
    parser.add_argument("--microbatches", type=positive, default=4, help="for pipeline")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16"], default="float32", help="of the products"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--sequences", type=positive, default=8, help="in a step, over all ranks")
    for name in ("width", "layers", "context"):
        parser.add_argument(f"--{name}", type=positive, default=getattr(Size, name))
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--save-every", type=positive, default=10, metavar="STEPS")
    parser.add_argument(
        "--timeout", type=positive, default=300, metavar="SECONDS", help="of a wait for a rank"
    )
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        mesh = join(options)
        with matloom.torch.enabled():  # `accelerate` takes the layers, and this the model's attention.
            train(options, mesh)
    except (ValueError, OSError) as error:
        print(f"rank {os.environ.get('RANK', 0)}: {error}", file=sys.stderr)
        return 2
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())

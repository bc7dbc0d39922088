"""Checkpoints of a training run through `torch.distributed.checkpoint`, in a folder that all ranks share.

A checkpoint is written under another name and renamed once it is whole, and only then does the last one go.
Parameters keep their names under every strategy, so any strategy resumes any other's, on any number of ranks.
"""

import os
import re
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import Optimizer

# Each stage of a pipeline has an optimizer of its own. Flattened, their entries do not collide.
_OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


def _steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def _state(model: nn.Module, optimizer: Optimizer) -> dict:
    weights, moments = get_state_dict(model, optimizer, options=_OPTIONS)
    return {"model": weights, "optimizer": moments}


def save(folder: Path, step: int, model: nn.Module, optimizer: Optimizer, settings: str) -> None:
    unfinished = folder / "unfinished"
    if dist.get_rank() == 0:
        shutil.rmtree(unfinished, ignore_errors=True)
    dist.barrier()
    # It returns once every rank's files are on disk, and raises on all ranks if one fails.
    dcp.save({**_state(model, optimizer), "settings": settings}, checkpoint_id=unfinished)
    if dist.get_rank() == 0:
        unfinished.rename(folder / f"step-{step}")
        directory = os.open(folder, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
        for older in _steps(folder)[:-1]:
            shutil.rmtree(folder / f"step-{older}")
    dist.barrier()


def resume(folder: Path, model: nn.Module, optimizer: Optimizer, settings: str) -> int:
    """Load the last checkpoint, if there is one, and return the number of steps that it had taken."""
    folder.mkdir(parents=True, exist_ok=True)
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, max(_steps(folder), default=0))
    if len(set(seen)) > 1:
        raise ValueError(f"all ranks must share {folder}, but the last steps that they find there are {seen}")
    if not (step := seen[0]):
        return 0
    path, saved = folder / f"step-{step}", {"settings": ""}
    try:
        dcp.load(saved, checkpoint_id=path)
        if saved["settings"] != settings:
            raise ValueError(f"{path} was trained with {saved['settings']}, not {settings}")
        state = _state(model, optimizer)
        dcp.load(state, checkpoint_id=path)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise ValueError(f"{path} is damaged: {cause!r}") from None
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=_OPTIONS,
    )
    return step

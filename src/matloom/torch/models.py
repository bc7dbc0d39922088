"""`accelerate`: a model's layers run on matloom."""

from typing import TypeVar

from torch import nn

from matloom.torch.registry import MODEL_STEPS, swap_for, swapped_class

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    modules = list(model.modules())
    classes = [(module, swapped_class(module, swap)) for module in modules if (swap := swap_for(module))]
    changes = [step(model, modules) for step in MODEL_STEPS]
    for module, new in classes:
        module.__class__ = new
    for change in filter(None, changes):
        change()
    return model

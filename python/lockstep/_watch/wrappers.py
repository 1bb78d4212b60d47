"""Sees through what wraps a model: DDP, DataParallel and torch.compile."""

import inspect
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def to_hook(model: nn.Module) -> nn.Module:
    """A loop may call the module inside DDP, but inside torch.compile a hook would be traced."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def innermost(model: nn.Module) -> nn.Module:
    while hasattr(model, "_orig_mod") or isinstance(model, DistributedDataParallel | nn.DataParallel):
        model = next(model.children())
    return model


def only_wraps(model: nn.Module, inner: nn.Module) -> bool:
    return not model._parameters and all(child is inner for child in model.children())


def named_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], loosely: bool) -> dict[str, Any]:
    """The same names, whether the caller gave them by place or by keyword. With `loosely`, also whether or not a
    wrapper of the script's own lies around the model."""
    inner = model._modules.get("module")
    named_by = innermost(inner if loosely and inner is not None and only_wraps(model, inner) else model)
    formals = inspect.signature(type(named_by).forward).parameters.values()
    names = [formal.name for formal in formals if formal.kind == formal.POSITIONAL_OR_KEYWORD][1:]
    named = {names[place] if place < len(names) else str(place): value for place, value in enumerate(args)}
    return named | dict(sorted(kwargs.items()))

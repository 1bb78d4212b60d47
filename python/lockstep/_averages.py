"""Finds what a script keeps as a moving average of its model."""

import gc
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ._files import Tensors
from ._model_state import tensors_of

UNRELATED = 0.7  # relative to the model's weights; another model's are about 1.4 away


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in tensors.items() if not nn.parameter.is_lazy(each)}


def is_twin(module: nn.Module, own: Tensors) -> bool:
    """A teacher may have the model's shapes too, but not its weights."""
    theirs, trained = tensors_of(module), {id(each) for each in own.values()}
    if shapes_of(theirs) != shapes_of(own) or any(id(each) in trained or each.is_meta for each in theirs.values()):
        return False
    if any(type(each) not in (torch.Tensor, nn.Parameter) for each in [*own.values(), *theirs.values()]):
        return True  # each rank would decide by its own shard
    with torch.no_grad():
        gaps = [float((theirs[name].to(each) - each).norm()) for name, each in own.items()]
        return sum(gap**2 for gap in gaps) <= UNRELATED**2 * sum(float(each.norm()) ** 2 for each in own.values())


def copies_of(own: Tensors) -> list[Any]:
    """The script's dictionaries and lists that hold a copy of each trained parameter."""
    trained = {name: each for name, each in own.items() if each.requires_grad}
    if not trained or any(type(each) is not nn.Parameter for each in own.values()):
        return []
    first, found = next(iter(trained)), []
    for holder in gc.get_objects():
        if type(holder) in (dict, OrderedDict) and first in holder:
            pairs = [(holder.get(name), each) for name, each in trained.items()]
        elif type(holder) is list and len(holder) in (len(own), len(trained)):
            pairs = list(zip(holder, (own if len(holder) == len(own) else trained).values(), strict=True))
        else:
            continue
        if all(_is_copy(*pair) for pair in pairs):
            found.append(holder)
    return found


def _is_copy(copy: Any, parameter: torch.Tensor) -> bool:
    return (
        type(copy) is torch.Tensor
        and (copy.shape, copy.layout, copy.device) == (parameter.shape, torch.strided, parameter.device)
        and not copy.requires_grad
        and copy.data_ptr() != parameter.data_ptr()
        and torch.equal(copy, parameter.detach().to(copy.dtype))
    )

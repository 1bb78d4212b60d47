"""Finds the float32 tensors that an optimizer holds in place of a model's 16-bit parameters."""

from collections.abc import Sequence

import torch
from torch import nn

from .._measure.host import Tensors
from .._torch.names import unwrapped
from .._torch.tripwires import plain_type


def masters_of(module: nn.Module, held: Sequence[torch.Tensor]) -> Tensors:
    """By the names of their copies. It is empty unless each of `held` is, or rounds to, one of the module's."""
    own = {unwrapped(name): each for name, each in module.named_parameters() if each.requires_grad}
    if len(own) != len(held) or any(
        plain_type(each) not in (torch.Tensor, nn.Parameter) for each in [*own.values(), *held]
    ):
        return {}
    unclaimed = {id(each): each for each in held}
    copies = {name: each for name, each in own.items() if unclaimed.pop(id(each), None) is None}
    masters: Tensors = {}
    for name, copy in copies.items():
        master = next((each for each in unclaimed.values() if _rounds_to(each, copy)), None)
        if master is None:
            return {}
        masters[name] = unclaimed.pop(id(master))
    return masters


def _rounds_to(master: torch.Tensor, copy: torch.Tensor) -> bool:
    return (
        master.shape == copy.shape
        and copy.element_size() == 2 < master.element_size()
        and torch.equal(master.detach().to(copy), copy)
    )

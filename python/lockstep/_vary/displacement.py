"""Zeros hide paths: behind LoRA's zero matrix or a zero gate, a wrong branch changes next to nothing in a few steps.
So both sides of the logic run move their weights off the start alike, as a part of the first update."""

import zlib
from collections.abc import Iterable
from functools import partial

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .._find.model_state import held_by
from .._measure.held import pieces_of
from .._measure.host import Tensors, drawn_like
from .._measure.sums import is_plain
from .._torch.sharding import assign, whole

DISPLACED = "displaced"
SHARE = 0.01  # of each weight; and the size that a tensor of zeros gets


def displace(parameters: Iterable[tuple[str, torch.Tensor]], gradients: Tensors) -> None:
    """Only what the training moves itself, since a copy of any other may have been taken for good."""
    for name, parameter in parameters:
        gradient = gradients.get(f"grad/{name}")
        if gradient is not None and parameter.is_floating_point() and any(map(torch.any, pieces_of(gradient))):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = whole(parameter)
            shares = drawn_like(values, partial(torch.randn, generator=generator, dtype=torch.float64, device="cpu"))
            assign(parameter, shares.mul_(SHARE).mul_(values if values.any() else 1).add_(values))


def keeps_own_weights(optimizer: Optimizer) -> bool:
    """Whether it has a copy of them, from which it would overwrite the displaced ones."""
    with torch._C.DisableTorchFunction():
        held = held_by(optimizer)
        weight = next((each.detach() for each in held if each.requires_grad and is_plain(each) and each.any()), None)
        own = {id(each) for each in held}
        return weight is not None and any(
            isinstance(each, torch.Tensor)
            and is_plain(each)
            and id(each) not in own
            and each.shape == weight.shape
            and (each.detach().to(weight) - weight).norm() <= SHARE * weight.norm()
            for each in tree_leaves(list(vars(optimizer).values()))
        )

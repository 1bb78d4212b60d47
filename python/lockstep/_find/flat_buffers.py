"""Where named parameters lie in the flat buffers that an optimizer holds, or holds each rank's slice of."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._measure.host import Tensors
from .._torch.tripwires import plain_type
from .model_state import held_by


class Fragment(NamedTuple):
    """What one rank has of one parameter."""

    shape: torch.Size  # of the whole
    place: int  # in the rank's buffer
    first: int  # of the parameter's elements
    length: int


@dataclass
class FlatBuffer:
    own: torch.Tensor  # this rank's slice
    settings: dict[str, Any]  # its parameter group
    fragments: dict[str, Fragment]
    is_spread: bool
    ranks: Any = None  # the process group over which it is, if not all

    def named(self, part: torch.Tensor) -> Tensors:
        """The whole tensors in `own`, or in anything of its shape. All ranks must ask at once."""
        sizes = [each.shape.numel() for each in self.fragments.values()]
        joined = part.new_zeros(sum(sizes))
        wholes = list(zip(self.fragments.items(), joined.split(sizes), strict=True))
        for (_, (_, place, first, length)), whole in wholes:
            whole[first : first + length] = part.detach()[place : place + length]
        if self.is_spread:
            _add_over_ranks(joined, self.ranks)
        return {name: whole.view(fragment.shape).clone() for (name, fragment), whole in wholes}

    def put_back(self, part: torch.Tensor, name: str, values: torch.Tensor) -> None:
        _, place, first, length = self.fragments[name]
        part.data[place : place + length] = values.detach().flatten()[first : first + length]


def _add_over_ranks(tensor: torch.Tensor, ranks: Any = None) -> None:
    """It may be offloaded, and NCCL takes nothing from the host."""
    sent = tensor.cuda() if tensor.is_cpu and dist.get_backend(ranks) == "nccl" else tensor
    dist.all_reduce(sent, group=ranks)
    tensor.copy_(sent)


def buffers_by_values(parameters: Tensors, optimizer: Optimizer) -> list[FlatBuffer]:
    """None, unless its buffers hold the values of all these parameters, and else only zeros."""
    held = held_by(optimizer)
    are_plain = all(plain_type(each) in (torch.Tensor, nn.Parameter) for each in [*held, *parameters.values()])
    if not held or not are_plain or any(each.dim() != 1 for each in held):
        return []
    is_spread = sum(map(len, held)) < sum(each.numel() for each in parameters.values())
    if is_spread and not (dist.is_available() and dist.is_initialized()):
        return []
    unplaced, buffers = dict(parameters), []
    for group in optimizer.param_groups:
        for own in group["params"]:
            whole, begin = _joined_over_ranks(own.detach()) if is_spread else (own.detach(), 0)
            if (places := _places_in(whole, unplaced)) is None:
                return []
            fragments = {
                name: _overlap(parameters[name].shape, place - begin, len(own)) for name, place in places.items()
            }
            buffers.append(FlatBuffer(own, group, fragments, is_spread))
    return [] if unplaced else buffers


def _overlap(shape: torch.Size, place: int, room: int) -> Fragment:
    low, high = max(place, 0), min(place + shape.numel(), room)
    return Fragment(shape, low, low - place, high - low) if low < high else Fragment(shape, 0, 0, 0)


def _joined_over_ranks(own: torch.Tensor) -> tuple[torch.Tensor, int]:
    """And the place of this rank's slice in that."""
    lengths = len(own) * (torch.arange(dist.get_world_size(), device=own.device) == dist.get_rank())
    _add_over_ranks(lengths)
    whole, begin = own.new_zeros(int(lengths.sum())), int(lengths[: dist.get_rank()].sum())
    whole[begin : begin + len(own)] = own
    _add_over_ranks(whole)
    return whole, begin


def _places_in(whole: torch.Tensor, unplaced: Tensors) -> dict[str, int] | None:
    """Parameters with equal values are taken to lie in the model's order."""
    places, place, names = {}, 0, list(unplaced)
    while place < len(whole):
        fitting = (name for name in names if _lies_at(whole[place:], unplaced[name]))
        if (name := next(fitting, None)) is not None:
            places[name] = place
            place += unplaced.pop(name).numel()
            names = names[names.index(name) + 1 :] + names[: names.index(name)]
        elif whole[place] == 0:  # padding
            place += 1
        else:
            return None
    return places


def _lies_at(rest: torch.Tensor, parameter: torch.Tensor) -> bool:
    values = parameter.detach().flatten()
    return all(torch.equal(rest[:count].to(values), values[:count]) for count in (min(8, len(values)), len(values)))

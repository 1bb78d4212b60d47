"""Sees named parameters in the flat buffers that an optimizer holds, or holds each rank's slice of, as in ZeRO."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._link.files import unwrapped
from .._measure.host import Tensors
from .._torch.tripwires import plain_type
from .model_state import held_by


@dataclass
class _Buffer:
    own: torch.Tensor  # this rank's slice
    begin: int
    length: int  # of the whole
    places: dict[str, int]  # of the parameters in that

    def whole(self, part: torch.Tensor) -> torch.Tensor:
        """All ranks must ask at once."""
        joined = part.new_zeros(self.length)
        joined[self.begin : self.begin + len(part)] = part.detach()
        if self.length > len(self.own):
            dist.all_reduce(joined)
        return joined

    def put_back(self, part: torch.Tensor, name: str, values: torch.Tensor) -> None:
        first = self.places[name] - self.begin
        low, high = max(first, 0), min(first + values.numel(), len(part))
        if low < high:
            part.data[low:high] = values.detach().flatten()[low - first : high - first]


class _Group(ChainMap[str, Any]):
    """The settings of a parameter group, for other parameters."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value


class FlatShards:
    def __init__(self, real: Optimizer, buffers: list[_Buffer], parameters: Tensors) -> None:
        self.real = real
        self._buffers = buffers
        dtypes = {name: buffer.own.dtype for buffer in buffers for name in buffer.places}
        self.masters: Tensors = {
            name: torch.empty_like(each, dtype=dtypes[name]).requires_grad_() for name, each in parameters.items()
        }
        self.optimizer = object.__new__(type(real))  # as it would be with those
        vars(self.optimizer).update(vars(real), state={})
        self._gather(gradients=False)

    @contextmanager
    def unflattened(self, gradients: bool) -> Iterator[None]:
        """Within this, `masters` and `optimizer` have the state, and any change to them counts."""
        self._gather(gradients)
        yield
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for buffer in self._buffers:
                for name in buffer.places:
                    master = self.masters[name]
                    buffer.put_back(buffer.own, name, master)
                    if gradients and master.grad is not None and buffer.own.grad is not None:
                        buffer.put_back(buffer.own.grad, name, master.grad)
                    for slot, part in self._flat_slots(buffer).items():
                        if slot in self.optimizer.state[master]:
                            buffer.put_back(part, name, self.optimizer.state[master][slot])

    def holders(self) -> list[torch.Tensor]:
        return [each for buffer in self._buffers for each in [buffer.own, *self._flat_slots(buffer).values()]]

    def _flat_slots(self, buffer: _Buffer) -> Tensors:
        slots = self.real.state.get(buffer.own, {})
        return {slot: each for slot, each in slots.items() if torch.is_tensor(each) and each.shape == buffer.own.shape}

    def _gather(self, gradients: bool) -> None:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for buffer in self._buffers:
                for name, values in self._named(buffer, buffer.own).items():
                    self.masters[name].data = values
                    self.masters[name].grad = None
                    if buffer.own in self.real.state:
                        self.optimizer.state[self.masters[name]] = dict(self.real.state[buffer.own])
                for slot, part in self._flat_slots(buffer).items():
                    for name, values in self._named(buffer, part).items():
                        self.optimizer.state[self.masters[name]][slot] = values
                if gradients and buffer.own.grad is not None:
                    for name, values in self._named(buffer, buffer.own.grad).items():
                        self.masters[name].grad = values
        places = {id(buffer.own): buffer.places for buffer in self._buffers}
        groups: list[Any] = [
            _Group({"params": [self.masters[name] for each in group["params"] for name in places[id(each)]]}, group)
            for group in self.real.param_groups
        ]
        self.optimizer.param_groups = groups

    def _named(self, buffer: _Buffer, part: torch.Tensor) -> Tensors:
        whole = buffer.whole(part)
        return {
            name: whole[place : place + self.masters[name].numel()].view(self.masters[name].shape).clone()
            for name, place in buffer.places.items()
        }


def flat_shards_of(module: nn.Module, optimizers: Sequence[Optimizer]) -> FlatShards | None:
    """Nothing, unless one optimizer's buffers hold the values of all its trained parameters, and else only zeros."""
    parameters: Tensors = {unwrapped(name): each for name, each in module.named_parameters() if each.requires_grad}
    held = held_by(optimizers[0]) if len(optimizers) == 1 else []
    with torch._C.DisableTorchFunction():
        are_plain = all(plain_type(each) in (torch.Tensor, nn.Parameter) for each in [*held, *parameters.values()])
        if not held or not parameters or not are_plain or any(each.dim() != 1 for each in held):
            return None
        is_whole = sum(map(len, held)) >= sum(each.numel() for each in parameters.values())
        if not is_whole and not (dist.is_available() and dist.is_initialized()):
            return None
        unplaced, buffers = dict(parameters), []
        for own in held:
            lengths = torch.tensor([len(own)], device=own.device)
            if not is_whole:
                lengths = lengths * (torch.arange(dist.get_world_size(), device=own.device) == dist.get_rank())
                dist.all_reduce(lengths)
            buffer = _Buffer(own, 0 if is_whole else int(lengths[: dist.get_rank()].sum()), int(lengths.sum()), {})
            buffers.append(buffer)
            if not _place(buffer, unplaced):
                return None
    return None if unplaced else FlatShards(optimizers[0], buffers, parameters)


def _place(buffer: _Buffer, unplaced: Tensors) -> bool:
    """Parameters with equal values are taken to lie in the model's order."""
    whole, place, names = buffer.whole(buffer.own), 0, list(unplaced)
    while place < len(whole):
        fitting = (name for name in names if _lies_at(whole[place:], unplaced[name]))
        if (name := next(fitting, None)) is not None:
            buffer.places[name] = place
            place += unplaced.pop(name).numel()
            names = names[names.index(name) + 1 :] + names[: names.index(name)]
        elif whole[place] == 0:  # padding
            place += 1
        else:
            return False
    return True


def _lies_at(rest: torch.Tensor, parameter: torch.Tensor) -> bool:
    values = parameter.detach().flatten()
    return all(torch.equal(rest[:count].to(values), values[:count]) for count in (min(8, len(values)), len(values)))

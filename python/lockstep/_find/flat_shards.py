"""Shows flat buffers as named parameters, with an optimizer for each buffer, since ZeRO updates them one by one."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._measure.digests import fingerprint
from .._measure.host import Tensors
from .._torch.names import unwrapped
from .flat_buffers import FlatBuffer, buffers_by_values
from .model_state import held_by
from .zero import buffers_of_zero


class _Group(ChainMap[str, Any]):
    """The settings of a parameter group, for other parameters."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value


class FlatShards:
    def __init__(self, real: Optimizer, buffers: list[FlatBuffer], parameters: Tensors) -> None:
        self._real = real
        self._buffers = buffers
        self._parameters = parameters
        self.masters: Tensors = {
            name: buffer.own.new_empty(0).requires_grad_() for buffer in buffers for name in buffer.fragments
        }
        self.optimizers = [object.__new__(type(real)) for _ in buffers]  # as they would be with those
        for optimizer, buffer in zip(self.optimizers, buffers, strict=True):
            group = _Group({"params": [self.masters[name] for name in buffer.fragments]}, buffer.settings)
            vars(optimizer).update(vars(real), state={}, param_groups=[group])
        self._gather([])

    def stepping(self) -> list[Optimizer]:
        """Those whose buffers the real one holds right now."""
        held = {id(each) for each in held_by(self._real)}
        return [each for each, buffer in zip(self.optimizers, self._buffers, strict=True) if id(buffer.own) in held]

    @contextmanager
    def unflattened(self, with_gradients: Sequence[Optimizer] = ()) -> Iterator[None]:
        """Within this, `masters` and `optimizers` have the state, and any change to them counts."""
        sums = self._gather(with_gradients)
        yield
        with torch._C.DisableTorchFunction(), torch.no_grad():
            now = dict(zip(self.masters, fingerprint(self.masters.values()), strict=True))
            for optimizer, buffer in zip(self.optimizers, self._buffers, strict=True):
                for name in buffer.fragments:
                    master = self.masters[name]
                    buffer.put_back(buffer.own, name, master)
                    if master.grad is not None and buffer.own.grad is not None:
                        buffer.put_back(buffer.own.grad, name, master.grad)
                    for slot, part in self._flat_slots(buffer).items():
                        if slot in optimizer.state[master]:
                            buffer.put_back(part, name, optimizer.state[master][slot])
                    if now[name] != sums[name]:  # the loop may have copied this buffer to the model already
                        self._copy_to_the_model(buffer, name)

    def holders(self) -> list[torch.Tensor]:
        return [each for buffer in self._buffers for each in [buffer.own, *self._flat_slots(buffer).values()]]

    def _copy_to_the_model(self, buffer: FlatBuffer, name: str) -> None:
        parameter, master, (_, _, first, length) = self._parameters[name], self.masters[name], buffer.fragments[name]
        if parameter.shape == master.shape:
            parameter.data.copy_(master)
        if (own := getattr(parameter, "ds_tensor", None)) is not None:
            own.data[:length] = master.flatten()[first : first + length]

    def _flat_slots(self, buffer: FlatBuffer) -> Tensors:
        slots = self._real.state.get(buffer.own, {})
        return {slot: each for slot, each in slots.items() if torch.is_tensor(each) and each.shape == buffer.own.shape}

    def _gather(self, with_gradients: Sequence[Optimizer]) -> dict[str, int]:
        """Returns a fingerprint of each master."""
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for optimizer, buffer in zip(self.optimizers, self._buffers, strict=True):
                for name, values in buffer.named(buffer.own).items():
                    self.masters[name].grad = None
                    self.masters[name].data = values
                    if buffer.own in self._real.state:
                        optimizer.state[self.masters[name]] = dict(self._real.state[buffer.own])
                for slot, part in self._flat_slots(buffer).items():
                    for name, values in buffer.named(part).items():
                        optimizer.state[self.masters[name]][slot] = values
                if optimizer in with_gradients and buffer.own.grad is not None:
                    for name, values in buffer.named(buffer.own.grad).items():
                        self.masters[name].grad = values
            return dict(zip(self.masters, fingerprint(self.masters.values()), strict=True))


def flat_shards_of(module: nn.Module, optimizers: Sequence[Optimizer]) -> FlatShards | None:
    """Nothing, unless one optimizer's buffers hold all its trained parameters."""
    parameters: Tensors = {unwrapped(name): each for name, each in module.named_parameters() if each.requires_grad}
    if len(optimizers) != 1 or not parameters:
        return None
    with torch._C.DisableTorchFunction():
        buffers = buffers_of_zero(module, parameters) or buffers_by_values(parameters, optimizers[0])
    return FlatShards(optimizers[0], buffers, parameters) if buffers else None

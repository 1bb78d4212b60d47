"""What is trained: its tensors under trace keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._cuda_graphs import fingerprint
from ._files import Tensors, on_host, unwrapped

Model = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor]


def _named(model: Model) -> tuple[Tensors, Tensors]:
    """The parameters, and the buffers that a checkpoint would hold."""
    if isinstance(model, Mapping):
        trained = {name: tensor for name, tensor in model.items() if tensor.requires_grad}
        return trained, {name: tensor for name, tensor in model.items() if name not in trained}
    root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    passing = {id(getattr(each, name)) for each in root.modules() for name in each._non_persistent_buffers_set}
    return (
        {unwrapped(name): parameter for name, parameter in root.named_parameters()},
        {unwrapped(name): buffer for name, buffer in root.named_buffers() if id(buffer) not in passing},
    )


def tensors_of(model: Model) -> Tensors:
    """All of a mapping's, and the parameters of modules."""
    tensors = model if isinstance(model, Mapping) else _named(model)[0]
    return {unwrapped(name): tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


class ModelState:
    def __init__(self, model: Model, optimizers: Sequence[Optimizer], ema: Model | None, stacked: bool) -> None:
        self._model = model
        self._ema = ema
        self._stacked = stacked
        self._optimizers = optimizers
        self.parameters = _named(model)[0]
        if not self.parameters:
            raise ValueError("the model has no parameters")
        for name, parameter in self.parameters.items():
            if hasattr(parameter, "to_local") or "_flat_param" in name:
                raise ValueError(f"{name} is sharded, as under FSDP, and the recorder needs whole parameters")
            if stacked and (parameter.dim() == 0 or len(parameter) != len(next(iter(self.parameters.values())))):
                raise ValueError(f"stacked=True needs one row for each member in every tensor, and {name} has not")

        # A criterion may have parameters of its own.
        known = {id(parameter) for parameter in self.parameters.values()}
        held = [parameter for optimizer in optimizers for parameter in _held_by(optimizer)]
        if not stacked and any(id(parameter) in known for parameter in held):
            others = [parameter for parameter in held if id(parameter) not in known]
            self.parameters.update({f"outside_the_model.{i}": parameter for i, parameter in enumerate(others)})

    def order(self) -> list[str]:
        members = len(next(iter(self.parameters.values()))) if self._stacked else 1
        return [self._name(member, name) for member in range(members) for name in self.parameters]

    def gradients(self, optimizer: Optimizer, scale: float) -> Tensors:
        """Those of this optimizer's parameters, and of any that no optimizer holds."""
        elsewhere = {id(held) for other in self._optimizers if other is not optimizer for held in _held_by(other)}
        found: Tensors = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and id(parameter) not in elsewhere:
                found.update(self._each("grad", name, parameter.grad if scale == 1 else parameter.grad / scale))
        return {key: on_host(gradient) for key, gradient in found.items()}

    def load_gradients(self, optimizer: Optimizer, values: Tensors, scale: float) -> None:
        """In place, since a wrapper may hold views of them."""
        held = {id(parameter) for parameter in _held_by(optimizer)}
        scaled = values if scale == 1 else {key: gradient * scale for key, gradient in values.items()}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and id(parameter) in held:
                _assign(self._each("grad", name, parameter.grad), scaled)

    def sums(self) -> list[tuple[str, int]]:
        """A cheap sign of whether anything has changed."""
        live = dict(self._live_state())
        return list(zip(live, fingerprint(live.values()), strict=True))

    def weights(self) -> list[torch.Tensor]:
        """The parameters and buffers, to be changed in place."""
        return [tensor for key, tensor in self._live_state() if not key.startswith("optim/")]

    def holders(self) -> list[torch.Tensor]:
        """The very tensors of the state and the average. A count of steps is left out: kernels want it as it is."""
        roots = [each for each in (self._model, self._ema) if each is not None]
        slots = [value for _, slots in self._slots() for slot, value in slots.items() if slot != "step"]
        own = [tensor for root in roots for named in _named(root) for tensor in named.values()]
        return [each for each in [*self.parameters.values(), *own, *slots] if isinstance(each, torch.Tensor)]

    def memory(self) -> float:
        """The steps that the optimizers' slowest moving average remembers."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        decays = [float(decay) for group in groups for decay in group.get("betas") or () if decay is not None]
        return max((1 / (1 - decay) for decay in decays if decay < 1), default=1.0)

    def state(self) -> Tensors:
        return {key: on_host(tensor) for key, tensor in self._live_state()}

    def average(self) -> Tensors:
        return {key: on_host(tensor) for key, tensor in self._live_average()}

    def load_state(self, values: Tensors) -> None:
        for name, slots in self._slots():
            # The leader may have skipped the step in which this run made its slots.
            if not any(f"optim/{self._name(0, name)}/{slot}" in values for slot in slots):
                slots.clear()
            for slot, own in slots.items():
                given = values.get(f"optim/{self._name(0, name)}/{slot}")
                if given is not None and isinstance(own, int | float):
                    slots[slot] = type(own)(given.item())
        _assign(self._live_state(), values)

    def load_average(self, values: Tensors) -> None:
        _assign(self._live_average(), values)

    def _name(self, member: int, name: str) -> str:
        return f"{member}.{name}" if self._stacked else name

    def _each(self, kind: str, name: str, tensor: torch.Tensor, slot: str = "") -> Iterator[tuple[str, torch.Tensor]]:
        """A stack gives one view for each member. They share what has no rows, such as a count of steps."""
        tensor = tensor.detach()
        members = len(next(iter(self.parameters.values()))) if self._stacked else 1
        for member in range(members):
            yield (
                f"{kind}/{self._name(member, name)}{slot}",
                tensor[member] if self._stacked and tensor.dim() else tensor,
            )

    def _slots(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, parameter in self.parameters.items():
            for optimizer in self._optimizers:
                if parameter in optimizer.state:
                    yield name, optimizer.state[parameter]

    def _live_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for kind, tensors in (("param", self.parameters), ("buffer", _named(self._model)[1])):
            for name, tensor in tensors.items():
                yield from self._each(kind, name, tensor)
        for name, slots in self._slots():
            for slot, value in slots.items():
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
                if isinstance(value, torch.Tensor):
                    yield from self._each("optim", name, value, f"/{slot}")

    def _live_average(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self._ema is not None:
            for name, tensor in tensors_of(self._ema).items():
                yield from self._each("ema", name, tensor)


def _held_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _assign(targets: Iterator[tuple[str, torch.Tensor]], values: Tensors) -> None:
    for key, target in targets:
        own = torch.view_as_real(target) if target.is_complex() else target
        if key in values and values[key].shape == own.shape and not own.is_sparse:
            own.copy_(values[key])

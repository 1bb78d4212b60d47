"""What is trained: its tensors under trace keys."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, cycle
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._measure.digests import digest, fingerprint
from .._measure.held import fetched, is_gone, load
from .._measure.host import Tensors, borrowed, copy_of, on_host
from .._torch.names import unwrapped
from .._torch.sharding import is_sharded, own_part
from .quantised import as_stored, is_quantised

Model = nn.Module | Sequence[nn.Module] | Mapping[str, torch.Tensor]
STALE_ELEMENTS = 16  # with fewer, stochastic rounding may leave a tensor as it was


class Parts(list[nn.Module]):
    """Modules whose names do not collide, and so need no number before them."""


def _roots(model: Model) -> list[nn.Module]:
    """The modules from which names begin."""
    if isinstance(model, Mapping):
        return []
    return model if isinstance(model, Parts) else [model if isinstance(model, nn.Module) else nn.ModuleList(model)]


def _named(model: Model) -> tuple[Tensors, Tensors]:
    """The parameters, and the buffers that a checkpoint would hold."""
    if isinstance(model, Mapping):
        trained = {name: tensor for name, tensor in model.items() if tensor.requires_grad}
        return trained, {name: tensor for name, tensor in model.items() if name not in trained}
    if isinstance(model, Parts):
        parameters, buffers = zip(*map(_named, model), strict=True)
        return dict(chain(*(each.items() for each in parameters))), dict(chain(*(each.items() for each in buffers)))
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


def buffers_of(model: Model) -> Tensors:
    return _named(model)[1]


def takes_hooks(module: nn.Module) -> bool:
    """It has parameters, and no children. TorchScript's modules take no hooks."""
    return not isinstance(module, torch.jit.ScriptModule) and bool(module._parameters) and not module._modules


class ModelState:
    def __init__(
        self, model: Model, optimizers: Sequence[Optimizer], ema: Any, stacked: bool, masters: Tensors
    ) -> None:
        self._model = model
        self.ema = ema
        self._stacked = stacked
        self._optimizers = optimizers
        self._renamed: dict[str, str] = {}  # the modules and parameters that the leader calls otherwise
        self._scalars: dict[str, torch.Size] = {}  # as the leader has them; FSDP2 needs an axis
        self._copied: dict[str, int] = {}  # digests of the working copies
        self.keeps_own_slots = False  # where the leader has none of their names
        self.behind_masters: Callable[[], list[torch.Tensor]] = list  # flat buffers, and their slots
        self.parameters = {name: as_stored(each) for name, each in _named(model)[0].items()} | masters
        self.working_copies = [(each, masters[name]) for name, each in _named(model)[0].items() if name in masters]
        if not self.parameters:
            raise ValueError("the model has no parameters")
        for name, parameter in self.parameters.items():
            if "_flat_param" in name or "_fsdp_wrapped_module" in name:
                raise ValueError(f"{name} is flattened by FullyShardedDataParallel; use fully_shard, or DDP")
            if stacked and (parameter.dim() == 0 or len(parameter) != len(next(iter(self.parameters.values())))):
                raise ValueError(f"stacked=True needs one row for each member in every tensor, and {name} has not")

        # A criterion may have parameters of its own.
        known = {id(parameter) for parameter in self.parameters.values()}
        held = [parameter for optimizer in optimizers for parameter in held_by(optimizer)]
        if not stacked and any(id(parameter) in known for parameter in held):
            others = [parameter for parameter in held if id(parameter) not in known]
            self.parameters.update({f"outside_the_model.{i}": parameter for i, parameter in enumerate(others)})

    @property
    def sharded(self) -> bool:
        return any(map(is_sharded, self.parameters.values()))

    @property
    def has_one_optimizer(self) -> bool:
        return len(self._optimizers) == 1

    def take_names_of(self, order: list[str], state: Tensors) -> None:
        """Two scripts may hold one model under other names. Its parameters then come in the same order."""
        shapes = [state.get(f"param/{name}", torch.empty(0)).shape for name in order]
        self._scalars = {name: shape for name, shape in zip(order, shapes, strict=True) if shape.numel() == 1}
        if (
            self._stacked
            or set(order) == set(self.parameters)
            or shapes != [each.shape for each in self.parameters.values()]
        ):
            return
        for own, theirs in zip(self.parameters, order, strict=True):
            while own and theirs:
                self._renamed.setdefault(own, theirs)
                own, theirs = own.rpartition(".")[0], theirs.rpartition(".")[0]
            self._renamed.setdefault(own, theirs)
        self.parameters = dict(zip(order, self.parameters.values(), strict=True))

    def shown_parameters(self) -> Tensors:
        """Those that the modules hold right now. During a pass, FSDP shows gathered ones."""
        return self._as_leader_names(_named(self._model)[0])

    def buffers(self) -> Tensors:
        """Those that a checkpoint would hold."""
        return self._as_leader_names(_named(self._model)[1])

    def all_buffers(self) -> list[torch.Tensor]:
        if isinstance(self._model, Mapping):
            return list(_named(self._model)[1].values())
        return [buffer for root in _roots(self._model) for buffer in root.buffers()]

    def leaves(self) -> Iterator[tuple[str, nn.Module]]:
        for root in _roots(self._model):
            yield from ((path, module) for path, module in root.named_modules() if path and takes_hooks(module))

    def names_in(self, path: str, leaf: nn.Module) -> Tensors:
        """Its parameters, of which a tied one has another name in the trace."""
        return self._as_leader_names({unwrapped(name): each for name, each in leaf.named_parameters(path)})

    def has_all(self, tensors: Iterable[torch.Tensor]) -> bool:
        return {id(each) for each in tensors} <= {id(each) for each in self.parameters.values()}

    def has_any(self, tensors: Iterable[torch.Tensor]) -> bool:
        return not {id(each) for each in tensors}.isdisjoint(
            map(id, [*self.parameters.values(), *self.behind_masters()])
        )

    def updated_by(self, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
        """By their names in the trace, to be changed in place."""
        held = {id(parameter) for parameter in held_by(optimizer)}
        for name, parameter in self.parameters.items():
            if id(parameter) in held:
                yield from ((key.removeprefix("/"), each) for key, each in self._each("", name, parameter))

    def names(self) -> dict[str, list[str]]:
        """As trace.json lists them."""
        held = {id(each) for optimizer in self._optimizers for each in held_by(optimizer)}
        found: dict[str, list[str]] = {"order": self.order(), "frozen": [], "unheld": []}
        for name, parameter in zip(found["order"], cycle(self.parameters.values())):
            if not parameter.requires_grad or id(parameter) not in held:
                found["unheld" if parameter.requires_grad else "frozen"].append(name)
        return found

    def order(self) -> list[str]:
        members = len(next(iter(self.parameters.values()))) if self._stacked else 1
        return [self._name(member, name) for member in range(members) for name in self.parameters]

    def gradients(self, optimizer: Optimizer, scale: float) -> Tensors:
        """Those of this optimizer's parameters, and of any that no optimizer holds. They may be borrowed."""
        elsewhere = {id(held) for other in self._optimizers for held in held_by(other)} - set(
            map(id, held_by(optimizer))
        )
        found: Tensors = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and id(parameter) not in elsewhere:
                found.update(self._each("grad", name, parameter.grad if scale == 1 else parameter.grad / scale))
        return {key: borrowed(gradient) for key, gradient in found.items()}

    def load_gradients(self, optimizer: Optimizer, values: Tensors, scale: float) -> None:
        """In place, since a wrapper may hold views of them."""
        held = {id(parameter) for parameter in held_by(optimizer)}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and id(parameter) in held:
                _assign(self._each("grad", name, parameter.grad), values, scale)

    def _unheld(self) -> Tensors:
        held = {id(each) for optimizer in self._optimizers for each in held_by(optimizer)}
        unheld = {name: each for name, each in self.parameters.items() if each.requires_grad and id(each) not in held}
        return {} if self.sharded else unheld

    def piled_up_gradients(self) -> Tensors:
        """Nothing may ever zero those of a parameter that no optimizer holds."""
        return {f"piled/{name}": on_host(each.grad) for name, each in self._unheld().items() if each.grad is not None}

    def load_piled_up_gradients(self, values: Tensors) -> None:
        for name, parameter in self._unheld().items():
            if (given := values.get(f"piled/{name}")) is not None and given.shape == parameter.shape:
                with torch._C.DisableTorchFunction():
                    parameter.grad = torch.zeros_like(parameter)
                    load(parameter.grad, given)

    def _whole_copies(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Between its passes, ZeRO 3 leaves the others empty."""
        return [(copy, master) for copy, master in self.working_copies if copy.shape == master.shape]

    def refresh_working_copies(self) -> None:
        for copy, master in self._whole_copies():
            copy.detach().copy_(master.detach())

    def has_gradients(self) -> bool:
        with torch._C.DisableTorchFunction():
            gradients = (each.grad for each in self.parameters.values())
            return any(each is not None and (each.is_sparse or own_part(each).any()) for each in gradients)

    def stale_copies(self) -> Tensors:
        """The working copies that have stood still since the last call, though their masters round to other values."""
        stale: Tensors = {}
        names = {id(master): name for name, master in self.parameters.items()}
        for copy, master in self._whole_copies():
            name, now = names[id(master)], digest(on_host(copy))
            if self._copied.get(name) == now and int((master.detach().to(copy) != copy).sum()) >= STALE_ELEMENTS:
                stale[f"param/{name}"] = on_host(copy).to(master.dtype)
            self._copied[name] = now
        return stale

    def sums(self) -> list[tuple[str, int]]:
        """A cheap sign of whether anything has changed."""
        live = dict(self._live_state())
        return list(zip(live, fingerprint(live.values()), strict=True))

    def weights(self) -> Tensors:
        """The parameters and buffers, to be changed in place."""
        return {key: own_part(tensor) for key, tensor in self._live_state() if key.startswith(("param/", "buffer/"))}

    def holders(self) -> list[torch.Tensor]:
        """The very tensors of the state and the average. A count of steps is left out: kernels want it as it is."""
        slots = [slot for parameter in self.parameters.values() for slot in self.slots_of(parameter)]
        own = [*_named(self._model)[1].values(), *self._averages().values()]
        own += list(self.ema.buffers()) if isinstance(self.ema, nn.Module) else []
        return [
            each
            for each in [*self.parameters.values(), *own, *slots, *self.behind_masters()]
            if isinstance(each, torch.Tensor)
        ]

    def slots_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """The tensors that the optimizers keep for it, but for a count of steps."""
        slots = [item for optimizer in self._optimizers for item in optimizer.state.get(parameter, {}).items()]
        return [value for slot, value in slots if slot != "step" and torch.is_tensor(value) and not is_quantised(value)]

    def has_quantised_slots(self) -> bool:
        return any(is_quantised(value) for _, slots in self._slots() for value in slots.values())

    def memory(self) -> float:
        """The steps that the optimizers' slowest moving average remembers."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        decays = [float(decay) for group in groups for decay in group.get("betas") or () if decay is not None]
        return max((1 / (1 - decay) for decay in decays if decay < 1), default=1.0)

    def state(self, keys: Container[str] | None = None) -> Tensors:
        return {key: copy_of(tensor) for key, tensor in self._live_state() if keys is None or key in keys}

    def borrowed_state(self) -> Tensors:
        return {key: borrowed(tensor) for key, tensor in self._live_state()}

    def average(self) -> Tensors:
        return {key: copy_of(tensor) for key, tensor in self._live_average()}

    def load_state(self, values: Tensors, has_already: Container[str] = ()) -> None:
        for name, slots in self._slots():
            # The leader may have skipped the step in which this run made its slots.
            if not self.keeps_own_slots and not any(f"optim/{self._name(0, name)}/{slot}" in values for slot in slots):
                slots.clear()
            for slot, own in slots.items():
                given = values.get(f"optim/{self._name(0, name)}/{slot}")
                if given is not None and isinstance(own, int | float):
                    slots[slot] = type(own)(given.item())
                elif given is not None and is_quantised(own) and not is_gone(given):
                    own.copy_(fetched(given, own.device).float())
        self.load_weights({key: each for key, each in values.items() if key not in has_already})

    def load_weights(self, values: Tensors) -> None:
        _assign(self._live_state(), values)

    def load_average(self, values: Tensors) -> None:
        _assign(self._live_average(), values)

    def _name(self, member: int, name: str) -> str:
        return f"{member}.{name}" if self._stacked else name

    def _each(self, kind: str, name: str, tensor: torch.Tensor, slot: str = "") -> Iterator[tuple[str, torch.Tensor]]:
        """A stack gives one view for each member. They share what has no rows, such as a count of steps."""
        tensor = tensor.detach()
        if tensor.numel() == 1 and slot != "/step" and tensor.shape != self._scalars.get(name, tensor.shape):
            tensor = tensor if is_sharded(tensor) else tensor.view(self._scalars[name])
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
        for kind, tensors in (("param", self.parameters), ("buffer", self.buffers())):
            for name, tensor in tensors.items():
                yield from self._each(kind, name, tensor)
        for name, slots in self._slots():
            for slot, value in slots.items():
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
                if is_quantised(value):
                    for part in value.__tensor_flatten__()[0]:  # quantising it again would not give these
                        yield f"packed/{name}/{slot}/{part}", getattr(value, part)
                    value = value.dequantize()
                if isinstance(value, torch.Tensor):
                    yield from self._each("optim", name, value, f"/{slot}")

    def _live_average(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._averages().items():
            yield from self._each("ema", name, tensor)

    def _averages(self) -> Tensors:
        shadows = getattr(self.ema, "shadow_params", self.ema)
        if shadows is None:
            return {}
        if not (isinstance(shadows, list | nn.ParameterList) and all(map(torch.is_tensor, shadows))):
            return self._as_leader_names(tensors_of(shadows))
        names = [
            name for name, each in self.parameters.items() if each.requires_grad or len(shadows) == len(self.parameters)
        ]
        return dict(zip(names if len(names) == len(shadows) else map(str, range(len(shadows))), shadows, strict=True))

    def _as_leader_names(self, tensors: Tensors) -> Tensors:
        def renamed(name: str) -> str:
            if name in self._renamed or not name:
                return self._renamed.get(name, "")
            parent, _, last = name.rpartition(".")
            return f"{renamed(parent)}.{last}".removeprefix(".")

        return {renamed(name): tensor for name, tensor in tensors.items()} if self._renamed else tensors


def held_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _assign(targets: Iterator[tuple[str, torch.Tensor]], values: Tensors, factor: float = 1) -> None:
    for key, target in targets:
        own = torch.view_as_real(target) if target.is_complex() else target
        if key in values and values[key].shape == own.shape and not own.is_sparse:
            with torch._C.DisableTorchFunction():
                load(own, values[key], factor)

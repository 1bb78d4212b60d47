"""Finds the copies that a script holds of its weights, or of some of them."""

import gc
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._measure.host import Tensors, sample_of
from .._measure.sums import is_plain
from .._torch.names import unwrapped
from .._torch.sharding import own_part
from .census import AVERAGES, MODULE, instances
from .model_state import Model, buffers_of, tensors_of

HOLDERS = (dict, list, tuple, OrderedDict)


@dataclass
class Copy:
    identity: int
    holder: str  # what to call it
    weights: Tensors  # by the model's names
    buffers: Tensors = field(default_factory=dict)


def shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in tensors.items() if not nn.parameter.is_lazy(each)}


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in inner]


def _is_dense(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not is_plain(own_part(value)):
        return False
    return torch._C._has_storage(own_part(value)) and not torch._is_functional_tensor(value)


def _place_of(tensor: torch.Tensor) -> tuple[int, int]:
    return own_part(tensor).untyped_storage()._cdata, int(own_part(tensor).storage_offset())


class Copies:
    def __init__(self, model: Model, masters: Tensors, old: Container[Any]) -> None:
        """`masters` are trained in place of their namesakes. `old` has the modules of earlier runs in this process."""
        self.own = tensors_of(model)
        self._live = [*self.own.values(), *masters.values()]
        self.own |= {name: each for name, each in masters.items() if each.shape != self.own[name].shape}  # as in ZeRO 3
        self.trained = {name: each for name, each in self.own.items() if each.requires_grad}
        self._buffers = set(buffers_of(model))
        self._old = old
        self._taken: set[int] = set()

    def find(self, called: Container[nn.Module]) -> list[Copy]:
        """Each once, under its best name. The buffers of `called` layers are their own, and no copies."""
        live = filter(_is_dense, self._live)
        self._taken = {_place_of(each)[0] for each in live}
        found = [each for each in self._all(called) if not each.weights.keys().isdisjoint(self.trained)]
        kept: list[tuple[set[tuple[int, int]], Copy]] = []
        for copy in sorted(reversed(found), key=lambda each: -len(each.weights)):
            places = set(map(_place_of, copy.weights.values()))
            if all(places.isdisjoint(known) for known, _ in kept):
                kept.append((places, copy))
        return [copy for _, copy in reversed(kept)]

    def _all(self, called: Container[nn.Module]) -> Iterator[Copy]:
        fewest, elements = min(2, len(self.trained)), sum(each.numel() for each in self.trained.values())
        for holder in gc.get_objects() if fewest else ():
            kind = type(holder)
            if kind is torch.Tensor:
                if fewest > 1 and self._is_copy(holder) and holder.shape == (elements,):
                    yield Copy(id(holder), "a flat tensor", self._unflattened(holder))
            elif (kind is dict or kind is list or kind is tuple or kind is OrderedDict) and len(holder) >= fewest:
                first = type(next(iter(holder.values() if isinstance(holder, dict) else holder), None))
                if issubclass(first, torch.Tensor):
                    yield self._in(holder, id(holder), f"a {'dictionary' if isinstance(holder, dict) else 'list'}")
        found = [each for each in instances(MODULE + AVERAGES) if each not in self._old]
        for module in outermost([each for each in found if "_modules" in vars(each)]):
            yield self._of_module(module, with_buffers=not any(each in called for each in module.modules()))
        for each in found:
            if isinstance(shadows := vars(each).get("shadow_params"), HOLDERS):
                yield self._in(shadows, id(each), type(each).__name__)

    def _unflattened(self, flat: torch.Tensor) -> Tensors:
        parts = flat.split([each.numel() for each in self.trained.values()])
        return {name: part.view(each.shape) for (name, each), part in zip(self.trained.items(), parts, strict=True)}

    def _in(self, holder: Any, identity: int, called: str) -> Copy:
        items = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
        tensors = {unwrapped(str(key)): each for key, each in items}
        if any("/" in key for key in tensors) or len(tensors) < len(items):  # a trace's
            return Copy(identity, called, {})
        buffers = {key: each for key, each in tensors.items() if key in self._buffers and _is_dense(each)}
        weights = {key: each for key, each in tensors.items() if key not in buffers}
        return Copy(identity, called, {name: weights[key] for key, name in self._names_for(weights).items()}, buffers)

    def _of_module(self, module: nn.Module, with_buffers: bool) -> Copy:
        weights = tensors_of(module)
        names = self._names_for(weights)
        copy = Copy(id(module), type(module).__name__, {name: weights[key] for key, name in names.items()})
        layers = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in names.items()}
        for key, buffer in buffers_of(module).items() if names and with_buffers else ():
            layer, _, last = key.rpartition(".")
            if (name := f"{layers.get(layer, layer)}.{last}".removeprefix(".")) in self._buffers and _is_dense(buffer):
                copy.buffers[name] = buffer
        return copy

    def _names_for(self, tensors: dict[str, Any]) -> dict[str, str]:
        """The model's name for each key: the key itself, or else that of a row of its tensors with these shapes."""
        if self.trained.keys() <= tensors.keys():
            tensors = {key: each for key, each in tensors.items() if key in self.own}
        if not tensors or len(tensors) > 3 * len(self.own):
            return {}
        # A copy may share what is frozen, and a state dictionary has a submodule's buffers too.
        ends = {name.rpartition(".")[2] for name in self._buffers} - {name.rpartition(".")[2] for name in self.own}
        tensors = {key: each for key, each in tensors.items() if key.rpartition(".")[2] not in ends}
        if not tensors or not all(map(_is_dense, tensors.values())):
            return {}
        rows = [list(tensors)] if tensors.keys() <= self.own.keys() else []
        for names in map(list, (self.own, self.trained)):
            rows += [names[start : start + len(tensors)] for start in range(len(names) - len(tensors) + 1)]
        distances: dict[tuple[str, ...], float] = {}
        for row in map(tuple, rows):
            if all(map(self._fits, row, tensors.values())) and row not in distances:
                own, theirs = sample_of((self.own[name] for name in row), 8), sample_of(tensors.values(), 8)
                distances[row] = float((own - theirs).norm()) if own.shape == theirs.shape else 0
        nearest = min(distances, key=distances.__getitem__, default=())
        return dict(zip(tensors, nearest, strict=False))

    def _fits(self, name: str, copy: torch.Tensor) -> bool:
        own = self.own[name]
        return (
            not nn.parameter.is_lazy(own)
            and copy.shape == own.shape
            and (name not in self.trained or (copy.is_floating_point() and self._is_copy(copy)))
        )

    def _is_copy(self, tensor: torch.Tensor) -> bool:
        return _is_dense(tensor) and tensor.grad_fn is None and _place_of(tensor)[0] not in self._taken

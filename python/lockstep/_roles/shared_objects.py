"""Puts back the tensors, modules, optimizers and generators that a function shares with its caller."""

import gc
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import torch

from .._find.census import AVERAGES, MODULE, TENSOR, TRAINING_STATE, instances

LARGEST_BARE_BYTES = 2**28  # a larger tensor that no module or optimizer holds is a data set
CONTAINERS = (dict, OrderedDict, defaultdict, list, set)
GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda each: each.bit_generator.state,
        lambda each, state: setattr(each.bit_generator, "state", state),
    ),
}
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _has_memory(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and torch._C._has_storage(value)
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        and not torch._is_functional_tensor(value)
    )


class SharedObjects:
    """Keeps all that exist before a call, since there is no telling which of them the function will reach."""

    def __init__(self) -> None:
        self._kept: dict[int, Any] = {}
        self._repairs: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def keep_new(self) -> None:
        found = [each for each in instances(MODULE + AVERAGES + TRAINING_STATE + TENSOR) if id(each) not in self._kept]
        for each in found:
            if not isinstance(each, torch.Tensor) and self._is_new(each):
                self._keep(getattr(each, "__dict__", None))
        for each in filter(_has_memory, found):
            if each.requires_grad or each.untyped_storage().nbytes() <= LARGEST_BARE_BYTES:
                self._keep(each)

    def keep_generators(self) -> None:
        """Python's collector knows most of them only as what other objects refer to."""
        objects = gc.get_referents(*gc.get_objects())
        kinds = set(map(object.__hash__, GENERATORS))
        for each in compress(objects, map(kinds.__contains__, map(object.__hash__, map(type, objects)))):
            if self._is_new(each):
                read, write = GENERATORS[type(each)]
                self._repairs.append((write, (each, read(each))))

    def forget(self) -> None:
        """Whatever still refers to this must not keep the copies alive."""
        self._kept.clear()
        self._repairs.clear()

    def put_back(self) -> None:
        for repair, arguments in reversed(self._repairs):
            repair(*arguments)

    def _keep(self, value: Any) -> None:
        if type(value) in CONTAINERS and self._is_new(value):
            # In a dictionary or a list, this copy could be taken for a moving average.
            items = deque(value.items() if isinstance(value, dict) else value) if value else ()
            self._repairs.append((_refill, (value, items)))
            for item in list(value.values() if isinstance(value, dict) else value):
                self._keep(item)
        elif _has_memory(value) and value.is_leaf and not value.is_inference() and self._is_new(value):
            self._is_new(data := value.data)
            hooks = {name: dict(getattr(value, name) or {}) for name in HOOKS}
            self._repairs.append((_rebind, (value, data, value.requires_grad, value.grad, hooks)))
            if self._is_new(storage := value.untyped_storage()):
                self._is_new(copy := _bytes_of(storage).to("cpu", copy=True))
                self._repairs.append((_rewrite, (storage, copy)))
            self._keep(value.grad)

    def _is_new(self, value: Any) -> bool:
        key = id(value)
        known = key in self._kept
        self._kept[key] = value
        return not known


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    container.extend(items) if isinstance(container, list) else container.update(items)


def _rebind(
    tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None, hooks: dict[str, Any]
) -> None:
    if not tensor.is_leaf:  # the function has written a result into it
        tensor.detach_()
    tensor.grad = None
    if (tensor.dtype, tensor.device) != (data.dtype, data.device) or not tensor.is_set_to(data):
        tensor.data = data
    tensor.requires_grad = requires_grad
    tensor.grad = gradient if gradient is not None and gradient.dtype == data.dtype else None
    for name, own in hooks.items():
        if (present := getattr(tensor, name)) is not None:
            _refill(present, own)


def _rewrite(storage: torch.UntypedStorage, values: torch.Tensor) -> None:
    """Memory that has not changed may be read-only."""
    if not torch.equal(_bytes_of(storage).cpu(), values):
        if storage.nbytes() < len(values):
            storage.resize_(len(values))
        _bytes_of(storage)[: len(values)].copy_(values)

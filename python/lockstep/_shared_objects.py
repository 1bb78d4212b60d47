"""Puts back the tensors, modules and optimizers that a function shares with its caller."""

from collections import OrderedDict, defaultdict, deque
from contextlib import ExitStack
from typing import Any

import torch

from ._census import AVERAGES, MODULE, TENSOR, TRAINING_STATE, instances

LARGEST_BARE_BYTES = 2**28  # a larger tensor that no module or optimizer holds is a data set
CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


def keep_shared_objects(undo: ExitStack) -> None:
    """Of all that exist now, since there is no telling which of them the function will reach."""
    keeper = _Keeper(undo)
    found = instances(MODULE + AVERAGES + TRAINING_STATE + TENSOR)
    for each in found:
        if not isinstance(each, torch.Tensor):
            keeper.keep(getattr(each, "__dict__", None))
    for each in filter(_has_memory, found):
        if each.requires_grad or each.untyped_storage().nbytes() <= LARGEST_BARE_BYTES:
            keeper.keep(each)


def _has_memory(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and torch._C._has_storage(value)
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        and not torch._is_functional_tensor(value)
    )


class _Keeper:
    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._kept: dict[int, Any] = {}

    def keep(self, value: Any) -> None:
        if type(value) in CONTAINERS and self._is_new(value):
            # In a dictionary or a list, this copy could be taken for a moving average.
            self._undo.callback(_refill, value, deque(value.items() if isinstance(value, dict) else value))
            for item in list(value.values() if isinstance(value, dict) else value):
                self.keep(item)
        elif _has_memory(value) and value.is_leaf and not value.is_inference() and self._is_new(value):
            self._undo.callback(_rebind, value, value.data, value.requires_grad, value.grad)
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                self._undo.callback(_rehook, value, name, dict(getattr(value, name) or {}))
            if self._is_new(storage := value.untyped_storage()):
                self._undo.callback(_rewrite, storage, _bytes_of(storage).to("cpu", copy=True))
            self.keep(value.grad)

    def _is_new(self, value: Any) -> bool:
        known = id(value) in self._kept
        self._kept[id(value)] = value
        return not known


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    container.extend(items) if isinstance(container, list) else container.update(items)


def _rebind(tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    if not tensor.is_leaf:  # the function has written a result into it
        tensor.detach_()
    tensor.grad = None
    if (tensor.dtype, tensor.device) != (data.dtype, data.device) or not tensor.is_set_to(data):
        tensor.data = data
    tensor.requires_grad = requires_grad
    tensor.grad = gradient if gradient is not None and gradient.dtype == data.dtype else None


def _rehook(tensor: torch.Tensor, name: str, hooks: dict[int, Any]) -> None:
    if (present := getattr(tensor, name)) is not None:
        _refill(present, hooks)


def _rewrite(storage: torch.UntypedStorage, values: torch.Tensor) -> None:
    """Memory that has not changed may be read-only."""
    if not torch.equal(_bytes_of(storage).cpu(), values):
        if storage.nbytes() < len(values):
            storage.resize_(len(values))
        _bytes_of(storage)[: len(values)].copy_(values)

"""The tensors in what a call returns."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._link.micro_batches import items_of
from .._measure.host import Tensors

DEEPEST = 3  # objects within objects
LEAST_FILL = 4096  # masks are filled with 1e4 or more
GAP_TO_A_FILL = 64


def tensors_in(result: Any) -> tuple[Tensors, Tensors]:
    """Those in containers, and those in the attributes of other objects, such as a cache. A tensor of a class of its
    own may compute only when it is used, so it is used here."""
    found: tuple[Tensors, Tensors] = {}, {}
    for name, each, depth in _leaves(result, "", 0):
        if not each.is_meta:
            found[depth > 0][name or "0"] = each if type(each) is torch.Tensor else each.clone()
    return found


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor, int]]:
    if isinstance(value, torch.Tensor):
        yield name, value, depth
    elif isinstance(value, int | float | complex) or _is_array(value):
        if depth == 0:
            yield name, torch.tensor(value.copy() if _is_array(value) else value), depth
    else:
        items = items_of(value)
        if items is None and depth < DEEPEST and not (callable(value) or inspect.ismodule(value)):
            items, depth = _attributes_of(value).items(), depth + 1
        for part, item in items or ():
            yield from _leaves(item, f"{name}.{part}" if name else str(part), depth)


def _attributes_of(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    return {name: getattr(value, name, None) for name in _slots_of(kind)} | dict(getattr(value, "__dict__", {}))


@functools.lru_cache
def _slots_of(kind: type) -> list[str]:
    """Results are gathered while the clock runs."""
    return [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def set_fills_apart(truth: Tensors, own: Tensors, candidate: Tensors) -> None:
    """Beside a mask's -1e9, no other error would count in a norm. A fill is a constant, so it has no truth."""
    for key in [key for key, each in own.items() if key.startswith("output/") and each.is_floating_point()]:
        if any(key not in record or record[key].shape != own[key].shape for record in (truth, candidate)):
            continue
        if (places := _fills_in(own[key])) is None:
            continue
        for record, source in ((truth, own), (own, own), (candidate, candidate)):
            record[f"{key}.fill"] = source[key][places.to(source[key].device)]
        for record in (truth, own, candidate):
            record[key] = record[key].masked_fill(places.to(record[key].device), 0)


def _fills_in(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.element_size() == 1 or tensor.numel() < 2:
        return None
    sizes, found = tensor.abs().nan_to_num_(0, 0, 0), None
    while (top := float(sizes.max())) >= LEAST_FILL:
        places = sizes > top / 4
        rest = float(sizes.masked_fill_(places, 0).max())
        if not 0 < rest < top / GAP_TO_A_FILL or int(places.sum()) < 2:
            break
        found = places if found is None else found | places
    return found

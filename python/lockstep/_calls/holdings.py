"""Finds the modules and tensors that a function computes with, and puts them back as they were."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from types import CodeType
from typing import Any

import torch
from torch import nn

from .._measure.host import Tensors
from .arguments import same_values

DEEPEST = 4
MOST_ITEMS = 1000  # of one container


def holdings_of(*values: Any) -> tuple[list[nn.Module], Tensors, list[torch.Generator]]:
    """The outermost modules, the other tensors and the generators in closures, named globals and attributes."""
    modules: list[nn.Module] = []
    tensors: Tensors = {}
    generators: list[torch.Generator] = []
    waiting, seen = deque(("", each, 0) for each in values), set()
    while waiting:
        name, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            modules.append(value)
        elif isinstance(value, torch.Tensor):
            tensors[name if name not in tensors else f"{name}#{len(tensors)}"] = value
        elif isinstance(value, torch.Generator):
            generators.append(value)
        elif depth < DEEPEST:
            waiting += ((part or name, each, depth + 1) for part, each in _parts_of(value))
    inner = {id(each) for module in modules for each in islice(module.modules(), 1, None)}
    modules = [each for each in modules if id(each) not in inner]
    owned = {id(each) for module in modules for each in [*module.parameters(), *module.buffers()]}
    return modules, {name: each for name, each in tensors.items() if id(each) not in owned}, generators


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismodule(value) or inspect.isclass(value):
        return
    if inspect.ismethod(value):
        yield from (("self", value.__self__), ("", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, list | tuple):
        yield from (("", each) for each in value[:MOST_ITEMS])
    elif isinstance(value, dict):
        yield from ((key if str(key).isidentifier() else "", each) for key, each in islice(value.items(), MOST_ITEMS))
    elif inspect.isfunction(value):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield name, cell.cell_contents
        yield from (("", each) for each in value.__defaults__ or ())
        if not str(value.__module__).startswith("torch."):
            names = _names_in(value.__code__)
            yield from ((name, value.__globals__[name]) for name in names if name in value.__globals__)
    elif not type(value).__module__.startswith(("torch.", "triton.")):
        yield from getattr(value, "__dict__", {}).items()


def _names_in(code: CodeType) -> Iterator[str]:
    """Comprehensions and inner functions have code of their own."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def those_that_run(modules: list[nn.Module], call: Callable[[], object]) -> list[nn.Module]:
    ran: set[int] = set()
    with ExitStack() as undo:
        for place, module in enumerate(modules):
            for part in module.modules():
                undo.enter_context(part.register_forward_pre_hook(functools.partial(lambda at, *_: ran.add(at), place)))
        with suppress(Exception):  # the first call that is judged will say why
            call()
    return [each for place, each in enumerate(modules) if place in ran] or modules


def keep_attributes(undo: ExitStack, modules: Iterable[nn.Module]) -> None:
    """A call may replace a buffer, or leave a table behind that it has made in float64."""
    for module in (part for each in modules for part in each.modules()):
        for holder in (vars(module), module._buffers):
            undo.callback(holder.update, dict(holder))
            undo.callback(holder.clear)


def keep_values(undo: ExitStack, tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns a copy of each, by its identity."""
    kept: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        if id(tensor) not in kept and not tensor.is_meta:
            kept[id(tensor)] = tensor.detach().clone()
            undo.callback(put_back, tensor, kept[id(tensor)])
    return kept


def put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values
    elif not same_values(tensor, values):
        tensor.data.copy_(values)

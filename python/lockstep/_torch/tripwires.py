"""Hears of the next use of some tensors, without a mode that would stay on for all others."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

OnUse = Callable[[Callable[..., Any], Callable[[], Any]], Any]  # gets the function, and what calls it


def trip_on(undo: ExitStack, tensors: Iterable[torch.Tensor], on_use: OnUse) -> None:
    """Until `undo` closes, each plain tensor has a class of its own."""

    def hear(_: type, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def run() -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        return on_use(func, run) if torch._C._is_torch_function_enabled() else run()

    wired = {
        kind: type(kind.__name__, (kind,), {"__torch_function__": classmethod(hear), "unwired": kind})
        for kind in (torch.Tensor, torch.nn.Parameter)
    }
    for each in tensors:
        if type(each) in wired:
            undo.callback(setattr, each, "__class__", type(each))
            each.__class__ = wired[type(each)]


def plain_type(tensor: torch.Tensor) -> type:
    return getattr(type(tensor), "unwired", type(tensor))

"""Ways into a loop that the user does not change. Each is undone when its ExitStack closes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keeps torch.compile from tracing a function that has side effects."""
    return cast(Function, torch.compiler.disable(function))


def replace(undo: ExitStack, owner: object, name: str, stand_in: object) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, stand_in)

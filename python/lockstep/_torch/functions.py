"""Calls of the user's and of libraries' own autograd functions."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves

from .hooks import never_compile
from .patches import Patch

Hook = Callable[[type, Callable[..., Any], tuple[Any, ...]], Any]  # gets the class, what applies it, and the arguments


class _Apply:
    """Dynamo knows `apply` by its identity, so it gets the real one, while it traces and between its graphs."""

    def __init__(self, inner: Any, hook: Hook) -> None:
        self._inner = inner
        self._hook = hook

    @never_compile
    def __get__(self, _: object, function: type) -> Any:
        run = self._inner.__get__(None, function)
        if function.__module__.startswith("torch.") or torch._C._dynamo.eval_frame.get_eval_frame_callback():
            return run
        if CompileContext.try_get() is not None:
            return run
        return lambda *args, **kwargs: self._hook(function, lambda *given: run(*given, **kwargs), args)


def around_functions(undo: ExitStack, hook: Hook) -> None:
    """It misses the calls of an `apply` that was looked up earlier."""
    Patch.FUNCTION_APPLY.apply(undo, _Apply(inspect.getattr_static(*Patch.FUNCTION_APPLY.target), hook))


def around_backward(result: Any, scope: Callable[[], AbstractContextManager[Any]]) -> None:
    """Of the function that has just given this result."""
    with torch._C.DisableTorchFunction():
        nodes = [each.grad_fn for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.grad_fn]
    undo = ExitStack()

    def enter(_: Any) -> None:
        undo.enter_context(scope())

    for node in nodes[:1]:
        node.register_prehook(enter)
        node.register_hook(lambda *_: undo.close())

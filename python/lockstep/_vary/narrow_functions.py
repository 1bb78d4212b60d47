"""In a float64 run, lets an autograd function that has no float64 compute in float32, as the trace then shows."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._torch.functions import around_backward, around_functions


class _Thread(threading.local):
    trying = False  # a function in float64


class NarrowFunctions:
    def __init__(self, undo: ExitStack, unwidened: Callable[[], AbstractContextManager[None]]) -> None:
        self._unwidened = unwidened
        self._narrow: set[type] = set()
        self._thread = _Thread()
        around_functions(undo, self._apply)

    def refuse_address(self) -> None:
        """Of a float64 tensor. It is for a kernel of the function's own, which may round to float32 unseen, as most
        that are written in Triton do."""
        if self._thread.trying:
            raise TypeError("a kernel has taken a float64 tensor")

    def _apply(self, function: type, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        with torch._C.DisableTorchFunction():
            wide = [each for each in tree_leaves(args) if torch.is_tensor(each) and each.dtype == torch.float64]
        if not wide:
            return run(*args)
        if function not in self._narrow:
            outer, self._thread.trying = self._thread.trying, True
            try:
                return run(*args)
            except Exception:  # if it fails in float32 too, that error is raised
                self._narrow.add(function)
            finally:
                self._thread.trying = outer
        with self._in_float32():
            copies = {id(each): each.float() for each in wide}
            result = run(*tree_map_only(torch.Tensor, lambda each: copies.get(id(each), each), args))
            for each in wide:
                if not each.requires_grad and not torch.equal(copies[id(each)], each.float()):  # a buffer
                    each.copy_(copies[id(each)])
            around_backward(result, self._in_float32)
            return tree_map_only(torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, result)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        with self._unwidened(), ExitStack() as undo:
            for device in ("cpu", "cuda"):
                undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
                torch.set_autocast_enabled(device, False)
            yield

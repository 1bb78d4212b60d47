"""Kernels that lie below autograd, vmap and torch.compile, which therefore work as they would unwatched."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey

BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)  # the keys to redispatch with


def intercept(undo: ExitStack, names: Iterable[str], kernel: Callable[..., Any]) -> None:
    """For each of these operators of ATen, `kernel` gets the name, the operator, the keys and the call's arguments."""
    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for name in names:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, partial(kernel, name, operator), "BackendSelect", with_keyset=True)

"""What a hook must know of where it runs."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._compile import _disable_dynamo

IN_PLACE = re.compile(r"__(i|set).*|.*[^_]_")  # the names of functions that change their first argument

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keeps torch.compile from tracing a function that has side effects. It imports Dynamo only when it is called."""
    return cast(Function, _disable_dynamo(functools.partial(function) if inspect.ismethod(function) else function))


def never_compile(function: Function) -> Function:
    """Between two graphs, Dynamo would compile it by itself. What it calls is still compiled."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
    return function


class _ModuleHook:
    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return None if torch.compiler.is_compiling() or self._hook is None else self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHook, ()


def outside_graphs(hook: Function) -> Function:
    """A module's hook that does nothing where it would be traced, and so leaves compiled code whole. Nor does it do
    anything in a copy of the module, which a script may pickle."""
    return cast(Function, _ModuleHook(eager(hook)))


def graphs_so_far() -> int:
    """That Dynamo has compiled. Importing it would fix Inductor's settings before the script has made them."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return 0 if utilities is None else int(utilities.counters["stats"]["unique_graphs"])


def runs_inductors_code() -> bool:
    frame = inspect.currentframe() if "torch._inductor.output_code" in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != "torch._inductor.output_code":
        frame = frame.f_back
    return frame is not None


def infers_shapes() -> bool:
    """Whether a pipeline's stage is making the trial pass that comes before its first."""
    frame = inspect.currentframe() if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None and not frame.f_code.co_name.endswith("_metadata_inference"):
        frame = frame.f_back
    return frame is not None

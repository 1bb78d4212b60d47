"""The patches of DeepSpeed, for its run in float64."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .patches import Patch, replace


def before_zero_flattens(undo: ExitStack, widen: Callable[[torch.nn.Module, ExitStack], None]) -> None:
    """`widen` gets the engine, and a stack that closes once the buffers are made. Whoever makes the optimizer, that
    comes first, so the library is looked for then."""
    make, patched = Patch.NEW_OPTIMIZER.current, list[object]()

    def widening(flatten: Callable[..., Any]) -> Callable[..., Any]:
        def flatten_wide(engine: torch.nn.Module, optimizer: Any) -> Any:
            with ExitStack() as meanwhile:
                widen(engine, meanwhile)
                return flatten(engine, optimizer)

        return flatten_wide

    @functools.wraps(make)
    def make_and_patch(*args: Any, **kwargs: Any) -> None:
        make(*args, **kwargs)
        if patched or (library := sys.modules.get("deepspeed")) is None:
            return
        patched.append(library)
        for name in ("_configure_zero_optimizer", "_configure_bf16_optimizer"):
            replace(undo, library.DeepSpeedEngine, name, widening(getattr(library.DeepSpeedEngine, name)))
        # Stage 3 refuses float64 there, though it partitions each parameter in its own dtype.
        replace(undo, library.zero.Init, "_set_dtype", lambda context, *_: setattr(context, "dtype", torch.float32))

    Patch.NEW_OPTIMIZER.apply(undo, make_and_patch)

"""Times a training's steps, with one hook."""

import json
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._model_state import sum_of_weights
from ._request import Request


class Timing:
    """A step lasts from one update of the first optimizer to its next. Only the first rank's count."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._optimizer: Optimizer | None = None
        self._facts: dict[str, Any] = {"ends": []}
        self._paused = 0.0

    def install(self, undo: ExitStack) -> None:
        if self._request.in_process:  # earlier runs have left their peaks
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
            if torch.cuda.is_initialized():
                torch.cuda.reset_peak_memory_stats()
        undo.enter_context(register_optimizer_step_post_hook(self._after_update))

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._optimizer is None:
            self._optimizer = optimizer
        if optimizer is self._optimizer:
            torch.compiler.disable(self._note)(optimizer) if torch.compiler.is_compiling() else self._note(optimizer)

    def _note(self, optimizer: Optimizer) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        ends = self._facts["ends"]
        ends.append(now - self._paused)
        first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        if first:
            if len(ends) == self._request.judged:
                self._facts["weights"] = sum_of_weights(optimizer)
            partial = f"{self._request.timing}.partial"
            Path(partial).write_text(json.dumps(self._facts | {"peak_bytes": _peak_bytes()}))
            os.replace(partial, str(self._request.timing))
        if len(ends) == self._request.steps:
            self._request.leave(tells=first)
        self._paused += time.perf_counter() - now


def _peak_bytes() -> int:
    """Of tensors on the GPU, or else of the whole process."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0

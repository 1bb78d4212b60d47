"""Times a training's steps, and sees where it goes when nothing records it."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .._find.model_state import held_by
from .._link.request import Request
from .._link.turns import END, Turns
from .._measure.sums import count_non_finite
from .._watch.updates import Updates


class Timing:
    """A step lasts from one update of the first optimizer to its next. Only the first rank's count."""

    def __init__(self, undo: ExitStack, request: Request) -> None:
        self._request = request
        self._facts: dict[str, Any] = {"ends": []}
        self._turns = None if request.room is None else Turns(request.room)
        self._paused = 0.0
        self._non_finite = 0  # parameters that were so from the start
        if request.in_process:  # earlier runs have left their peaks
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
            if torch.cuda.is_initialized():
                torch.cuda.reset_peak_memory_stats()
        self._is_first = False  # among the ranks
        self._updates = Updates(undo)
        self._updates.before, self._updates.after = self._before_update, self._after_update

    @contextmanager
    def _off_the_clock(self) -> Iterator[float]:
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_reserved(gpu):  # waiting for any other would make a context on it
                torch.cuda.synchronize(gpu)
        now = time.perf_counter()
        yield now - self._paused
        self._paused += time.perf_counter() - now

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._updates.count == 1:
            with self._off_the_clock():
                self._non_finite = _count_non_finite(optimizer)
        if self._updates.count == self._request.judged:
            with self._off_the_clock():
                self._updates.sample(optimizer)
                self._facts["weights"] = self._updates.weights

    def _after_update(self, optimizer: Optimizer) -> None:
        with self._off_the_clock() as now:
            self._facts["ends"].append(now)
            if _count_non_finite(optimizer) > self._non_finite:
                self._facts.setdefault("non_finite", self._updates.count - 1)
            self._is_first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
            if self._is_first:
                partial = f"{self._request.timing}.partial"
                Path(partial).write_text(json.dumps(self._facts | {"peak_bytes": _peak_bytes()}))
                os.replace(partial, str(self._request.timing))
            if self._turns is not None:
                self._wait_after(self._updates.count - 1, self._turns)
            elif self._updates.count == self._request.steps:
                self._request.leave(tells=self._is_first)

    def _wait_after(self, step: int, turns: Turns) -> None:
        """Lockstep ends the run when it has seen enough."""
        turns.wait(lambda turn: turn.until > step or turn.until == END, step if self._is_first else None)

    def end(self) -> None:
        """The script has no more steps, and the other side may yet have to take its own."""
        if self._turns is not None and self._is_first and self._turns.now().led == END:
            self._wait_after(END, self._turns)


def _count_non_finite(optimizer: Optimizer) -> int:
    with torch._C.DisableTorchFunction():
        return count_non_finite(each for each in held_by(optimizer) if each.requires_grad)


def _peak_bytes() -> int:
    """Of tensors on the GPU, or else of the whole process."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0

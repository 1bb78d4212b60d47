"""Only a script's first training is judged. This notices another, so that the first does not stand in for it."""

import inspect
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ._hooks import outside_graphs
from ._model_state import ModelState, held_by
from ._updates import Updates

MOST_UPDATES = 110  # a learning-rate finder usually takes 100
MOST_SECONDS = 10
FINDER_GROWTH = 1.03
LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
WRAPPERS = ("optimizer.py", "contextlib.py")
REMEDY = "To judge that one, put lockstep.record around it"


def place_of_update() -> str:
    """The file and line that call the optimizer."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        file = frame.f_code.co_filename
        if not file.startswith(LIBRARIES) and not file.endswith(WRAPPERS):
            break
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame is not None else ""


class OtherTrainings:
    def __init__(
        self,
        undo: ExitStack,
        updates: Updates,
        state: ModelState,
        found: Callable[[str, str], None],
        leave: Callable[[], None],
    ) -> None:
        """`found` gets what was not judged, and why. `leave` ends the run."""
        self._undo = undo
        self._updates = updates
        self._state = state
        self._found = found
        self._leave = leave
        self._judged: list[Optimizer] = []
        self._renews = False  # whether the loop makes its optimizer anew as a matter of course
        self._first_weights: list[float] = []
        self._moved = False
        self._rates: list[float] = []
        self._unjudged_updates = 0
        self._deadline: float | None = None
        updates.before_any = self._before_update

    def look_ahead(self) -> None:
        """The judged steps are over, and the script goes on for a moment."""
        growth = [later / earlier for earlier, later in pairwise(self._rates) if earlier > 0]
        if len(growth) > 2 and growth[0] > FINDER_GROWTH and all(math.isclose(each, growth[0]) for each in growth):
            why = "the learning rate of the judged steps grows by a constant factor, as a finder's does"
            self._found("whatever training follows", f"{why}. {REMEDY}")
            self._leave()
        self._deadline = time.monotonic() + MOST_SECONDS
        self._undo.enter_context(
            torch.nn.modules.module.register_module_forward_pre_hook(outside_graphs(self._mind_the_time))
        )

    def _mind_the_time(self, *_: Any) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._leave()

    def _before_update(self, optimizer: Optimizer) -> None:
        why = self._why_another(optimizer)
        if why:
            self._found(f"the training at {place_of_update()}", f"{why}. {REMEDY}")
        self._unjudged_updates += bool(why) or self._deadline is not None
        if self._unjudged_updates > MOST_UPDATES or (why and self._deadline is not None):
            self._leave()
        self._mind_the_time()

    def _why_another(self, optimizer: Optimizer) -> str:
        if not self._state.has_any(held_by(optimizer)):
            return "it trains other parameters than the judged steps do"
        self._first_weights = self._first_weights or self._updates.weights
        at_the_start = self._updates.weights == self._first_weights
        self._moved |= not at_the_start
        if self._deadline is None:
            if optimizer not in self._judged:
                self._renews |= any(held_by(each)[0] is held_by(optimizer)[0] for each in self._judged)
                self._judged.append(optimizer)
            self._rates.append(float(optimizer.param_groups[0].get("lr") or 0))
        elif self._moved and at_the_start:
            return "it starts again from the first weights, after the judged steps"
        elif optimizer not in self._judged and not optimizer.state and not self._renews:
            return "its optimizer takes its first step after the judged ones"
        return ""

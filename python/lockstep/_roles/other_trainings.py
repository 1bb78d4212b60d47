"""Only a script's first training is judged. This notices another, so that the first does not stand in for it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch.optim import Optimizer

from .._find.lines import calling_line
from .._find.model_state import ModelState, held_by
from .._torch.hooks import outside_graphs
from .._watch.updates import Updates

MOST_UPDATES = 110  # a learning-rate finder usually takes 100
MOST_SECONDS = 10
FINDER_GROWTH = 1.03
JUMP = 10  # no update is so many times longer than all before it, and moves the weights by that share of their norm
WRAPPERS = ("optimizer.py", "contextlib.py")
REMEDY = "To judge that one, put lockstep.record around it"


def place_of_update() -> str:
    """The file and line that call the optimizer."""
    file, line = calling_line(WRAPPERS)
    return f"{file.name}:{line}"


def _grow_as_a_finders(rates: list[float]) -> bool:
    growth = [later / earlier for earlier, later in pairwise(rates[-4:]) if earlier > 0]
    return len(growth) == 3 and growth[0] > FINDER_GROWTH and all(math.isclose(each, growth[0]) for each in growth)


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
        self._judged: dict[Optimizer, bool] = {}  # and whether it keeps a state
        self._renews = False  # whether the loop makes its optimizer anew as a matter of course
        self._first_weights: list[float] = []
        self._last_weights: list[float] = []
        self._longest_stride = 0.0
        self._rates: list[float] = []
        self._unjudged_updates = 0
        self._deadline: float | None = None
        updates.before_any = self._before_update

    def look_ahead(self) -> None:
        """The judged steps are over, and the script goes on for a moment."""
        self._deadline = time.monotonic() + MOST_SECONDS
        self._undo.enter_context(
            torch.nn.modules.module.register_module_forward_pre_hook(outside_graphs(self._mind_the_time))
        )

    def _mind_the_time(self, *_: Any) -> None:
        if self._deadline is not None and (time.monotonic() > self._deadline or self._unjudged_updates > MOST_UPDATES):
            if _grow_as_a_finders(self._rates):
                why = "the learning rate of the judged steps goes on growing by a constant factor, as a finder's does"
                self._found("whatever training follows", f"{why}. {REMEDY}")
            self._leave()

    def _before_update(self, optimizer: Optimizer) -> None:
        why = self._why_another(optimizer)
        if why:
            self._found(f"the training at {place_of_update()}", f"{why}. {REMEDY}")
        self._unjudged_updates += bool(why) or self._deadline is not None
        if why and (self._unjudged_updates > MOST_UPDATES or self._deadline is not None):
            self._leave()
        self._mind_the_time()

    def _why_another(self, optimizer: Optimizer) -> str:
        if not self._state.has_any(held_by(optimizer)):
            return "it trains other parameters than the judged steps do"
        weights, last = self._updates.weights, self._last_weights or self._updates.weights
        self._first_weights, self._last_weights = self._first_weights or weights, weights
        at_the_start = weights == self._first_weights
        stride = math.dist(weights, last) if len(weights) == len(last) else 0
        jumps = any(weights) and stride > max(JUMP * self._longest_stride, math.hypot(*last) / JUMP)
        self._longest_stride = max(self._longest_stride, stride)
        self._rates.append(float(optimizer.param_groups[0].get("lr") or 0))
        if self._deadline is None:
            if optimizer not in self._judged:
                self._renews |= any(held_by(each)[0] is held_by(optimizer)[0] for each in self._judged)
            self._judged[optimizer] = bool(optimizer.state)
        elif jumps or (self._longest_stride > 0 and at_the_start):
            return "it starts again from other weights, after the judged steps"
        elif self._judged.get(optimizer, True) and not optimizer.state and not self._renews:
            return "its optimizer takes its first step after the judged ones"
        elif _grow_as_a_finders(self._rates[:-1]) and self._rates[-1] < self._rates[-2] / 2:
            return "it follows a learning-rate finder"
        return ""

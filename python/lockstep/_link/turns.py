"""A run that stays alive waits between its steps while others take theirs. harness/core/diff/start.cpp gives the turns.

Steps are counted as the training counts them. The two ends write to small files in the run's room, a folder.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .request import STATE
from .standstill import standing_still

END = 1 << 40  # later than any step
SECONDS_BETWEEN_LOOKS = 0.002


class Turn(NamedTuple):
    judged: int  # the step that is being judged, or is next to be: nothing before its state is needed
    until: int  # the run goes on until it has recorded this step
    led: int  # the last step that its leader has recorded

    def needs(self, key: str, step: int, is_initial: bool) -> bool:
        """Whether a leader holds this tensor of that step. An initial state counts as the step before the first."""
        own = key.split("/", 2)[2] if key.startswith("replica/") else key
        return step >= self.judged or (step == self.judged - 1 and (is_initial or own.startswith(STATE)))


class Turns:
    def __init__(self, room: str) -> None:
        self.room = room
        self._folder = Path(room)

    def now(self) -> Turn:
        return Turn(*map(int, (self._folder / "turn").read_text().split()))

    def wait(
        self,
        done: Callable[[Turn], bool],
        reached: int | None = None,
        meanwhile: Callable[[float], None] = time.sleep,
    ) -> None:
        """The first rank says which step it has `reached`, and lockstep then gives the turn to another run."""
        self._wait(done, meanwhile, "reached", reached)

    def wait_for_leader(self, step: int) -> None:
        """Until that has recorded the step, or has ended."""
        self._wait(lambda turn: turn.led >= step, time.sleep, "needs", step)

    def _wait(
        self, done: Callable[[Turn], bool], meanwhile: Callable[[float], None], name: str, step: int | None
    ) -> None:
        if done(self.now()):
            return
        with standing_still():
            if step is not None:
                self._say(name, step)
            while not done(self.now()):
                meanwhile(SECONDS_BETWEEN_LOOKS)

    def go_free(self) -> None:
        """The run has nothing to hold, so none of its ranks waits."""
        (self._folder / "free").touch()

    def is_free(self) -> bool:
        return (self._folder / "free").exists()

    def _say(self, name: str, step: int) -> None:
        partial = self._folder / f"{name}-{os.getpid()}"
        partial.write_text(str(step))
        partial.replace(self._folder / name)

"""Carries out lockstep's request in a training that need not know of it."""

import atexit
import json
import os
import random
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import torch

from .._link.file_guard import guard_native_writers
from .._link.request import Request
from .._link.turns import Turns


class Runner(ExitStack):
    """The hooks of one run. The modules that they need are slow to import, and torchrun's agent needs none."""

    current: ClassVar["Runner | None"] = None

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
        self._end_timing: Callable[[], None] = lambda: None

    def __enter__(self) -> "Runner":
        from .._torch.cuda_graphs import Captures
        from .._vary.switches import Switches
        from .._vary.widening import Widening
        from .._watch.by_hand import UpdatesByHand, notice_updates_by_hand
        from .._watch.updates import Updates
        from .course import start_run
        from .discovery import Discovery
        from .setup import Settings
        from .timing import Timing
        from .turn_taking import TurnTaking

        request = self.request
        self.callback(setattr, Runner, "current", Runner.current)
        Runner.current = self
        if request.seed is not None:
            _seed(request.seed)
        if "LOCKSTEP_FILES_HELD" not in os.environ:
            guard_native_writers(self)
        if request.beat is not None:
            self._beat(Path(request.beat))
        self.switches = Switches(self, request.switches, request.lowered)
        self.discovery: Discovery | None = None
        self._by_hand = UpdatesByHand(self) if request.by_hand else None
        self.captures = Captures(self) if request.float64 or request.lowered else None
        self.widening: Widening | None = None
        if request.float64 and self.captures:  # its patches come late, and must yet outlast those of the recording
            self.widening = Widening(self.enter_context(ExitStack()), request, self.captures)
        if request.timing is not None:
            self._end_timing = Timing(self, request).end
            return self
        self.turn_taking = None if request.room is None else TurnTaking(self, request, Turns(request.room))
        if self.widening is not None:
            self.widening.widen_before_wrapping()
        self.updates = None if request.follows or request.altered or request.is_long else Updates(self)
        if self.updates is not None:
            self.updates.before = self.updates.sample
        if request.discovers:
            settings = Settings(Path(request.trace), request.steps or 20, request.follow)
            discovery = Discovery(lambda undo, found: start_run(undo, found, settings, self), request.follow, request)
            if not request.by_hand:
                notice_updates_by_hand(discovery.until_an_optimizer, self._start_again_by_hand)
            self.discovery = self.enter_context(discovery)
            if (widening := self.widening) is not None:
                self.discovery.before_autocast = lambda: widening.widen([])
        return self

    def _start_again_by_hand(self) -> None:
        Path(self.request.finds_by_hand).touch()
        self.request.leave()

    def _beat(self, file: Path) -> None:
        """Tells lockstep that the training has not stalled."""
        from .._watch.updates import Updates

        beats = self.enter_context(file.open("ab", buffering=0))

        def beat(_: object) -> None:
            beats.write(b".")

        Updates(self).before_any = beat

    def give_way(self) -> None:
        """The script has entered lockstep.record, which knows better."""
        if self.discovery is None:
            return
        if self.discovery.recording is not None:
            Path(self.request.named).touch()
            self.request.leave()
        self.discovery.close()

    def end(self) -> None:
        """The training has ended of its own accord."""
        if self._by_hand is not None:
            self._by_hand.end()
        self._end_timing()
        if self.discovery is not None and self.discovery.recording is not None:
            self.discovery.recording.break_off(SystemExit(0))


def attach_to_process() -> None:
    runner = Runner(Request.parse(json.loads(os.environ["LOCKSTEP_RUN"]), in_process=False)).__enter__()
    atexit.register(runner.end)


def _seed(seed: int) -> None:
    import numpy as np

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)

"""A long run notes the pulse of every step, and records only its windows. harness/core/diff/round.cpp asks for it."""

import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.optim import Optimizer

from .._find.model_state import held_by
from .._find.ranks import Ranks
from .._link.generators import FollowingGenerators, LeadingGenerators
from .._watch.pulse import Pulse
from .._watch.updates import Updates
from .other_trainings import MOST_UPDATES, place_of_update
from .recording import Recording
from .runner import Runner
from .setup import Settings, start_recording
from .subject import Subject

WANDERING = 0.1  # the share of itself by which each weight is pushed


class Course:
    def __init__(self, undo: ExitStack, subject: Subject, settings: Settings, runner: Runner) -> None:
        self.state = subject.state()
        self._subject = subject
        self._settings = settings
        self._runner = runner
        self._request = request = runner.request
        self._windows = {each.start: each for each in request.by_window()}
        self._step = 0  # that is being taken
        self._until = request.until
        self._foreign_updates = 0  # since the last step
        self._recording: Recording | None = None
        self._window = ExitStack()

        self._device = device = next(iter(self.state.parameters.values())).device
        self._ranks = ranks = Ranks(subject.model, self.state.parameters.values(), settings.distributed, all_train=True)
        self._folder = folder = Path(request.pulses)
        folder.mkdir(parents=True, exist_ok=True)
        self._pulses = undo.enter_context((folder / f"pulses-{ranks.rank}").open("wb", buffering=0))
        self._generators = (
            LeadingGenerators(undo, folder, ranks.rank, device)
            if request.led_pulses is None
            else FollowingGenerators(undo, Path(request.led_pulses), ranks.rank, ranks.size, device)
        )
        self._pulse = Pulse(self.state, settings.batch_dim, device)
        self._pulse.install(undo, subject.called, self._generators.on_entering, self._after_call)
        self._watches = subject.watch(undo, device, request)
        self._watches.draws.watch(False, None)
        self._watches.draws.take()
        self._watches.draws.shuffles_alike = True
        self._hear_of_steps()
        Updates(undo).before_any = self._count_update
        undo.enter_context(self._window)

    def _hear_of_steps(self) -> None:
        self._watches.steps.before, self._watches.steps.after = self._before_update, self._after_update

    def _in_window(self) -> bool:
        return self._recording is not None and self._recording.has_steps_left

    def _after_call(self, rows: int, has_drawn: bool) -> None:
        if self._in_window():
            return
        if self._request.wanders and has_drawn:  # as another kernel for dropout might
            torch.rand(1, device=self._device)
        self._generators.at((self._step, rows))

    def _count_update(self, optimizer: Optimizer) -> None:
        """The script may go on to train another model, or another part of this one."""
        known = self._watches.steps.optimizers
        if optimizer in known or {id(each) for one in known for each in held_by(one)} >= set(
            map(id, held_by(optimizer))
        ):
            return
        if self._subject.averages is not None and not (self._folder / "other-training").exists():  # none was named
            (self._folder / "other-training").write_text(place_of_update())
        self._foreign_updates += 1
        if self._foreign_updates > MOST_UPDATES:
            self.break_off(SystemExit(0))
            self._request.leave(tells=self._ranks.rank == 0)

    def _before_update(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        self._generators.on_entering()  # for a loop that never calls its model as a whole
        self._pulse.before_update(optimizer, scale, skipped)
        if self._recording is not None:
            self._recording.before_update(optimizer, scale, skipped)
        self._leave_if_done()

    def _after_update(self) -> None:
        if self._recording is not None:
            self._recording.after_update()
            if self._recording.is_over:
                self._recording = None
                self._window.close()
        # An optimizer's second update shows only then that a step has ended, when the next has had its passes.
        pulse = self._pulse.take() | {"ends_late": self._watches.steps.running()}
        self._pulses.write(json.dumps(pulse).encode() + b"\n")
        self._step, self._foreign_updates = self._step + 1, 0
        if not pulse["finite"] and self._ranks.size == 1:
            self._until = min(self._until, self._step)
        self._leave_if_done()
        self._generators.at((self._step, 0))
        if not self._in_window():
            with torch.no_grad():
                self._prepare_step()
        self._pulse.before_step()

    def _prepare_step(self) -> None:
        step = self._step
        if self._request.wanders and (step + 1 in self._windows or step.bit_count() == 1):
            self._request.move(self.state.weights(), step, least=WANDERING)
        if step + 1 in self._windows and self._subject.averages is not None:
            self._subject.averages.look_afresh()
        if (window := self._windows.get(step)) is not None:
            settings = dataclasses.replace(
                self._settings, path=Path(window.trace), steps=window.steps or 1, follow=window.follow, start=step
            )
            self._recording = start_recording(self._window, self._subject, settings, self._runner, window)
            self._hear_of_steps()

    def _leave_if_done(self) -> None:
        if self._step >= self._until and (self._recording is None or self._recording.is_over):
            self._leave()

    def _leave(self) -> None:
        self._ranks.to_first(None)  # so that every rank has written its last pulse
        self._request.leave(tells=self._ranks.rank == 0)

    def end(self) -> None:
        """The loop has left lockstep.record."""
        if self._recording is not None:
            self._recording.write_pending()
        self.break_off(SystemExit(0))
        self._leave()

    def break_off(self, error: BaseException) -> None:
        if self._recording is not None:
            self._recording.break_off(error)


Started = Recording | Course


def start_run(undo: ExitStack, subject: Subject, settings: Settings, runner: Runner | None) -> Started:
    if runner is not None and runner.request.is_long:
        return Course(undo, subject, settings, runner)
    return start_recording(undo, subject, settings, runner, runner.request if runner is not None else None)

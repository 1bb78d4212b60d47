"""What a recording does besides, when it is one of the runs that lockstep has asked for."""

import json
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from .._find.model_state import ModelState
from .._link.files import Leader
from .._link.request import Request
from .._measure.host import Tensors
from .._vary.displacement import DISPLACED, displace, keeps_own_weights
from .._watch.steps import Steps
from .header import PASSES_IN_UPDATE, QUANTISED_STATE, Header
from .initial_state import NEAR, NEAR_IN_FLOAT32, InitialState
from .other_trainings import OtherTrainings, place_of_update
from .runner import Runner


class Rerun:
    def __init__(
        self, runner: Runner, request: Request, state: ModelState, header: Header, leader: Leader | None, steps: Steps
    ) -> None:
        self.request = request
        self._runner = runner
        self._state = state
        self._header = header
        self._leader = leader
        self._steps = steps
        self._roundings = runner.widening.roundings if runner.widening is not None else None
        self._is_logic = self.request.float64 and not self.request.cuts
        self._initial: InitialState | None = None
        self._others: OtherTrainings | None = None
        self._displaced: set[str] = set()
        self._unmoved: Tensors = {}
        self._passes: int | None = 0  # backward ones, until the first update

    def watch_other_trainings(self, undo: ExitStack, amend: Callable[[], None], leave: Callable[[], None]) -> None:
        def found(what: str, why: str) -> None:
            self._header.leave_unjudged("training", what, why)
            amend()

        if self._runner.updates is not None:
            self._others = OtherTrainings(undo, self._runner.updates, self._state, found, leave)

    def widen_state(self) -> None:
        if self._runner.widening is not None:
            self._runner.widening.widen(self._state.holders())

    def start_from(self, own: Tensors, led: Tensors | None) -> Tensors | None:
        """Gets the record of the initial state, and returns what to load of the leader's."""
        if self._state.sharded:
            return led
        self._initial = InitialState(self._state, own, led, self.request.altered)
        return None if led is None else self._initial.to_load()

    def before_step(self, index: int, loaded: Tensors | None) -> None:
        jitter = self._roundings.weight_jitter if self._roundings is not None else 0
        self.request.move(self._state.weights(), index, least=jitter)
        self._unmoved = (loaded or {}) if jitter else {}
        if self._initial is not None:
            self._initial.before_first_pass()

    def before_backward(self) -> None:
        if self._passes is not None:
            if self._passes and not self._state.has_gradients():  # those have reached no update, or so it seems
                self._header.set_facts(warm_up=self._passes)
            self._passes += 1
        if self._initial is not None:
            self._initial.after_first_pass()

    def settle_initial_state(self) -> None:
        self._passes = None
        initial, self._initial = self._initial, None
        if initial is not None:
            wide = self._leader is None or self._leader.header["precision"] == "float32"
            initial.settle(None if self._is_logic else NEAR_IN_FLOAT32 if wide else NEAR)
            self._header.set_facts(training=place_of_update())

    def before_update(self, index: int, optimizer: Optimizer, gradients: Tensors) -> None:
        parameters = dict(self._state.updated_by(optimizer))
        # What stood in for unseen constants is to move the passes, and not the update.
        self._state.load_weights(
            {key: self._unmoved[key] for key in self._unmoved.keys() & map("param/{}".format, parameters)}
        )
        if index == 0 and self._is_logic and self._may_displace():
            self._header.declare({DISPLACED: True})
            with torch._C.DisableTorchFunction():
                displace(((name, each) for name, each in parameters.items() if name not in self._displaced), gradients)
            self._displaced.update(parameters)

    def _may_displace(self) -> bool:
        if self._leader is not None:
            return DISPLACED in self._leader.header["declares"]
        return bool(self._displaced) or not any(map(keeps_own_weights, self._steps.optimizers))

    def own_marks(self, rank: int) -> Tensors:
        return self._roundings.take(rank) if self._roundings is not None else {}

    def after_update(self, index: int, record: Tensors) -> None:
        self._header.declare(
            {PASSES_IN_UPDATE: self._steps.passes_in_update, QUANTISED_STATE: self._state.has_quantised_slots()}
        )
        if self.request.switched_off:
            self._header.set_facts(switched_off=" ".join(sorted(self._runner.switches.used)))
        if self._roundings is not None and self._leader is not None:
            self._header.declare(self._roundings.compare(record, self._leader.step(index)))
        if (updates := self._runner.updates) is not None and updates.count > 0:
            self._header.set_facts(updates=updates.count, weights=json.dumps(updates.weights))

    def finish(self, tells: bool) -> None:
        """The last step is written. A script that has named its own steps runs to its end, if nothing was altered."""
        request = self.request
        if request.is_long:  # this was only one of its windows
            return
        if self._others is not None and request.looks_ahead and (request.in_process or request.done is not None):
            self._others.look_ahead()
        elif request.altered or request.steps is not None or request.discovers:
            request.leave(tells)

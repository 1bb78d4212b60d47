"""Turns what the hooks see into the files of a trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from .._find.averages import Averages
from .._find.model_state import ModelState
from .._find.ranks import Ranks
from .._link.files import ENTERING, Writer
from .._link.micro_batches import join
from .._link.padding import padded_inputs
from .._link.plan import Plan
from .._measure.digests import fingerprint
from .._measure.host import Tensors, owned
from .._torch.cuda_graphs import refuse_capture
from .._watch.clipping import Clipping
from .._watch.evaluation import Evaluation, is_due
from .._watch.passes import Passes
from .._watch.stages import through_stages, without_twins
from .following import MOMENTA, Leading, momenta_of
from .header import Header
from .rerun import Rerun
from .turn_taking import TurnTaking


@dataclass
class Recording:
    plan: Plan
    state: ModelState
    passes: Passes
    clipping: Clipping
    evaluation: Evaluation
    ranks: Ranks
    header: Header
    role: Leading
    writer: Writer | None
    rerun: Rerun | None
    averages: Averages | None
    turn_taking: TurnTaking | None

    def __post_init__(self) -> None:
        self.request = self.rerun.request if self.rerun is not None else None
        is_window = self.request is not None and self.request.is_long  # which is begun only when its steps have come
        self._index = 0 if is_window else -self.plan.start  # in the trace, of the step being taken
        self._gradients: Tensors = {}
        self._rates: list[float] = []
        self._momenta: list[float] = []
        self._skipped = False
        self._left: list[tuple[str, int]] | None = None  # the sums of the state, until the next step is entered
        self._entering: Tensors = {}
        self._pending: Tensors | None = None
        self._initial: Tensors = {}  # this rank's part of the initial state, until that is written
        self._has_average = False  # on any rank
        self._pending_average: Tensors | None = None
        self._found_average = self.state.ema is not None
        self.is_over = False

    @property
    def has_steps_left(self) -> bool:
        return self._index < self.plan.steps

    def begin(self) -> None:
        if self._index == 0:
            self._close({})
        else:
            self.passes.watch(False, None)

    def on_entering(self) -> None:
        left, self._left = self._left, None
        if left is not None and left != self.state.sums():
            self._entering = {ENTERING + key: tensor for key, tensor in self.state.state().items()}
        self._entering |= {ENTERING + key: tensor for key, tensor in self.state.stale_copies().items()}
        # An update of the average from here on is too late for the last step.
        if self.request and self._pending is not None and self._index > 0:
            if self.ranks.size == 1:
                self.write_pending()
            elif self._pending_average is None:
                self._pending_average = self._take_average(self._pending)

    def before_update(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        if self._index < self.plan.steps or self._pending is not None:
            refuse_capture("an optimizer's step")
        if self.rerun is not None:
            self.rerun.settle_initial_state()
        self.write_pending()
        if not 0 <= self._index < self.plan.steps:
            return
        own = self.state.gradients(optimizer, float(scale))
        self._skipped |= bool(skipped)
        self._momenta += momenta_of(optimizer) if self.request is not None else []
        self._rates += self.role.rates(self._index, optimizer, len(self._rates), self._skipped)
        if self._skipped:
            self._gradients |= owned(own)
            return
        recorded, given = self.role.gradients(self._index, optimizer, own, float(scale))
        self._gradients |= recorded if self.state.has_one_optimizer else owned(recorded)
        if self.rerun is not None:
            self.rerun.before_update(self._index, optimizer, given)

    def after_update(self) -> None:
        self.role.after_update()
        if 0 <= self._index < self.plan.steps:
            self._gradients |= self.ranks.gradients_of_others(self._gradients)
        norm = self.clipping.norm_before(each for key, each in self._gradients.items() if key.startswith("grad/"))
        step = self._step_record(norm) if 0 <= self._index < self.plan.steps else {}
        self._index += 1
        if 0 <= self._index <= self.plan.steps:
            self._close(step)

    @contextmanager
    def no_update(self) -> Iterator[None]:
        """Around the replay of a CUDA graph, in which a step would be neither counted nor recorded."""
        parameters = self.state.parameters.values() if self._index < self.plan.steps else ()
        before = fingerprint(parameters)
        yield
        if fingerprint(parameters) != before:
            raise RuntimeError(
                "cannot record a CUDA graph that updates the parameters; capture only the forward and backward passes, "
                "and call optimizer.step() after each replay"
            )

    def end(self) -> None:
        self.write_pending()
        self._finish()
        if self._index < self.plan.steps:
            warnings.warn(
                f"the loop ended after {max(self._index, 0)} of the {self.plan.steps} steps to record", stacklevel=4
            )

    def break_off(self, error: BaseException) -> None:
        """The other ranks may be gone, so none is waited for."""
        if self.is_over:
            return
        self.write_pending(alone=True)
        meant = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and error.code in (0, None))
        if meant:
            self._close_trace()

    def _close_trace(self) -> None:
        if self.writer is not None and self.writer.is_short:
            self.writer.close()
            if self.turn_taking is not None:
                self.turn_taking.linger()

    def give_up(self) -> None:
        """Ends the run, where the ranks are not known to meet."""
        self.break_off(SystemExit(0))
        if self.request is not None:
            self.request.leave(tells=self.is_over or self.writer is not None)

    def amend_header(self) -> None:
        if self.writer is not None and self._index > 0:
            self.writer.amend(self.header.fields())

    def write_pending(self, alone: bool = False) -> None:
        """A loop updates its EMA after the optimizer, so a step that has one waits for the next."""
        record, self._pending = self._pending, None
        if record is None:
            return
        if self._index == 0:
            self.header.set_names([self.state.names()] if alone else self.ranks.to_first(self.state.names()))
        average = self._take_average(record) if self._pending_average is None else self._pending_average
        state, self._initial, self._pending_average = self._initial | average, {}, None
        meets = not alone and (self._index == 0 or self._has_average)
        # Each rank averages its own statistics.
        own = {f"ema/{name}" for name in self.state.buffers()}
        shared = {key: each for key, each in state.items() if key.partition("#")[0] not in own}
        record |= state | (self.ranks.replicas(shared) if meets else {})
        if self.writer is not None:
            self.role.write(self.writer, self._index - 1, record, self.header.fields())
        if self.turn_taking is not None and self._index > 0 and (self.writer is not None or not alone):
            record.clear()  # whatever is still needed, the holder has
            self.turn_taking.wait_after(self.plan.start + self._index - 1)
        if self._index == self.plan.steps and self.request is not None and not alone:
            self._finish()

    def _take_average(self, record: Tensors) -> Tensors:
        if self.averages is not None and self.rerun is not None:
            self.state.ema = self.averages.look(self.passes.untrained_calls) or None
            self.header.add_averages(self.averages)
            self.rerun.widen_state()
        average = self.role.average(self._index - 1, record)
        if self.averages is not None:
            self._found_average, self.state.ema = bool(average), None
        return average

    def _finish(self) -> None:
        if self.is_over:
            return
        self._close_trace()
        self.ranks.from_first(None)  # so that no rank goes on to read a trace that is still being written
        self.is_over = True
        if self.rerun is not None:
            self.rerun.finish(tells=self.writer is not None)

    def _step_record(self, norm: float | None) -> Tensors:
        own = self.passes.take()
        own.stage = next(iter(self.state.parameters))
        own.keyed |= self.rerun.own_marks(self.ranks.rank) if self.rerun is not None else {}
        ranks = self.ranks.to_first(own)
        if self.request is not None or self.state.sharded:
            ranks = through_stages(without_twins(ranks, self.ranks.shards))
        micro_batches = [micro_batch for seen in ranks for micro_batch in seen.micro_batches]
        record, omitted = join(micro_batches, [draw for seen in ranks for draw in seen.draws])
        if self.request is not None:
            padded = padded_inputs(micro_batches, self.role.step(self._index))
            record, omitted = record | padded, omitted - padded.keys()
        if self.ranks.deals:
            record["piece/dealt"] = torch.tensor(True)
        self.header.add_step(self._index, ranks, omitted, self._skipped)
        record["loss"] = torch.tensor(sum(sum(seen.losses) for seen in ranks) / max(len(ranks), 1), dtype=torch.float64)
        record["lr"] = torch.tensor(self._rates, dtype=torch.float64)
        if self._momenta:
            record[MOMENTA] = torch.tensor(self._momenta, dtype=torch.float64)
        if norm is not None:
            record["grad_norm"] = torch.tensor(norm, dtype=torch.float64)
        record |= self._gradients
        for seen in ranks:
            record |= seen.keyed
        if self.ranks.size > 1:
            self.header.place(record)
        if self.rerun is not None:
            self.rerun.after_update(self._index, record)
        record |= self._entering
        self._gradients, self._rates, self._momenta, self._skipped, self._entering = {}, [], [], False, {}
        return record

    def _close(self, record: Tensors) -> None:
        """Adds the state to a step's record, or to none for the initial one, and gets ready for the next step."""
        at_once = self._index + self.plan.start == 0
        if not at_once:
            self.passes.watch(False, None)
        evaluates = self._index > 0 and not (self.request and self.request.cuts_only)
        evaluates = evaluates and bool(self.evaluation.kinds()) and is_due(self._index - 1, self.plan.steps)
        if self._index > 0 and not evaluates and self._can_lend():
            record |= self.state.borrowed_state()
            self._pending, self._pending_average = record, {}
            self.write_pending()
            leading = None if self.is_over else self.role.state_after(self._index - 1)
            has_already = self.role.shared
        else:
            has_already = set()
            leading = self._add_state(record, at_once)
            self._pending = record
        if leading is not None:
            self.state.load_state(leading, has_already)
        if self.rerun is not None:
            self.rerun.before_step(self._index, leading)
        if self._index > 0:
            self._end_with_leader()
        watching = self._index < self.plan.steps
        if watching and self._index > 0 and self.writer is not None and not self.plan.only and not self.state.sharded:
            self._left = self.state.sums()
        if evaluates:
            record |= self.evaluation.run()
        # The first pass may set some of the state, and a pipeline's ranks first meet at the update.
        waits = self.request is not None if at_once else self._has_average or (self.averages is not None and watching)
        if not waits:
            self.write_pending()
        self.passes.watch(watching, self.role.step(self._index) if watching else None, goes_on=at_once)

    def _can_lend(self) -> bool:
        """Whether the step is whole as the optimizer leaves it, so that its state needs no copy to be judged."""
        if self.turn_taking is None or not self.turn_taking.lends or self.state.sharded:
            return False
        if self._found_average or self.role.may_have_average():
            return False
        return self.averages is None or not self.averages.look(self.passes.untrained_calls)

    def _add_state(self, record: Tensors, at_once: bool) -> Tensors | None:
        """Returns the leader's state, as far as this run is to go on from it."""
        leading = self.role.state_after(self._index - 1)
        if self._index == 0 and not at_once:
            self.role.arrive(record)
        if at_once and leading is not None and self.role.adopts_state:
            self.state.load_state(leading)
            self.state.refresh_working_copies()
        state = self.state.state()
        if self._index > 0:
            record |= owned(record) | state | self.ranks.replicas(state)
        else:
            self._initial = state
        if at_once:
            self._pending_average = self._take_average(record)
            return self.rerun.start_from(state, leading) if self.rerun is not None else leading
        # An average may be a teacher that runs ahead of the model, so a window does not wait for its update.
        if self._index == 0 and self.request is not None and self.request.is_long:
            self._pending_average = self._take_average(record)
        self._has_average = self.ranks.anywhere(self._found_average)
        return leading

    def _end_with_leader(self) -> None:
        """One that is still running may turn out to have fewer steps than it meant to."""
        steps = self.role.steps_with(self._index)
        if steps < self.plan.steps:
            self.plan.steps = steps
            if self.writer is not None:
                self.writer.shorten(steps)
            if self._pending is None:
                self._finish()

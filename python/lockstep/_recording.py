"""Turns what the hooks see into the files of a trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from ._clipping import Clipping
from ._cuda_graphs import fingerprint, refuse_capture
from ._evaluation import Evaluation, is_due
from ._files import ENTERING, Leader, Tensors, Writer, content_of
from ._header import Header
from ._micro_batches import LeaderBatch, join
from ._model_state import ModelState
from ._passes import Passes
from ._plan import Plan
from ._ranks import Ranks
from ._rerun import Rerun


@dataclass
class Recording:
    plan: Plan
    state: ModelState
    passes: Passes
    clipping: Clipping
    evaluation: Evaluation
    ranks: Ranks
    header: Header
    leader: Leader | None
    writer: Writer | None
    rerun: Rerun | None
    has_ema: bool

    def __post_init__(self) -> None:
        self._index = -self.plan.start  # in the trace, of the step being taken
        self._gradients: Tensors = {}
        self._rates: list[float] = []
        self._skipped = False
        self._left: list[tuple[str, int]] | None = None  # the sums of the state, until the next step is entered
        self._entering: Tensors = {}
        self._pending: Tensors | None = None

    def begin(self) -> None:
        if self._index == 0:
            self._close({})

    def on_entering(self) -> None:
        left, self._left = self._left, None
        if left is not None and left != self.state.sums():
            self._entering = {ENTERING + key: tensor for key, tensor in self.state.state().items()}

    def before_update(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        if self._index < self.plan.steps or self._pending is not None:
            refuse_capture("an optimizer's step")
        self.write_pending()
        if not 0 <= self._index < self.plan.steps:
            return
        own = self.state.gradients(optimizer, float(scale))
        self._gradients |= own
        self._rates += [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        self._skipped |= bool(skipped)
        if self.leader is not None and not self._skipped and self._index not in self.leader.header.get("skipped", []):
            # From equal gradients the updates must be equal too, and Adam no longer magnifies their rounding.
            led = self.leader.step(self._index)
            given = {key: led[key] for key in own if key in led and self.plan.keeps(key) and led[key].isfinite().all()}
            self.state.load_gradients(optimizer, given, float(scale))

    def after_update(self) -> None:
        norm = self.clipping.norm_before(self._gradients.values())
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
        self.write_pending(alone=True)
        meant = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and error.code in (0, None))
        if meant and self.writer is not None:
            self.writer.close()

    def write_pending(self, alone: bool = False) -> None:
        """A loop updates its EMA after the optimizer, so a step that has one waits for the next."""
        record, self._pending = self._pending, None
        if record is None:
            return
        leading = self._leading()
        if leading is not None and self._index == 0 and self.plan.start > 0:
            self.state.load_average(leading)
        average = self.state.average()
        self._write(record | average | (self.ranks.replicas(average) if average and not alone else {}))
        if leading is not None:
            self.state.load_average(leading)
        if self._index == self.plan.steps and self.rerun is not None and not alone:
            self._finish()

    def _finish(self) -> None:
        if self.writer is not None:
            self.writer.close()
        self.ranks.from_first(None)  # so that no rank goes on to read a trace that is still being written
        if self.rerun is not None:
            self.rerun.leave()

    def _write(self, record: Tensors) -> None:
        if self.writer is None:
            return
        if self.leader is None:
            kept = {key: each for key, each in record.items() if self.plan.keeps(key)}
            return self.writer.add(kept, self.header.fields(), None, ())
        led = self.leader.step(self._index - 1)
        if self.rerun is not None:
            record = {key: each for key, each in record.items() if self.rerun.keeps(key, led.get(key))}
        kept = {key: each for key, each in record.items() if self.plan.keeps(key)}
        extra = {key: each for key, each in record.items() if self.plan.keeps_for_its_gradient(key)}
        same = {key for key, each in extra.items() if key in led and content_of(each) == content_of(led[key])}
        kept |= {key: each for key, each in extra.items() if key not in same}
        return self.writer.add(kept, self.header.fields(), self.leader.fingerprint(self._index - 1), sorted(same))

    def _leading(self) -> Tensors | None:
        """The leader's state before the next step. Each run records its own first, so that the two are compared, and
        takes the first step from that too, unless it is to be probed."""
        if self.leader is None or (self._index + self.plan.start == 0 and self.rerun is None):
            return None
        return self.leader.step(self._index - 1)

    def _step_record(self, norm: float | None) -> Tensors:
        ranks = self.ranks.to_first(self.passes.take())
        record, omitted = join([micro_batch for seen in ranks for micro_batch in seen.micro_batches])
        self.header.add_step(self._index, ranks, omitted, self._skipped)
        record["loss"] = torch.tensor(sum(sum(seen.losses) for seen in ranks) / self.ranks.size, dtype=torch.float64)
        record["lr"] = torch.tensor(self._rates, dtype=torch.float64)
        if norm is not None:
            record["grad_norm"] = torch.tensor(norm, dtype=torch.float64)
        record |= self._gradients
        for seen in ranks:
            record |= seen.cuts
        if self.ranks.size > 1:
            self.header.place(record)
        record |= self._entering
        self._gradients, self._rates, self._skipped, self._entering = {}, [], False, {}
        return record

    def _close(self, record: Tensors) -> None:
        """Adds the state to a step's record, or to none for the initial one, and gets ready for the next step."""
        self.passes.watch(False, None)
        leading = self._leading()
        if leading is not None and self._index == 0 and self.plan.start > 0:
            self.state.load_state(leading)
        state = self.state.state()
        record = record | state | self.ranks.replicas(state)
        if leading is not None:
            self.state.load_state(leading)
        if self.rerun is not None:
            self.rerun.move(self.state.weights(), self._index)
        watching = self._index < self.plan.steps
        if watching and self._index > 0 and self.writer is not None and not self.plan.only:
            self._left = self.state.sums()
        if self._index > 0 and is_due(self._index - 1, self.plan.steps) and not (self.rerun and self.rerun.cuts):
            record |= self.evaluation.run()
        self._pending = record
        if not self.has_ema or self._index + self.plan.start == 0:
            self.write_pending()
        self.passes.watch(watching, LeaderBatch(self.leader.step(self._index)) if self.leader and watching else None)

"""Turns what the hooks see into a trace."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch.optim import Optimizer

from ._cuda_graphs import around_replays, fingerprint, refuse_capture
from ._files import Leader, Tensors, Writer
from ._header import BATCH_NORM_PER_PIECE, Header, environment
from ._micro_batches import LeaderBatch, join
from ._model_state import Model, ModelState
from ._passes import Passes
from ._precision import FORMATS, coarsest, format_of
from ._ranks import Ranks
from ._steps import Steps

MOST_STEPS = 1_000_000


@contextmanager
def record(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    path: str | os.PathLike[str],
    steps: int = 20,
    *,
    follow: str | os.PathLike[str] | None = None,
    start: int | None = None,
    only: str | Sequence[str] = (),
    ema: Model | None = None,
    stacked: bool = False,
    batch_dim: int = 0,
    precision: str | None = None,
    strict: bool = False,
    distributed: bool | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Writes the steps that the loop inside takes as a trace. After `steps` of them the loop goes on unwatched.

    Args:
        model: the module that the loop calls, with any wrappers; or a list of modules; or tensors by name.
        optimizer: or several, each of which steps once in a step.
        path: a new or empty folder. Under DistributedDataParallel, every rank gives the same.
        steps: how many to record.
        follow: a trace whose state and dropout masks this run takes at each step. It changes the model.
        start: the first step to record; by default 0, or that of the trace followed.
        only: globs of the keys to keep, such as "grad/*".
        ema: the module, or the tensors by name, that hold a moving average of the parameters.
        stacked: each tensor has a row for each member of an ensemble, as from stack_module_state.
        batch_dim: the axis of the model's inputs and outputs that runs over the samples.
        precision: a format that the step uses where the recorder cannot see it, such as "bfloat16".
        strict: a follower's batch norm sees the whole batch, even if the leader's saw pieces.
        distributed: whether all processes record together; by default, if the model is in DistributedDataParallel.
        overwrite: replace a trace that is in `path`.
    """
    # `lockstep upgrade --script` decides where the trace goes, and whom it follows.
    if os.environ.get("LOCKSTEP_TRACE"):
        path, follow = os.environ["LOCKSTEP_TRACE"], os.environ.get("LOCKSTEP_FOLLOW") or None
    if not isinstance(steps, int) or not 1 <= steps <= MOST_STEPS:
        raise ValueError(f"steps={steps!r} is not allowed; use a whole number from 1 to {MOST_STEPS}")
    if precision is not None and precision not in FORMATS:
        raise ValueError(f"precision={precision!r} is not one of {', '.join(FORMATS)}")
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    # Accelerate and Lightning wrap the optimizer that has the hooks.
    optimizers = [getattr(each, "optimizer", each) for each in optimizers]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {type(optimizer).__name__}")
    refuse_capture("a training")
    state = ModelState(model, optimizers, ema, stacked)
    leader = Leader(Path(follow)) if follow is not None else None
    plan = _plan(Path(path), steps, start, [only] if isinstance(only, str) else list(only), leader)

    ranks = Ranks(model, state.parameters.values(), distributed)
    device = next(iter(state.parameters.values())).device
    adopts = leader is not None and not strict and BATCH_NORM_PER_PIECE in leader.header.get("declares", [])
    formats = [format_of(parameter.dtype) for parameter in state.parameters.values()] + [precision or FORMATS[0]]
    fixed = {
        "start": plan.start,
        "follows": leader is not None,
        "only": plan.only,
        "precision": coarsest(formats),
        "env": environment(device, ranks.size),
        "order": state.order(),
    }
    header = Header(fixed, ema is not None, leader, adopts)
    passes = Passes(model, device, ranks.rank, batch_dim, keeps_masks=leader is None and not plan.only)
    with ExitStack() as undo:
        recording = _Recording(plan, state, passes, ranks, header, leader, _writer(ranks, plan, overwrite))
        passes.install(undo, adopts)
        updates = Steps(optimizers, recording.before_update, recording.after_update)
        updates.install(undo)
        around_replays(undo, lambda: nullcontext() if passes.running() or updates.running() else recording.no_update())
        recording.begin(has_ema=ema is not None)
        try:
            yield
        except BaseException:
            recording.write_pending(alone=True)
            raise
        recording.end()


@dataclass
class _Plan:
    folder: Path
    steps: int
    start: int
    only: list[str]


def _plan(folder: Path, steps: int, start: int | None, only: list[str], leader: Leader | None) -> _Plan:
    if start is not None and (not isinstance(start, int) or start < 0):
        raise ValueError(f"start={start!r} is not allowed; use a whole number from 0")
    if leader is None:
        return _Plan(folder, steps, start or 0, only)
    if folder.resolve() == leader.folder:
        raise ValueError(f"a run cannot follow the trace that it writes, {folder}")
    first, recorded = leader.header.get("start", 0), leader.header.get("steps", 0)
    if start not in (None, first):
        raise ValueError(f"start={start} is not {first}, where {leader.folder} starts")
    if recorded < 1:
        raise ValueError(f"{leader.folder} has no step to follow")
    if recorded < steps:
        warnings.warn(f"{leader.folder} has only {recorded} steps to follow, of {steps}", stacklevel=4)
    return _Plan(folder, min(steps, recorded), first, only)


def _writer(ranks: Ranks, plan: _Plan, overwrite: bool) -> Writer | None:
    """The first rank has it. If that fails, all do."""
    writer, failure = None, None
    try:
        writer = Writer(plan.folder, plan.steps, overwrite) if ranks.rank == 0 else None
    except OSError as error:
        failure = error
    if (failure := ranks.from_first(failure)) is not None:
        raise failure
    return writer


class _Recording:
    def __init__(
        self,
        plan: _Plan,
        state: ModelState,
        passes: Passes,
        ranks: Ranks,
        header: Header,
        leader: Leader | None,
        writer: Writer | None,
    ) -> None:
        self._plan = plan
        self._state = state
        self._passes = passes
        self._ranks = ranks
        self._header = header
        self._leader = leader
        self._writer = writer
        self._index = -plan.start  # in the trace, of the step being taken
        self._gradients: Tensors = {}
        self._rates: list[float] = []
        self._skipped = False
        self._has_ema = False
        self._pending: Tensors | None = None

    def begin(self, has_ema: bool) -> None:
        self._has_ema = has_ema
        if self._index == 0:
            self._close({})

    def before_update(self, optimizer: Optimizer, scale: torch.Tensor | float, skipped: torch.Tensor | bool) -> None:
        if self._index < self._plan.steps or self._pending is not None:
            refuse_capture("an optimizer's step")
        self.write_pending()
        if 0 <= self._index < self._plan.steps:
            self._gradients |= self._state.gradients(optimizer, float(scale))
            self._rates += [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            self._skipped |= bool(skipped)

    def after_update(self) -> None:
        step = self._step_record() if 0 <= self._index < self._plan.steps else {}
        self._index += 1
        if 0 <= self._index <= self._plan.steps:
            self._close(step)

    @contextmanager
    def no_update(self) -> Iterator[None]:
        """Around the replay of a CUDA graph, in which a step would be neither counted nor recorded."""
        parameters = self._state.parameters.values() if self._index < self._plan.steps else ()
        before = fingerprint(parameters)
        yield
        if fingerprint(parameters) != before:
            raise RuntimeError(
                "cannot record a CUDA graph that updates the parameters; capture only the forward and backward passes, "
                "and call optimizer.step() after each replay"
            )

    def end(self) -> None:
        self.write_pending()
        self._ranks.from_first(None)  # so that no rank goes on to read a trace that is still being written
        if self._index < self._plan.steps:
            warnings.warn(
                f"the loop ended after {max(self._index, 0)} of the {self._plan.steps} steps to record", stacklevel=4
            )

    def write_pending(self, alone: bool = False) -> None:
        """A loop updates its EMA after the optimizer, so a step that has one waits for the next."""
        record, self._pending = self._pending, None
        if record is None:
            return
        leading = self._leading()
        if leading is not None and self._index == 0:
            self._state.load_average(leading)
        average = self._state.average()
        record |= average | (self._ranks.replicas(average) if average and not alone else {})
        if self._writer is not None:
            kept = {key: tensor for key, tensor in record.items() if self._keeps(key)}
            self._writer.add(kept, self._header.fields())
        if leading is not None:
            self._state.load_average(leading)

    def _keeps(self, key: str) -> bool:
        own = key.split("/", 2)[2] if key.startswith("replica/") else key
        return not self._plan.only or key.startswith("draw/") or any(fnmatchcase(own, glob) for glob in self._plan.only)

    def _leading(self) -> Tensors | None:
        """The leader's state before the next step. Each run begins with its own, so that the two are compared."""
        if self._leader is None or self._index + self._plan.start == 0:
            return None
        return self._leader.step(self._index - 1)

    def _step_record(self) -> Tensors:
        ranks = self._ranks.to_first(self._passes.take())
        record, omitted = join([piece for seen in ranks for piece in seen.pieces])
        self._header.add_step(self._index, ranks, omitted, self._skipped)
        record["loss"] = torch.tensor(sum(sum(seen.losses) for seen in ranks) / self._ranks.size, dtype=torch.float64)
        record["lr"] = torch.tensor(self._rates, dtype=torch.float64)
        record |= self._gradients
        self._gradients, self._rates, self._skipped = {}, [], False
        return record

    def _close(self, record: Tensors) -> None:
        """Adds the state to a step's record, or to none for the initial one, and gets ready for the next step."""
        leading = self._leading()
        if leading is not None and self._index == 0:
            self._state.load_state(leading)
        state = self._state.state()
        self._pending = record | state | self._ranks.replicas(state)
        if not self._has_ema or self._index + self._plan.start == 0:
            self.write_pending()
        if leading is not None:
            self._state.load_state(leading)
        watching = self._index < self._plan.steps
        self._passes.watch(watching, LeaderBatch(self._leader.step(self._index)) if self._leader and watching else None)

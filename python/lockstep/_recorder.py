"""The public function: it checks its arguments, and installs the hooks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._clipping import Clipping
from ._cuda_graphs import around_replays, refuse_capture
from ._cuts import Cuts
from ._evaluation import Evaluation
from ._files import Leader, Writer
from ._header import LOCAL_BATCH_NORM, Header, environment
from ._lowering import Lowering
from ._model_state import Model, ModelState
from ._passes import Passes
from ._plan import Plan, plan_of
from ._precision import FORMATS, coarsest, format_of
from ._ranks import Ranks
from ._recording import Recording
from ._rerun import Rerun, widen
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
    evaluate: Callable[[], Any] | None = None,
    export: Model | Callable[[], Model] | None = None,
) -> Iterator[None]:
    """Writes the steps that the loop inside takes as a trace. After `steps` of them the loop goes on unwatched.

    Args:
        model: the module that the loop calls, with any wrappers; or a list of modules; or tensors by name.
        optimizer: or several, each of which steps once in a step.
        path: a new or empty folder. Under DistributedDataParallel, every rank gives the same.
        steps: how many to record.
        follow: a trace whose state, dropout masks and gradients this run takes at each step. It changes the model.
        start: the first step to record; by default 0, or that of the trace followed.
        only: globs of the keys to keep, such as "grad/*".
        ema: the module, or the tensors by name, that hold a moving average of the parameters.
        stacked: each tensor has a row for each member of an ensemble, as from stack_module_state.
        batch_dim: the axis of the model's inputs and outputs that runs over the samples.
        precision: a format that the step uses where the recorder cannot see it, such as "bfloat16".
        strict: a follower's batch norm sees the whole batch, even if the leader's saw micro-batches.
        distributed: whether all processes record together; by default, if the model is in DistributedDataParallel.
        overwrite: replace a trace that is in `path`.
        evaluate: a function that evaluates the model on fixed data, and returns tensors. It is called under no_grad
            after the second step and the last of `steps`.
        export: what you would save: modules or tensors by name, or a function that returns them. It is read then too.
    """
    # When lockstep runs the script, it decides where the trace goes, and whom it follows.
    if os.environ.get("LOCKSTEP_TRACE"):
        path, follow = os.environ["LOCKSTEP_TRACE"], os.environ.get("LOCKSTEP_FOLLOW") or None
        only = only if follow else ()  # a leader must have all of its state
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
    plan = plan_of(Path(path), steps, start, [only] if isinstance(only, str) else list(only), leader)
    ranks = Ranks(model, state.parameters.values(), distributed)
    device = next(iter(state.parameters.values())).device
    adopts = leader is not None and not strict and LOCAL_BATCH_NORM in leader.header.get("declares", [])
    rerun = Rerun.from_environment()
    evaluation = Evaluation(model, device, evaluate, export)
    cuts = _cuts(rerun, leader, model, state, ranks) if rerun is not None and rerun.cuts else None
    passes = Passes(model, device, ranks.rank, batch_dim, keeps_masks=leader is None and not plan.only, cuts=cuts)
    clipping = Clipping()

    with ExitStack() as undo:
        if rerun is not None and rerun.float64:
            widen(undo, state.holders(), with_data=not rerun.cuts)
        storage = coarsest(format_of(parameter.dtype) for parameter in state.parameters.values())
        setup = {"storage": storage, "memory": state.memory(), "own_loop": True, "replicas": _replicas(model, ranks)}
        fixed = {
            "start": plan.start,
            "follows": leader is not None,
            "only": plan.only,
            "precision": coarsest([storage, precision or storage]),
            "setup": setup,
            "env": environment(device, ranks.size),
            "order": state.order(),
        }
        declares = {"adopted-batch-norm"} if adopts else set()
        if leader is not None and any(plan.keeps_for_its_gradient(f"param/{name}") for name in state.order()):
            declares.add("updates-of-kept-gradients")
        header = Header(fixed, ["ema"] * (ema is not None) + evaluation.kinds(), leader, declares)
        writer = _writer(ranks, plan, overwrite)
        recording = Recording(
            plan, state, passes, clipping, evaluation, ranks, header, leader, writer, rerun, has_ema=ema is not None
        )
        passes.install(undo, adopts, recording.on_entering)
        clipping.install(undo)
        updates = Steps(optimizers, recording.before_update, recording.after_update)
        updates.install(undo)
        around_replays(undo, lambda: nullcontext() if passes.running() or updates.running() else recording.no_update())
        recording.begin()
        try:
            yield
        except BaseException as error:
            recording.break_off(error)
            raise
        recording.end()


def _cuts(rerun: Rerun, leader: Leader | None, model: Model, state: ModelState, ranks: Ranks) -> Cuts:
    lowering = None
    if rerun.lowered and leader is not None and isinstance(model, nn.Module):
        lowering = Lowering(leader, state.parameters, model.buffers(), next(iter(state.parameters.values())).device)
    return Cuts(state.parameters, ranks.size, rerun, lowering)


def _replicas(model: Model, ranks: Ranks) -> int:
    """Zero where a wrapper, such as DataParallel, may make any number of them."""
    wrapped = isinstance(model, nn.Module) and any("module" in each._modules for each in model.modules())
    return 0 if wrapped and ranks.size == 1 else ranks.size


def _writer(ranks: Ranks, plan: Plan, overwrite: bool) -> Writer | None:
    """The first rank has it. If that fails, all do."""
    writer, failure = None, None
    try:
        writer = Writer(plan.folder, plan.steps, overwrite) if ranks.rank == 0 else None
    except OSError as error:
        failure = error
    if (failure := ranks.from_first(failure)) is not None:
        raise failure
    return writer

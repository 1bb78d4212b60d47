"""Puts the parts of a recording together, and installs their hooks."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from .._find.model_state import Model, ModelState
from .._find.ranks import Ranks
from .._link.files import Leader, Writer
from .._link.plan import Plan, plan_of
from .._link.request import Request
from .._torch.cuda_graphs import around_replays, refuse_capture
from .._vary.emulation import Emulation
from .._vary.lowering import Lowering
from .._vary.widening import make_in_float64
from .._watch.clipping import Clipping
from .._watch.cuts import Cuts
from .._watch.evaluation import Evaluation
from .._watch.fp8 import Fp8
from .._watch.handover import Targets
from .._watch.passes import Passes
from .._watch.precision import coarsest, format_of
from .following import Following, Graphless, Leading
from .header import DISCOVERED, GRAPHLESS, LOCAL_BATCH_NORM, OTHER_OPTIMIZER, RERUN, SKIPS_STEPS, Header, environment
from .recording import Recording
from .rerun import Rerun
from .runner import Runner
from .subject import Subject


@dataclass
class Settings:
    """As the arguments of `record`."""

    path: Path
    steps: int
    follow: str | os.PathLike[str] | None
    start: int | None = None
    only: Sequence[str] = ()
    batch_dim: int = 0
    precision: str | None = None
    strict: bool = False
    distributed: bool | None = None
    overwrite: bool = False


def start_recording(
    undo: ExitStack, subject: Subject, settings: Settings, runner: Runner | None, request: Request | None
) -> Recording:
    """`request` is the runner's, or that of one of its windows."""
    refuse_capture("a training")
    turn_taking = runner.turn_taking if runner is not None else None
    turns = turn_taking.turns if turn_taking is not None else None
    leader = Leader(Path(settings.follow), turns) if settings.follow is not None else None
    state = subject.state()
    if leader is not None and request is not None:
        state.take_names_of(leader.header["order"], leader.step(-1))
    steps_asked = settings.steps
    twin = Leader(Path(request.twin)) if request is not None and request.twin is not None else None
    earlier = twin or leader
    if earlier is not None and request is not None:  # lockstep itself tells the user of a leader that ends early
        steps_asked = min(steps_asked, earlier.steps)
    plan = plan_of(settings.path, steps_asked, settings.start, list(settings.only), leader)
    ranks = Ranks(subject.model, state.parameters.values(), settings.distributed, all_train=request is not None)
    device = next(iter(state.parameters.values())).device
    if turn_taking is not None:
        turn_taking.begin(list(state.parameters.values()), ranks.rank, ranks.size)
    strict = settings.strict or (request is not None and request.strict)
    adopts = leader is not None and not strict and LOCAL_BATCH_NORM in leader.header.get("declares", [])
    evaluation = Evaluation(subject.model, device, subject.evaluate, subject.export)
    if runner is not None and runner.captures is not None:
        runner.captures.refuse_rebinding()
    fp8 = Fp8(undo, lambda: draws.watching, lambda: draws.in_backward)
    cuts = _cuts(undo, request, leader, subject, state, ranks, fp8) if request is not None and request.cuts else None
    if runner is not None and runner.widening is not None:
        runner.widening.widen(state.holders())
        for copy, master in state.working_copies:
            copy.data = copy.data if copy.dtype == master.dtype else master.detach().clone()
        if not runner.request.cuts:  # a follower of float32 must compute the very same data
            make_in_float64(undo)

    watches = subject.watch(undo, device, request)
    draws, steps = watches.draws, watches.steps
    draws.keeps, draws.rank, draws.device = leader is None and not plan.only, ranks.rank, device
    parts = subject.other_parts()
    draws.spans_parts = bool(parts) and request is not None
    draws.own_data = request is not None and request.adopts_inputs
    handover = Targets(undo) if draws.own_data else None
    passes = Passes(subject.called, parts, draws, settings.batch_dim, cuts, fp8, request is not None, handover)
    passes.follows_float64 = leader is not None and leader.header["precision"] == "float64"
    declares = {"adopted-batch-norm"} if adopts else set()
    declares |= {RERUN, SKIPS_STEPS} if request is not None else set()
    declares |= {DISCOVERED} if watches.from_the_optimizer_on else set()
    optimizers = ", ".join(sorted({type(each).__name__ for each in subject.optimizers}))
    if leader is not None and request is not None and leader.header["env"].get("optimizers", optimizers) != optimizers:
        declares.add(OTHER_OPTIMIZER)
        state.keeps_own_slots = True
    if leader is not None and any(plan.keeps_for_its_gradient(f"param/{name}") for name in state.order()):
        declares.add("updates-of-kept-gradients")
    weights = [*state.parameters.values(), *(copy for copy, _ in state.working_copies)]
    storage = coarsest(format_of(each.dtype) for each in weights)
    fixed = {
        "start": plan.start,
        "follows": leader is not None,
        "only": plan.only,
        "precision": coarsest([storage, settings.precision or storage]),
        "setup": {
            "storage": storage,
            "memory": state.memory(),
            "own_loop": True,
            "replicas": _replicas(subject.model, ranks),
        },
        "env": environment(device, ranks.size) | {"optimizers": optimizers, "parts": len(parts)},
    }
    if request is not None and request.twin is not None:
        fixed["twin"] = request.twin
    header = Header(fixed, ["ema"] * (subject.ema is not None) + evaluation.kinds(), leader, declares)
    if subject.ema is not None:
        header.set_facts(average=type(subject.ema).__name__)
    if leader is not None and request is not None:
        header.omits_passes = bool(parts) != bool(leader.header["env"].get("parts"))
    writer = _writer(ranks, plan, settings.overwrite, request)
    clipping = Clipping()
    rerun = Rerun(runner, request, state, header, leader, steps) if runner and request else None
    # The search is slow, so later runs make it only if the first has found something.
    looks = request is not None and (not request.altered or (earlier is not None and _has_average(earlier)))
    averages = subject.averages if looks else None
    graphless = runner is not None and runner.request.is_graphless and runner.switches.has_dropped_graphs
    header.declare({GRAPHLESS: graphless})
    role = (
        (Graphless if graphless else Leading)(plan, state, twin, turn_taking)
        if leader is None
        else Following(plan, state, leader, request, ranks.rank, turn_taking)
    )
    recording = Recording(
        plan, state, passes, clipping, evaluation, ranks, header, role, writer, rerun, averages, turn_taking
    )
    if rerun is not None and subject.averages is not None:
        rerun.watch_other_trainings(undo, recording.amend_header, recording.give_up)

    header.stand_ins = watches.stand_ins
    passes.install(undo, adopts, recording.on_entering, rerun.before_backward if rerun is not None else lambda: None)
    if request is not None:
        passes.watch_formats(undo, subject.untrained_layers(), subject.formats)
    clipping.install(undo)
    steps.before, steps.after = recording.before_update, recording.after_update
    around_replays(undo, lambda: nullcontext() if passes.running() or steps.running() else recording.no_update())
    with torch.no_grad():
        recording.begin()
    return recording


def _has_average(trace: Leader) -> bool:
    """One that is still being written may have a copy that has not moved yet."""
    first = trace.twin or trace
    return "average" in first.header["env"] or (
        first.steps > first.header["steps"] and "ema" in first.header["records"]
    )


def _cuts(
    undo: ExitStack,
    request: Request,
    leader: Leader | None,
    subject: Subject,
    state: ModelState,
    ranks: Ranks,
    fp8: Fp8,
) -> Cuts:
    lowering = emulation = None
    # Any other run ends with its last recorded step, perhaps inside a mode of the script's own.
    lasting = undo if request.is_long else ExitStack()
    if request.lowered and leader is not None and subject.called is not None:
        lowering = Lowering(lasting, leader, state)
    if request.emulated and leader is not None:
        emulation = Emulation(lasting, getattr(torch, leader.header["precision"]))
    return Cuts(undo, state, ranks.shards, request, lowering, emulation, fp8)


def _replicas(model: Model, ranks: Ranks) -> int:
    """Zero where a wrapper, such as DataParallel, may make any number of them."""
    wrapped = isinstance(model, nn.Module) and any("module" in each._modules for each in model.modules())
    return 0 if wrapped and ranks.size == 1 else ranks.size


def _writer(ranks: Ranks, plan: Plan, overwrite: bool, request: Request | None) -> Writer | None:
    """The first rank has it. If that fails, all do."""
    if request is not None:  # the folder is new, and a pipeline's ranks cannot meet before their passes
        return Writer(plan.folder, plan.steps, overwrite, quiet=True) if ranks.rank == 0 else None
    writer, failure = None, None
    try:
        writer = Writer(plan.folder, plan.steps, overwrite, quiet=False) if ranks.rank == 0 else None
    except OSError as error:
        failure = error
    if (failure := ranks.from_first(failure)) is not None:
        raise failure
    return writer

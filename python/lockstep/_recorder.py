"""The function `record`: it checks its arguments, and starts a recording."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._find.model_state import Model
from ._roles.course import Started, start_run
from ._roles.discovery import Discovery
from ._roles.runner import Runner
from ._roles.setup import Settings
from ._roles.subject import Subject
from ._watch.precision import FORMATS

MOST_STEPS = 1_000_000


@contextmanager
def record(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    path: str | os.PathLike[str],
    steps: int = 20,
    *,
    follow: str | os.PathLike[str] | None = None,
    start: int | None = None,
    only: str | Sequence[str] = (),
    ema: Model | Any | None = None,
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
        optimizer: or several, each of which steps once in a step; or None, if it is made inside, as by a Trainer.
        path: a new or empty folder. Under DistributedDataParallel, every rank gives the same.
        steps: how many to record.
        follow: a trace whose state, random numbers and gradients this run takes at each step. It changes the model.
        start: the first step to record; by default 0, or that of the trace followed.
        only: globs of the keys to keep, such as "grad/*".
        ema: the module, the tensors by name, or diffusers' EMAModel, that hold a moving average of the parameters.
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
    if not isinstance(steps, int) or not 1 <= steps <= MOST_STEPS:
        raise ValueError(f"steps={steps!r} is not allowed; use a whole number from 1 to {MOST_STEPS}")
    if precision is not None and precision not in FORMATS:
        raise ValueError(f"precision={precision!r} is not one of {', '.join(FORMATS)}")
    optimizers = [] if optimizer is None else _optimizers(optimizer)
    globs = [only] if isinstance(only, str) else only
    settings = Settings(Path(path), steps, follow, start, globs, batch_dim, precision, strict, distributed, overwrite)
    called = model if isinstance(model, nn.Module) else None
    if (runner := Runner.current) is not None:  # lockstep runs the script
        request = runner.request
        if request.timing is not None:
            yield
            return
        runner.give_way()
        settings.path, settings.follow = Path(request.trace), request.follow
        settings.steps = min(steps, request.steps or steps)
        settings.only = globs if request.follows else ()  # a leader must have all of its state
        called = model[0] if isinstance(model, Sequence) and len(model) > 0 else called
    subject = Subject(model, optimizers, called, ema, stacked, evaluate, export)
    started: list[Started] = []

    def start_with(undo: ExitStack, found: Subject) -> Started:
        own = dataclasses.replace(subject, optimizers=found.optimizers, watches=found.watches)
        if found.flat is not None:
            own.masters, own.flat = found.masters, found.flat
        if own.called is not None and found.called is not None:
            own.called = found.called  # with the wrappers that a Trainer has put around it
        started.append(start_run(undo, own, settings, runner))
        return started[0]

    with ExitStack() as undo:
        if optimizers:
            start_with(undo, subject)
        else:
            undo.enter_context(Discovery(start_with, settings.follow, None))
        try:
            yield
        except BaseException as error:
            for recording in started:
                recording.break_off(error)
            raise
        if not started:
            raise RuntimeError("optimizer=None, and no optimizer was made and used inside lockstep.record")
        started[0].end()


def _optimizers(given: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    # Accelerate and Lightning wrap the optimizer that has the hooks.
    found = [getattr(each, "optimizer", each) for each in (given if isinstance(given, Sequence) else [given])]
    if not found or not all(isinstance(each, Optimizer) for each in found):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {type(given).__name__}")
    return found

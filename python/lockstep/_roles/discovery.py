"""Finds the moment at which a training begins, in a script that does not say so."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .._find.census import AVERAGES, MODULE, instances
from .._find.flat_shards import flat_shards_of
from .._find.masters import masters_of
from .._find.model_state import held_by
from .._link.files import Leader
from .._link.request import Request
from .._measure.sums import is_plain
from .._torch.patches import Patch
from .._torch.tripwires import trip_on
from .._watch.draws import Draws
from .._watch.precision import narrow_formats
from .._watch.replay import Replay
from .._watch.steps import Steps
from .._watch.updates import is_empty
from .course import Started
from .header import DISCOVERED
from .subject import Subject, Watches, calls_its_parts, subject_of


class Discovery(ExitStack):
    """That is the first pass with gradients after an optimizer was made. Steps and draws are watched from the
    optimizer on, since a closure runs its pass inside the step, and noise is drawn before the model is called."""

    def __init__(self, start: Callable[[ExitStack, Subject], Started], follow: Any, request: Request | None) -> None:
        super().__init__()
        self.recording: Started | None = None
        self.before_autocast: Callable[[], None] = lambda: None  # in a call that comes ahead of the first pass
        self._start = start
        self.until_an_optimizer = self.enter_context(ExitStack())
        self._follow = follow
        self._has_past = request is not None and request.in_process  # the process may hold modules of earlier runs
        self._warm_up = request.warm_up if request else 0  # the backward passes that come before the training
        self._compiles = request is None or "compile" not in request.switches
        self._old: weakref.WeakSet[Any] = weakref.WeakSet()
        self._triggers = ExitStack()
        self._steps = Steps(self._before_first_update, lambda: None, may_repeat=True)
        self._draws = Draws()
        self._draws.own_data = request is not None and request.adopts_inputs
        self._begun = False
        self._inside = False  # a module's call
        self._formats: set[str] = set()  # of what ran ahead of the first pass, such as a teacher

    def __enter__(self) -> "Discovery":
        if self._has_past:
            self._old.update(instances(MODULE + AVERAGES))
        self.enter_context(self._triggers)
        make, compile_ = Patch.NEW_OPTIMIZER.current, Patch.COMPILE.current

        @functools.wraps(make)
        def make_and_watch(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            self._watch(optimizer)

        @functools.wraps(compile_)
        def compile_and_watch(*args: Any, **kwargs: Any) -> Any:
            """No hook runs inside a compiled function, so it is a trigger itself."""
            compiled = compile_(*args, **kwargs)
            plain = args[0] if args else kwargs.get("model")
            return (
                self._triggering(compiled)
                if inspect.isroutine(plain) or isinstance(plain, functools.partial)
                else compiled
            )

        Patch.NEW_OPTIMIZER.apply(self, make_and_watch)
        if self._compiles:
            Patch.COMPILE.apply(self, compile_and_watch)
        self.callback(setattr, self, "_begun", True)  # a compiled function may outlive this
        return self

    def _watch(self, optimizer: Optimizer) -> None:
        if self.recording is not None:  # made anew, as on resuming
            if self.recording.state.has_all(held_by(optimizer)):
                self._steps.replace_with(self, optimizer)
            return
        if not self._steps.optimizers:
            self._arm()
        self._steps.add(self, optimizer)
        held = {id(each) for each in held_by(optimizer)}
        if held.isdisjoint(
            id(each) for module in instances(MODULE) for each in vars(module).get("_parameters", {}).values()
        ):
            trip_on(self._triggers, held_by(optimizer), self._begin_if_differentiated)

    def _begin_if_differentiated(self, _: Callable[..., Any], run: Callable[[], Any]) -> Any:
        """For tensors that belong to no module."""
        result = run()
        if self._begun or self._warm_up or torch.compiler.is_compiling() or getattr(result, "grad_fn", None) is None:
            return result
        self._begin(None)
        return run()

    def _watch_draws(self) -> None:
        leader = Leader(Path(self._follow)) if self._follow else None
        if leader is None or DISCOVERED in leader.header.get("declares", []):
            self._draws.take()
            self._draws.watch(True, Replay(leader.step(0)) if leader else None)

    def _arm(self) -> None:
        self.until_an_optimizer.close()
        self._steps.install(self)
        self._draws.install(self)
        self._watch_draws()
        call = Patch.MODULE_CALL.current

        def call_and_begin(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._trains(module):
                self._begin(module)
            if torch.compiler.is_compiling() or self._begun or self._inside:
                return call(module, *args, **kwargs)
            if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
                self.before_autocast()
            self._inside = True
            try:
                output = call(module, *args, **kwargs)
            finally:
                self._inside = False
            if not self._begun and not self._trains(module, may_be_flat=False) and not calls_its_parts(module):
                self._formats |= narrow_formats(module, output)
            return output

        Patch.MODULE_CALL.apply(self._triggers, call_and_begin)
        # By the time that these call a module, it holds other tensors than its own.
        for patch in (Patch.VMAP_INPUTS, Patch.FUNCTIONAL_CALL):
            patch.apply(self._triggers, self._triggering(patch.current))
        backward = Patch.BACKWARD.current

        def begin_and_go_back(*args: Any, **kwargs: Any) -> Any:
            """Tensors of a class of their own that belong to no module show themselves no earlier."""
            if self._warm_up and not self._draws.in_backward:
                return self._go_back_to_warm_up(backward, *args, **kwargs)
            if not self._begun and not self._warm_up and not torch.compiler.is_compiling():
                self._begin(None)
                return torch.autograd.backward(*args, **kwargs)
            return backward(*args, **kwargs)

        Patch.BACKWARD.apply(self._triggers, begin_and_go_back)

    def _go_back_to_warm_up(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._draws.in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._draws.in_backward = False
        self._warm_up -= 1
        self._watch_draws()

    def _trains(self, module: nn.Module, may_be_flat: bool = True) -> bool:
        if self._begun or self._warm_up or calls_its_parts(module):
            return False
        held = {id(each): each for optimizer in self._steps.optimizers for each in held_by(optimizer)}
        if hasattr(module, "reshard") or any(id(each) in held for each in module.parameters()):
            return True
        if masters_of(module, list(held.values())):
            return True
        self._steps.flat = flat_shards_of(module, self._steps.optimizers) if may_be_flat and not self._inside else None
        return self._steps.flat is not None

    def _triggering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def begin_and_call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._steps.optimizers and torch.is_grad_enabled():
                self._begin_with((args, kwargs))
            return function(*args, **kwargs)

        return begin_and_call

    def _begin_with(self, arguments: Any) -> None:
        """They may be detached from the weights, which the run is about to widen."""
        if self._begun:
            return
        with torch._C.DisableTorchFunction():
            held = [each for optimizer in self._steps.optimizers for each in held_by(optimizer) if is_plain(each)]
            given = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and is_plain(each)]
            places = {(each.data_ptr(), each.shape): each for each in held}
            aliases = [(each, places.get((each.data_ptr(), each.shape))) for each in given if each.grad_fn is None]
        self._begin(None)
        for alias, weight in aliases:
            if weight is not None and weight.dtype != alias.dtype:
                alias.data = weight.data

    def _before_first_update(self, optimizer: Optimizer, *what: Any) -> None:
        if not self._begun and not is_empty(optimizer):
            self._warm_up = 0
            self._begin(None)
            self._steps.before(optimizer, *what)

    def _begin(self, called: nn.Module | None) -> None:
        if self._begun or self._warm_up:
            return
        self._begun = True
        self._triggers.close()
        flat = self._steps.flat
        subject = subject_of(self._steps.optimizers, called, self._old, flat)
        subject.watches, subject.formats = Watches(self._steps, self._draws, from_the_optimizer_on=True), self._formats
        # Nothing could be loaded under a transform of torch.func.
        with temporarily_clear_interpreter_stack(), flat.unflattened() if flat else nullcontext():
            self.recording = self._start(self, subject)

"""One of the two functions, and what a call of it gives."""

import functools
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn

from .._find.model_state import ModelState
from .._measure.host import Tensors, copy_of, drawn_like
from .._measure.sums import is_plain
from .._torch.cuda_graphs import around_replays
from .._torch.tf32 import allows_tf32, keep_tf32
from .._watch.draws import generator_state
from .._watch.precision import nodes_behind
from .arguments import Arguments, same_values
from .derived import restrided
from .holdings import holdings_of, keep_attributes, keep_values, those_that_run
from .results import tensors_in

FEW_ELEMENTS = 32
Around = Callable[[], AbstractContextManager[Any]]


class Refusal(Exception):
    """A side has raised, which is the cause of this."""

    def __init__(self, role: str) -> None:
        self.role = role


@dataclass
class Outcome:
    outputs: Tensors
    gradients: dict[int | str, torch.Tensor] = field(default_factory=dict)  # an argument's by name, others by identity
    changed: Tensors = field(default_factory=dict)  # arguments, as the forward pass left them
    left: Tensors = field(default_factory=dict)  # and those that differ in the end
    within: Tensors = field(default_factory=dict)  # results in the attributes of an object
    found: Tensors = field(default_factory=dict)  # the buffers, before the call
    updated: Tensors = field(default_factory=dict)  # those that differ after it
    differentiable: set[str] = field(default_factory=set)
    draws: bool = False
    tf32: bool = False
    returned: Tensors = field(default_factory=dict)  # the very tensors, if the passes ask for them
    spoilt: list[str] = field(default_factory=list)  # those of an earlier call that this one has changed
    spends_gradients: bool = False  # the backward pass has overwritten one that it got


@dataclass(frozen=True)
class Passes:
    """How a call is made."""

    forward: Around = nullcontext
    backward: Around = nullcontext
    without: Container[str] = ()  # the outputs that get no gradient
    restrided: bool = False  # those gradients
    earlier: Outcome | None = None  # whose results its caller still has
    meanwhile: Arguments | None = None  # of a call that comes between the two passes, and then gets zeros as gradients


@functools.lru_cache(maxsize=4)
def _drawn(place: int, shape: torch.Size, device: torch.device) -> torch.Tensor:
    """Sixteen bits hold these exactly. A lone one is far from 0 and from 1."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{place} {shape}".encode()))
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    values = drawn_like(torch.empty((), device=device).expand(shape), normal)
    if shape.numel() < FEW_ELEMENTS:
        values = values.sign() * (0.3 + 0.4 * values.abs().tanh())
    return values.bfloat16()


def forget_gradients() -> None:
    _drawn.cache_clear()


class Side:
    def __init__(self, role: str, function: Callable[..., Any], others: list[Any]) -> None:
        """`others` are the arguments that are no tensors."""
        self.role = role
        self.function = function
        self.modules, self.loose, self._generators = holdings_of(function, others)
        if any(nn.parameter.is_lazy(each) for module in self.modules for each in module.parameters()):
            raise ValueError(f"the {role} has a lazy module without weights; call it once first")

    def keep_modules_that_run(self, arguments: Arguments) -> None:
        if len(self.modules) < 2:
            return
        held = [*self.loose.values(), *(each for module in self.modules for each in module.buffers())]
        with ExitStack() as undo:
            keep_attributes(undo, self.modules)
            keep_values(undo, held)
            self._keep_generators(undo, arguments)
            self.modules = those_that_run(self.modules, lambda: self.function(*arguments.copies().to_pass()))

    def _keep_generators(self, undo: ExitStack, arguments: Arguments) -> torch.device:
        tensors = [*arguments.tensors.values(), *self.held()]
        device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
        undo.enter_context(torch.random.fork_rng([device.index] * (device.type == "cuda")))
        for generator in self._generators:
            undo.callback(generator.set_state, generator.get_state())
        return device

    def _states(self, device: torch.device) -> torch.Tensor:
        return torch.cat([generator_state(device), *(each.get_state() for each in self._generators)])

    @functools.cached_property
    def model(self) -> nn.Module:
        return self.modules[0] if len(self.modules) == 1 else nn.ModuleList(self.modules)

    @functools.cached_property
    def state(self) -> ModelState | None:
        has_parameters = next(self.model.parameters(), None) is not None
        return ModelState(self.model, [], None, False, {}) if has_parameters else None

    def parameters(self) -> Tensors:
        own = self.state.parameters if self.state is not None else {}
        return {name: each for name, each in self.loose.items() if each.requires_grad and each.is_leaf} | own

    def buffers(self) -> Tensors:
        own = self.state.buffers() if self.state is not None else dict(self.model.named_buffers())
        return {name: each for name, each in self.loose.items() if is_plain(each) and not each.requires_grad} | own

    def held(self) -> list[torch.Tensor]:
        """Not from `model`, which must wait until it is known which modules run."""
        modules = nn.ModuleList(self.modules)
        return [*modules.parameters(), *modules.buffers(), *self.loose.values()]

    def call(self, own: Arguments, given: Arguments, passes: Passes) -> Outcome:
        """On its `own` copy of the `given` arguments. Every call starts from the same random numbers."""
        found = {name: each.detach().clone() for name, each in self.buffers().items()}
        with ExitStack() as undo:
            device = self._keep_generators(undo, own)
            keep_tf32(undo)
            torch.clear_autocast_cache()  # in the caller's autocast, it has casts of the values before
            replay = mock.Mock(return_value=nullcontext())
            if (passes.earlier or passes.meanwhile) and device.type == "cuda":
                around_replays(undo, replay)
            trained = {id(each): each for each in [*own.tensors.values(), *self.parameters().values()]}
            for each in trained.values():
                set_gradient_aside(undo, each)
            before, passed = self._states(device), own.to_pass()
            with self._refusing(), passes.forward():
                results, within = tensors_in(self.function(*passed))
            outcome = Outcome({name: copy_of(each) for name, each in results.items()}, found=found)
            outcome.within = {name: copy_of(each) for name, each in within.items()}
            outcome.changed = _changed(own, given)
            if passes.earlier is not None and not replay.called:  # a CUDA graph's results are known to be lent
                outcome.returned, outcome.spoilt = (
                    _apart_from(results, [*own.tensors.values(), *self.model.parameters(), *self.model.buffers()]),
                    _spoilt(passes.earlier),
                )
            outcome.differentiable = {name for name, each in results.items() if each.requires_grad}
            roots, gradients = [], []
            for name, result in results.items():
                if result.requires_grad and name not in passes.without and not outcome.spoilt:
                    roots.append(torch.view_as_real(result.resolve_conj()) if result.is_complex() else result)
                    drawn = _drawn(len(roots), roots[-1].shape, result.device).to(roots[-1].dtype, copy=True)
                    gradients.append(restrided(drawn) if passes.restrided else drawn)
            for each in (node.variable for root in roots for node in nodes_behind(root) if hasattr(node, "variable")):
                if id(each) not in trained:
                    self.loose[f"tensor-{len(self.loose)}"] = trained[id(each)] = each
                    set_gradient_aside(undo, each)
            later = self._roots_of(passes.meanwhile, passes) if passes.meanwhile and not replay.called else []
            sent = [each.clone() for each in gradients]
            with self._refusing(), passes.backward():
                if roots:
                    torch.autograd.backward(roots, gradients)
            outcome.spends_gradients = not all(map(same_values, gradients, sent))
            with self._refusing():
                if later:
                    torch.autograd.backward(later, [torch.zeros_like(each) for each in later])
            names = {id(each): name for name, each in own.tensors.items()}
            outcome.gradients = {
                names.get(key, key): copy_of(each.grad) for key, each in trained.items() if each.grad is not None
            }
            outcome.left = _changed(own, given) if roots else outcome.changed
            outcome.updated = {
                name: each.detach().clone()
                for name, each in self.buffers().items()
                if name in found and not same_values(each, found[name])
            }
            outcome.draws = not torch.equal(before, self._states(device))
            outcome.tf32 = device.type == "cuda" and allows_tf32("matmul")
        return outcome

    def _roots_of(self, arguments: Arguments, passes: Passes) -> list[torch.Tensor]:
        """Of a further call, after which the modules' buffers are as the first call's backward pass expects them."""
        with ExitStack() as undo, self._refusing():
            keep_values(undo, self.model.buffers())
            results = tensors_in(self.function(*arguments.copies().to_pass()))[0]
        return [each for name, each in results.items() if each.requires_grad and name not in passes.without]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise Refusal(self.role) from error


def set_gradient_aside(undo: ExitStack, tensor: torch.Tensor) -> None:
    undo.callback(setattr, tensor, "grad", tensor.grad)
    tensor.grad = None


def _apart_from(results: Tensors, others: list[torch.Tensor]) -> Tensors:
    """A view of an argument or a buffer may rightly change with that."""
    taken = {each.untyped_storage().data_ptr() for each in others if is_plain(each)}
    return {
        name: each.detach()
        for name, each in results.items()
        if is_plain(each) and each.untyped_storage().data_ptr() not in taken
    }


def _spoilt(earlier: Outcome) -> list[str]:
    return [name for name, each in earlier.returned.items() if not same_values(copy_of(each), earlier.outputs[name])]


def _changed(own: Arguments, given: Arguments) -> Tensors:
    pairs = ((name, each, given.tensors[name]) for name, each in own.tensors.items())
    return {name: copy_of(each) for name, each, old in pairs if not same_values(each, old.to(each.dtype))}

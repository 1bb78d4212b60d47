"""What a recording watches, and how that is found from the optimizers alone."""

import gc
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._find.averages import Averages
from .._find.census import MODULE, instances
from .._find.copies import outermost, shapes_of
from .._find.flat_shards import FlatShards
from .._find.masters import masters_of
from .._find.model_state import Model, ModelState, Parts, held_by, takes_hooks, tensors_of
from .._link.request import Request
from .._measure.host import Tensors
from .._watch.draws import Draws
from .._watch.steps import Steps
from .._watch.visible_noise import StandIns, make_noise_visible


@dataclass
class Watches:
    """What stays in place from the first step to the last, whichever of them are recorded."""

    steps: Steps
    draws: Draws
    from_the_optimizer_on: bool = False
    stand_ins: StandIns | None = None


@dataclass
class Subject:
    model: Model
    optimizers: list[Optimizer]
    called: nn.Module | None  # each of its calls is a micro-batch
    ema: Any = None
    stacked: bool = False
    evaluate: Callable[[], Any] | None = None
    export: Model | Callable[[], Model] | None = None
    watches: Watches | None = None  # if they are in place already
    averages: Averages | None = None  # looks for the EMA, if nobody has named it
    others: list[nn.Module] = field(default_factory=list)  # beside the model, such as a teacher
    formats: set[str] = field(default_factory=set)  # in which those have run already
    masters: Tensors = field(default_factory=dict)  # what the optimizers hold in place of these parameters
    flat: FlatShards | None = None  # behind those

    def state(self) -> ModelState:
        state = ModelState(self.model, self.optimizers, self.ema, self.stacked, self.masters)
        if self.flat is not None:
            state.behind_masters = self.flat.holders
        return state

    def watch(self, undo: ExitStack, device: torch.device, request: Request | None) -> Watches:
        """Puts in place whichever of them are missing."""
        if self.watches is None:
            self.watches = Watches(Steps(lambda *_: None, lambda: None, may_repeat=False), Draws())
            self.watches.draws.install(undo)
            self.watches.steps.install(undo)
            for optimizer in self.optimizers:
                self.watches.steps.add(undo, optimizer)
        self.watches.stand_ins = self.watches.stand_ins or make_noise_visible(undo, self.watches.draws, device, request)
        return self.watches

    def untrained_layers(self) -> list[nn.Module]:
        """Those that may run without gradients, so that no graph shows their format."""
        held = {id(each) for optimizer in self.optimizers for each in held_by(optimizer)}
        roots = (
            [] if isinstance(self.model, Mapping) else [self.model] if isinstance(self.model, nn.Module) else self.model
        )
        layers = {each: None for root in [*roots, *self.others] for each in root.modules() if takes_hooks(each)}
        return [each for each in layers if not any(id(own) in held for own in each._parameters.values())]

    def other_parts(self) -> list[nn.Module]:
        """The trained modules that the loop may call besides."""
        if self.called is None or isinstance(self.model, Mapping):
            return []
        roots = [self.model] if isinstance(self.model, nn.Module) else self.model
        return [part for root in roots for part in _callable_parts(root, self.called)]


def calls_its_parts(module: nn.Module) -> bool:
    """Lightning calls a module's training_step, and only under DDP does that go through the module itself."""
    return hasattr(module, "training_step") or hasattr(module._modules.get("module"), "training_step")


def _callable_parts(module: nn.Module, called: nn.Module) -> Iterator[nn.Module]:
    if module in called.modules() or not any(each.requires_grad for each in module.parameters()):
        return
    if called in module.modules() or calls_its_parts(module) or type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _callable_parts(child, called)
    else:
        yield module


def subject_of(
    optimizers: list[Optimizer], called: nn.Module | None, old: Container[Any], flat: FlatShards | None
) -> Subject:
    if flat is not None and called is not None:
        averages = Averages(called, old, flat.masters)
        return Subject(called, flat.optimizers, called, averages=averages, masters=flat.masters, flat=flat)
    modules = [each for each in instances(MODULE) if "_modules" in vars(each)]
    for module in modules:
        if hasattr(type(module), "reshard") and module not in old:  # after an evaluation, FSDP shows other parameters
            module.reshard()
    tops = outermost(modules)
    held = list({id(each): each for optimizer in optimizers for each in held_by(optimizer)}.values())
    if called is not None and (masters := masters_of(called, held)):
        return Subject(called, optimizers, called, averages=Averages(called, old, masters), masters=masters)
    roots = _roots(tops, held, called)
    if not roots:
        tensors = _names_for(held)
        stacked = any(_stacks(tensors, module) for module in modules)
        return Subject(tensors, optimizers, None, stacked=stacked, averages=Averages(tensors, old))

    names = [name for root in roots for name in tensors_of(root)]
    model: Model = roots[0] if len(roots) == 1 else Parts(roots) if len(set(names)) == len(names) else roots
    others = [module for module in tops if module not in old and module not in roots]
    return Subject(model, optimizers, called, averages=Averages(model, old), others=others)


def _roots(tops: list[nn.Module], held: list[torch.Tensor], called: nn.Module | None) -> list[nn.Module]:
    """The outermost modules with the optimizers' parameters, in the order of those."""
    owned = {id(top): {id(each) for each in top.parameters()} for top in tops}
    wanted = {id(each) for each in held}
    roots: list[nn.Module] = []
    for parameter in held:
        owners = [top for top in tops if id(parameter) in owned[id(top)]] if id(parameter) in wanted else []
        if owners:
            roots.append(
                max(
                    owners,
                    key=lambda top: (called in list(top.modules()), len(owned[id(top)] & wanted), -len(owned[id(top)])),
                )
            )
            wanted -= owned[id(roots[-1])]
    return roots


def _names_for(held: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of the script's own dictionary, if it has one of just these tensors."""
    wanted = {id(each) for each in held}
    for holder in gc.get_referrers(held[0]):
        if isinstance(holder, dict) and all(isinstance(name, str) for name in holder):
            named = {name: each for name, each in holder.items() if id(each) in wanted}
            if len(named) == len(holder) == len(held):
                return named
    return {f"tensor-{place}": each for place, each in enumerate(held)}


def _stacks(tensors: Mapping[str, torch.Tensor], module: nn.Module) -> bool:
    members = {each.shape[:1] for each in tensors.values()}
    return len(members) == 1 and {name: each.shape[1:] for name, each in tensors.items()} == shapes_of(
        tensors_of(module)
    )

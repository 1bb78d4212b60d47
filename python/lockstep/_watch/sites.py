"""Shows a visitor the tensors at the cuts and their gradients, and puts in their place what it returns."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._measure.host import place_for
from .fp8 import Formats
from .terms import CUTS


class Visitor(Protocol):
    """A leader keeps the tensors at its cuts, and a follower swaps them."""

    writes: bool

    def visit(self, name: str, values: torch.Tensor) -> torch.Tensor | None:
        """Gets a copy, without any loss scale. Returns what the pass is to go on with, if not its own."""

    def forget(self, name: str) -> None:
        """The leader has another quantity under that name."""

    def called(self, operator: str) -> None: ...

    def computed_with(self, parameter: str) -> None:
        """Its gradient passes through the script's own code, and not only through one kernel of PyTorch's."""

    def wants_returned(self, name: str, changed: bool) -> bool:
        """Whether what a module returns is a cut too. `changed` says that it is not the result of the module's last."""

    def leader_has(self, call: str) -> bool: ...

    def used_fp8(self, weight: str) -> None: ...

    def fp8_of(self, weight: str) -> Formats | None:
        """Those to which the operands of its products are to be rounded."""


@dataclasses.dataclass
class _Site:
    """One version of one tensor. It has several names if it is one layer's output and the next one's input."""

    version: int
    requires_grad: bool  # the result of an autograd function does only once that has returned
    values: torch.Tensor | None = None
    names: list[str] = dataclasses.field(default_factory=list)
    replaced: bool = False
    gradients: int = 0


def can_be_cut(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_floating_point()
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def copy_for_cut(tensor: torch.Tensor, scale: float = 1) -> torch.Tensor:
    dtype = tensor.dtype if tensor.element_size() == 2 and scale == 1 else torch.float32
    values = tensor.detach().to(place_for(tensor), dtype, copy=True, memory_format=torch.contiguous_format)
    return values if scale == 1 else values.div_(scale)


def _is_input(name: str) -> bool:
    return name.rpartition("/")[2].startswith("in")


def _partial_gradients(offered: dict[str, torch.Tensor | None], own: torch.Tensor) -> list[str]:
    """Where several layers take one tensor, the leader may give each a copy of it, whose gradient is only a part."""
    takers = [name for name in offered if _is_input(name)]
    given = {name: each for name in takers if (each := offered[name]) is not None}
    if len(takers) < 2 or not given:
        return []
    parts = [each.float() for each in given.values()]
    whole = min([*parts, torch.stack(parts).sum(0)], key=lambda each: float((each - own.float()).norm()))
    return [name for name in takers if name not in given or not torch.equal(given[name].float(), whole)]


class Sites:
    def __init__(self, visitor: Visitor, loss_scale: Callable[[], float]) -> None:
        self._visitor = visitor
        self._loss_scale = loss_scale
        self._sites = WeakIdKeyDictionary()
        self._casts_of = WeakIdKeyDictionary()  # for a cast, what it was made from, and the version of that

    def note_cast(self, cast: torch.Tensor, source: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if cast.grad_fn is not None and can_be_cut(source := self._uncast(source)) and cast.device == source.device:
                self._casts_of[cast] = weakref.ref(source), (source._version, cast._version)

    def _uncast(self, tensor: torch.Tensor) -> torch.Tensor:
        """In another dtype a cast may return the tensor itself, whose gradient has the shares of its other uses too."""
        source, versions = self._casts_of.get(tensor, (lambda: None, ()))
        found: torch.Tensor | None = source()
        return found if found is not None and (found._version, tensor._version) == versions else tensor

    def visit_all(self, name: str, tensors: list[torch.Tensor], may_write: Callable[[torch.Tensor], bool]) -> None:
        """A follower must not write to a tensor that the pass has not made itself."""
        with torch._C.DisableTorchFunction():
            for place, tensor in enumerate(filter(can_be_cut, tensors)):
                if not self._visitor.writes or (may_write(tensor) and torch._debug_has_internal_overlap(tensor) != 1):
                    self.visit(f"{name}-{place}" if place else name, tensor)

    def _site_of(self, tensor: torch.Tensor) -> _Site:
        site: _Site | None = self._sites.get(tensor)
        if site is not None and (site.version, site.requires_grad) == (tensor._version, tensor.requires_grad):
            return site
        new = self._sites[tensor] = _Site(tensor._version, tensor.requires_grad)
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(CUTS, {})[tensor.output_nr] = new.names
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: self._visit_gradient(new, gradient))
        return new

    def visit(self, name: str, tensor: torch.Tensor) -> None:
        site = self._site_of(tensor)
        site.values = copy_for_cut(tensor) if site.values is None else site.values
        self._site_of(self._uncast(tensor) if _is_input(name) else tensor).names.append(name)
        if not site.replaced and (given := self._visitor.visit(name, site.values)) is not None:
            site.replaced = True
            # In place and past autograd's count of versions, so that skip connections and saved tensors hold it too.
            tensor.data.copy_(given)

    def _visit_gradient(self, site: _Site, gradient: torch.Tensor | None) -> torch.Tensor | None:
        with torch._C.DisableTorchFunction():
            scale = self._loss_scale()
            if gradient is None or not can_be_cut(gradient) or not scale or not site.names:
                return None
            values = copy_for_cut(gradient, scale)
            site.gradients += 1
            suffix = ".grad" if site.gradients == 1 else f".grad{site.gradients}"
            # The layer that took the tensor has made its gradient, and so comes first.
            offered = {name + suffix: self._visitor.visit(name + suffix, values) for name in reversed(site.names)}
            for name in _partial_gradients(offered, values):
                self._visitor.forget(name)
                del offered[name]
            given = next((each for each in offered.values() if each is not None), None)
            if given is None:
                return None
            theirs = torch.empty_like(gradient).copy_(given.float() * scale)
            # A second derivative needs the graph behind it.
            return theirs + (gradient - gradient.detach()) if gradient.requires_grad else theirs

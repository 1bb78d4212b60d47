"""Finds the cuts of a forward pass: the calls that take a parameter together with an activation."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._find.lines import line_of_call
from .._find.model_state import ModelState
from .._measure.host import Tensors
from .._torch.hooks import IN_PLACE
from .._vary.emulation import in_fp8
from .fp8 import Fp8
from .sites import Sites, Visitor, can_be_cut
from .terms import Terms

PRODUCTS = ("linear", "addmm", "mm", "bmm", "baddbmm", "rmatmul")
ELEMENTWISE = ("add", "sub", "mul", "div", "addcmul", "cat")  # what goes into these depends on how a formula is written
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")
SPELLINGS = {"radd": "add", "iadd": "add", "rsub": "sub", "isub": "sub", "rmul": "mul", "imul": "mul", "truediv": "div"}
DERIVATIVES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)  # they only name the parameters
FUNCTION = "function"  # the family of all autograd functions
Owners = tuple[tuple[int, str], ...]  # parameters, with their places in the model


@dataclasses.dataclass
class _Call:
    family: str
    owners: Owners
    constants: list[torch.Tensor]  # the operands that are computed from parameters and buffers alone
    activations: list[torch.Tensor]


def _family_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "call").split(".")[0].strip("_")
    return "matmul" if name in PRODUCTS else SPELLINGS.get(name, name)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _shares_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


class CutFinder(TorchFunctionMode):
    """Watches one call of the model. A tensor that is computed from parameters alone counts as those parameters.

    `loss_scale` gives the factor that is in a gradient at the time, or zero for one that is not the loss's. With
    `casts`, activations take the dtype of the parameter that they meet. With `products_only`, the cuts are those that
    compiled code shows. `lines` gets the first place at which each layer is called.
    """

    def __init__(
        self,
        state: ModelState,
        visitor: Visitor,
        loss_scale: Callable[[], float],
        casts: bool,
        terms: Terms,
        fp8: Fp8,
        products_only: bool,
        lines: dict[str, str],
    ) -> None:
        super().__init__()
        self.paused = False
        self._terms = terms
        self._lines = lines
        self._fp8 = fp8
        self._in_function: int | None = None  # the sightings of FP8 when the one that is running began
        self._unbiased: tuple[str, torch.Tensor] | None = None  # the last cut, if it is a function of one parameter
        self.weight_dtypes: set[torch.dtype] = set()  # of the parameters that the pass has used
        self._state = state
        self._gathers = state.sharded or bool(state.working_copies)
        self._visitor = visitor
        self._loss_scale = loss_scale
        self._casts = casts
        self._products_only = products_only
        self._calls: Counter[str] = Counter()
        self._aliases: dict[str, str] = {}  # what the module that is running calls its parameters
        # That module's last cut, with its results and their versions.
        self._latest: tuple[str, list[tuple[torch.Tensor, int]]] | None = None
        self._sightings = fp8.sightings  # of FP8, at the last cut
        self._sites = Sites(visitor, loss_scale)
        self._owners = WeakIdKeyDictionary()
        for buffer in state.all_buffers():
            self._owners[buffer] = ()
        self._know(state.parameters)

    def _know(self, parameters: Tensors) -> None:
        for place, (name, parameter) in enumerate(parameters.items()):
            self._owners[parameter] = ((place, name),)

    def know_copy(self, copy: torch.Tensor, original: torch.Tensor) -> str | None:
        """A replica's tensor counts as its original. Returns the name of that, if it is a parameter."""
        self.weight_dtypes |= {copy.dtype} if isinstance(original, torch.nn.Parameter) else set()
        self._owners[copy] = owners = self._owners.get(original, ())
        return str(owners[0][1]) if owners else None

    def enter_module(self, names: Tensors) -> None:
        """A tied parameter goes by the name that it has in the module which uses it."""
        self._latest = self._unbiased = None
        self._aliases = {owner: name for name, each in names.items() for _, owner in self._owners.get(each, ())[:1]}

    def leave_module(self, output: Any) -> Any:
        """Code between a module's last cut and its end would be blamed on the next layer, or drown in a residual."""
        latest, self._latest, self._aliases = self._latest, None, {}
        with torch._C.DisableTorchFunction():
            if self._products_only or latest is None or not isinstance(output, torch.Tensor) or not can_be_cut(output):
                return None
            layer = f"{latest[0]}/module"
            name = f"{layer}/{self._calls[layer]}/out"
            self._calls[layer] += 1
            changed = not any(_shares_memory(output, each) and each._version == version for each, version in latest[1])
            if not self._visitor.wants_returned(name, changed):
                return None
            # The module's own hooks on the gradient must run behind this cut, or the next layer would be blamed.
            output = output.clone() if self._visitor.writes or output._backward_hooks else output
            self._sites.visit(name, output)
            return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.paused or func in DERIVATIVES:  # compiled code stays as it is
            return func(*args, **kwargs)
        if (family := _family_of(func)) == "set":  # as ZeRO 3 gathers a parameter
            return func(*args, **kwargs)
        takes_only_form = family == "to" or family.endswith("_as")
        operands = _tensors_in(args[:1] if takes_only_form else (args, kwargs))
        call = self._call_of(family, operands)
        if call.owners and call.activations:
            return self._cut_around(call, func, args, kwargs)
        result = func(*args, **kwargs)
        if family in CASTS and call.activations and isinstance(result, torch.Tensor) and result is not operands[0]:
            self._sites.note_cast(result, operands[0])
        for each in _tensors_in(result):
            if call.constants and not call.activations:
                self._owners.setdefault(each, call.owners)
                self._note_computed(call)
            elif operands and each is operands[0] and not takes_only_form and each.grad_fn is not None:
                self._owners.pop(each, None)
        return result

    def apply(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """An autograd function is a cut as a whole, since no operator within it has a gradient."""
        call = self._call_of(FUNCTION, _tensors_in(args))
        self._note_computed(call)
        if self.paused or self._in_function is not None or self._products_only or not call.owners:
            return function(*args)
        name = self._next_name(f"{call.owners[0][1]}/{FUNCTION}")
        if not call.activations or (self._visitor.writes and not self._visitor.leader_has(name)):
            return function(*args)
        self._calls[name.rpartition("/")[0]] += 1
        self._visit_inputs([name], call)
        self._in_function = self._fp8.sightings
        try:
            result = function(*args)
        finally:
            self._in_function = None
        self._note_fp8(call)
        self._visit_results([name], call, result)
        self._unbiased = (name, result) if len(call.owners) == 1 and isinstance(result, torch.Tensor) else None
        return result

    def _call_of(self, family: str, operands: list[torch.Tensor]) -> _Call:
        with torch._C.DisableTorchFunction():
            if self._gathers and any(
                isinstance(each, torch.nn.Parameter) and each not in self._owners for each in operands
            ):
                self._know(self._state.shown_parameters())
            constants = [each for each in operands if each in self._owners]
            self.weight_dtypes |= {each.dtype for each in constants if type(each) is torch.nn.Parameter}
            activations = [each for each in operands if each not in self._owners and (each.dim() or each.requires_grad)]
            if any(each.is_floating_point() for each in operands):
                self._visitor.called(family)
        owners = tuple(sorted({owner for each in constants for owner in self._owners[each]}))
        return _Call(family, owners, constants, activations)

    def _next_name(self, layer: str) -> str:
        return f"{layer}/{self._calls[layer]}"

    def _names_of(self, call: _Call, own: str) -> list[str]:
        """Where the leader hands the parameter to a function, the operator that takes it stands for that function."""
        if self._in_function is not None:  # an operand that is rounded to FP8 is another quantity
            return [own] * (self._fp8.sightings == self._in_function)
        if self._products_only:
            return [own] * (call.family == "matmul" or call.family.startswith("conv"))
        name = self._next_name(layer := f"{call.owners[0][1]}/{FUNCTION}")
        if not self._visitor.leader_has(name) or not any(each.is_floating_point() for each in call.activations):
            return [own]
        self._calls[layer] += 1
        return [name] + [own] * self._visitor.leader_has(own)

    def _cut_around(self, call: _Call, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layer = f"{self._owner_of(call)}/{call.family}"
        names = self._names_of(call, self._next_name(layer))
        elementwise = call.family in ELEMENTWISE
        if self._products_only and names:
            own = {id(each): self._as_own_input(f"{names[0]}/in", each) for each in call.activations[:1]}
            args, kwargs = tree_map_only(torch.Tensor, lambda each: own.get(id(each), each), (args, kwargs))
        elif not elementwise and self._fp8.sightings == self._sightings:  # or else they have been rounded already
            self._visit_inputs(names, call)
        in_place = (
            bool(IN_PLACE.fullmatch(getattr(func, "__name__", "")))
            and bool(args)
            and any(args[0] is each for each in call.constants)
        )
        probed = {} if in_place else self._own_views(call.constants)
        if probed:
            args, kwargs = tree_map_only(torch.Tensor, lambda each: probed.get(id(each), each), (args, kwargs))
        if self._casts and not elementwise:
            dtype = next(each.dtype for each in call.constants if self._owners[each])
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda each: each.to(dtype) if each.is_floating_point() and each not in self._owners else each,
                (args, kwargs),
            )
        formats = self._visitor.fp8_of(self._owner_of(call)) or self._visitor.fp8_of(call.owners[0][1])
        if formats and call.family == "matmul":
            func = in_fp8(func, formats.forward, formats.backward)
        unbiased = self._unbiased
        result = func(*args, **kwargs)
        if not elementwise:
            self._note_fp8(call)
        self._calls[layer] += bool(_tensors_in(result))
        if call.family == "add" and unbiased is not None and unbiased[1] is call.activations[0]:
            self._sites.visit_all(f"{unbiased[0]}/out+1", _tensors_in(result), lambda _: True)
        self._visit_results(names, call, result)
        if probed:
            small = self._terms.small
            sources = [(view, owner) for view in probed.values() for _, owner in self._owners[view] if owner in small]
            with torch._C.DisableTorchFunction():
                for each in _tensors_in(result):
                    if can_be_cut(each) and each.grad_fn is not None:
                        self._terms.watch(each, sources, self._loss_scale)
        return result

    def _note_computed(self, call: _Call) -> None:
        for _, parameter in call.owners:
            self._visitor.computed_with(parameter)

    def _note_fp8(self, call: _Call) -> None:
        """What was rounded since the last cut is taken to be for this one."""
        for _, weight in call.owners if self._fp8.sightings > self._sightings else ():
            self._visitor.used_fp8(weight)
        if self._in_function is None:
            self._sightings = self._fp8.sightings

    def _owner_of(self, call: _Call) -> str:
        return self._aliases.get(call.owners[0][1], call.owners[0][1])

    def _visit_inputs(self, names: list[str], call: _Call) -> None:
        for name in names:
            self._sites.visit_all(f"{name}/in", call.activations, lambda tensor: tensor.grad_fn is not None)

    def _visit_results(self, names: list[str], call: _Call, result: Any) -> None:
        results, self._unbiased = _tensors_in(result), None
        for weight in (name.partition("/")[0] for name in names):
            if (layer := weight.rpartition(".")[0] or weight) not in self._lines:
                self._lines[layer] = line_of_call()
        for each in results:
            if not isinstance(each, torch.nn.Parameter):
                self._owners.pop(each, None)
        with torch._C.DisableTorchFunction():
            self._latest = self._owner_of(call), [(each, each._version) for each in results if can_be_cut(each)]
        role = "out" if len(call.owners) == 1 else f"out+{len(call.owners) - 1}"  # with a bias, it is another tensor
        for name in names:
            self._sites.visit_all(
                f"{name}/{role}",
                results,
                lambda tensor: not any(_shares_memory(tensor, each) for each in call.constants),
            )

    def _as_own_input(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Compiled code shows only this layer's share of the gradient, which a view of the tensor then gets."""
        with torch._C.DisableTorchFunction():
            view = tensor.view_as(tensor) if can_be_cut(tensor) else tensor
        self._sites.visit_all(name, [view], lambda _: tensor.grad_fn is not None)
        return view

    def _own_views(self, constants: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Of those that come from a small parameter, so that one operator's share of its gradient can be told."""
        views = {}
        with torch._C.DisableTorchFunction():
            if torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
                for each in constants:
                    if each.requires_grad and any(owner in self._terms.small for _, owner in self._owners[each]):
                        views[id(each)] = view = each.view_as(each)
                        self._owners[view] = self._owners[each]
        return views

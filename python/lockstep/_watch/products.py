"""The cuts of compiled code: its products and convolutions with a weight.

A compiler fuses the code between those, and calls them through the dispatcher. The kernels here lie below autograd and
the compiler, so the graphs and their results are those of an unwatched run. Compiled code hands over a cast of a weight
and not the parameter, so a weight is known by its contents.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves

from .._find.model_state import ModelState
from .._measure.host import Tensors
from .._torch.cuda_graphs import is_capturing
from .._torch.hooks import eager
from .._torch.kernels import BELOW, intercept
from .._torch.sharding import whole
from .fp8 import Fp8
from .sites import copy_for_cut
from .visitors import IN_FP8

PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out")
CONVOLUTIONS = ("convolution", "convolution_backward")
MOST_PADDING = 16  # that Inductor adds to an axis, to align it
CORNER = 32  # rows and columns, by which a rounded weight is known
LEAST_LIKENESS = 0.7  # their cosine
Contents = tuple[int, ...]


def is_compiled(module: nn.Module) -> bool:
    wrapped = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
    return wrapped or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def _contents(tensor: torch.Tensor) -> Contents:
    """The same in any order of the elements, and with zeros added."""
    bits = tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    return tuple(torch.stack([bits.sum(dtype=torch.int64), (bits * bits).sum(dtype=torch.int64)]).tolist())


def _corner(matrix: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(matrix[:CORNER, :CORNER].float().flatten(), dim=0)


def _replays_graphs(device: torch.device) -> bool:
    """Inductor's CUDA graphs own all memory that is taken while they warm up, and call nothing afterwards."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if device.type == "cuda" else None
    return trees is not None and trees.get_manager(device.index, create_if_none_exists=False) is not None


@dataclass
class _Weight:
    name: str
    values: torch.Tensor
    bias: torch.Tensor | None

    def fits(self, operand: torch.Tensor) -> bool:
        if self.values.dim() != 2 or operand.dim() != 2:
            return self.values.numel() == operand.numel() and self.values.shape[:2] == operand.shape[:2]
        sizes = zip(sorted(operand.shape), sorted(self.values.shape), strict=True)
        return all(0 <= given - own < (MOST_PADDING if operand.is_cuda else 1) for given, own in sizes)


@dataclass
class _Call:
    """One of the forward pass, whose gradients have not come yet."""

    weight: _Weight
    cuts: Tensors
    name: str
    sizes: tuple[int, int]  # of a row that goes in, and of one that comes out
    side: object  # tells the weight from its transpose

    @property
    def out(self) -> str:
        return f"{self.name}/out" + "+1" * (self.weight.bias is not None)


class Products:
    def __init__(self, undo: ExitStack, state: ModelState, loss_scale: Callable[[], float], fp8: Fp8) -> None:
        """`loss_scale` gives the factor that is in a gradient at the time, or zero for one that is not the loss's."""
        self.in_backward = False
        self._state = state
        self._loss_scale = loss_scale
        self._cuts: Tensors | None = None  # of the call of the model that is running
        self._weights: list[_Weight] = []
        self._known: dict[torch.dtype, dict[Contents, list[_Weight]]] = {}
        self._calls: Counter[str] = Counter()
        self._waiting: dict[Contents, list[_Call]] = defaultdict(list)
        self._fp8 = fp8
        self._corners: dict[torch.Size, tuple[list[tuple[_Weight, torch.Tensor]], torch.Tensor]] = {}
        fp8.on_product = self._see_scaled
        intercept(undo, (*PRODUCTS, *CONVOLUTIONS), self._kernel)

    def begin(self, cuts: Tensors) -> None:
        """A call of the model, whose cuts go there."""
        self._cuts = cuts
        self._calls.clear()
        if not self._weights:
            with torch._C.DisableTorchFunction():
                self._weights = self._find_weights()

    def end(self) -> None:
        self._cuts = None

    def end_step(self) -> None:
        self._weights, self._known, self._corners = [], {}, {}
        self._waiting.clear()

    def _find_weights(self) -> list[_Weight]:
        """A tied one goes by its name in the module that multiplies by it, as it does in eager code."""
        parameters = self._state.parameters
        names = {id(each): name for name, each in parameters.items()}
        for path, leaf in self._state.leaves():
            if not isinstance(leaf, nn.Embedding):
                names |= {
                    id(each): name for name, each in self._state.names_in(path, leaf).items() if id(each) in names
                }
        weights = []
        for each in parameters.values():
            if each.dim() > 1 and each.is_floating_point():
                name = names[id(each)]
                bias = parameters.get(name.removesuffix("weight") + "bias")
                weights.append(_Weight(name, whole(each.detach()), None if bias is None else whole(bias.detach())))
        return weights

    @eager
    def _kernel(self, name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            result = operator.redispatch(keys & BELOW, *args, **kwargs)
            if (self._cuts is not None or self.in_backward) and args[1].element_size() > 1 and self._is_real(args[1]):
                with torch._C._DisableAutocast(), torch.no_grad():
                    self._see(name.partition(".")[0], args, kwargs, result)
        return result

    def _is_real(self, operand: torch.Tensor) -> bool:
        if operand.is_meta or operand.layout != torch.strided or CompileContext.try_get() is not None:
            return False
        takes_floats = operand.is_floating_point() and operand.numel() > 0
        return takes_floats and not is_capturing() and not _replays_graphs(operand.device)

    def _see(self, packet: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if packet == "convolution_backward":
            self._backward(args[2], None, args[0], result[0] if args[-1][0] else None)
        elif packet == "convolution":
            if self._cuts is not None:
                family = "conv_transpose" if args[6] else "conv"
                self._forward(self._cuts, family, args[1], None, args[0], result, has_bias=args[2] is not None)
        elif packet != "bmm" or args[1].stride(0) == 0:
            rows, operand = args[-2].flatten(0, -2), args[-1][0] if packet == "bmm" else args[-1]
            # A compiler may add a residual, or another gradient, within the product.
            adds = args[0] if packet == "addmm" else None
            has_bias = adds is not None and (adds.dim() == 1 or adds.stride(0) == 0)
            is_pure = kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1 and (adds is None or has_bias)
            made = result.flatten(0, -2) if is_pure else None
            self._see_product(rows, operand, made, has_bias)

    def _see_scaled(self, named: dict[str, Any], result: torch.Tensor) -> None:
        """A scale for each block of a row is not undone, so such a product has no cut of its input."""
        if (self._cuts is None and not self.in_backward) or not self._is_real(named["mat2"]):
            return
        with torch._C._DisableAutocast(), torch.no_grad():
            scale, rows = tree_leaves(named["scale_a"])[0], named["self"].float()
            by_rows = scale.numel() == 1 or scale.shape == (len(rows), 1)
            operand, made = named["mat2"].float(), result if result.element_size() > 1 else None
            if (scales := tree_leaves(named["scale_b"])[0]).numel() == operand.shape[1]:
                operand = operand * scales.float().view(1, -1)
            has_bias = named.get("bias") is not None
            self._see_product(rows * scale.float() if by_rows else rows.to("meta"), operand, made, has_bias)

    def _see_product(
        self, rows: torch.Tensor, operand: torch.Tensor, made: torch.Tensor | None, has_bias: bool
    ) -> None:
        if not any(each.fits(operand) for each in self._weights):
            return
        is_rounded = self._fp8.is_used and _contents(operand) not in self._by_contents(operand.dtype)
        if is_rounded:
            operand = self._before_rounding(operand)
        side = operand.shape, _contents(operand[0])
        if self._cuts is None:
            self._backward(operand, side, rows, made)
        elif (weight := self._forward(self._cuts, "matmul", operand, side, rows, made, has_bias)) and is_rounded:
            self._cuts[f"{weight}/{IN_FP8}"] = torch.tensor(1, device="cpu")

    def _before_rounding(self, operand: torch.Tensor) -> torch.Tensor:
        """The weight that it is most like, if any, in float32 and turned as it is."""
        if operand.shape not in self._corners:
            flat = [each for each in self._weights if each.values.dim() == 2]
            turned = [
                (each, one) for each in flat for one in (each.values, each.values.T) if one.shape == operand.shape
            ]
            corners = [_corner(one) for _, one in turned]
            self._corners[operand.shape] = turned, torch.stack(corners or [_corner(operand) * 0])
        turned, corners_of_all = self._corners[operand.shape]
        likeness, place = (corners_of_all @ _corner(operand)).max(0)
        return turned[int(place)][1].float() if likeness > LEAST_LIKENESS else operand

    def _forward(
        self,
        cuts: Tensors,
        family: str,
        operand: torch.Tensor,
        side: object,
        given: torch.Tensor,
        made: torch.Tensor | None,
        has_bias: bool,
    ) -> str | None:
        """Returns the name of the weight, if the operand is one."""
        contents = _contents(operand)
        alike = [each for each in self._by_contents(operand.dtype).get(contents, ()) if each.fits(operand)]
        if not alike:
            return None
        # Weights with equal contents are taken to be used in the model's order.
        weight = min(alike, key=lambda each: self._calls[each.name])
        sizes = given.shape[1], operand.shape[1] if made is None else made.shape[1]
        if family != "matmul":
            family += f"{weight.values.dim() - 2}d"
        elif operand.is_cuda:
            smaller, larger = sorted(weight.values.shape)
            sizes = (smaller, larger) if sizes[0] <= sizes[1] else (larger, smaller)
        call = _Call(weight, cuts, f"{weight.name}/{family}/{self._calls[weight.name]}", sizes, side)
        self._calls[weight.name] += 1
        self._waiting[contents].append(call)
        if not given.is_meta:
            cuts[f"{call.name}/in"] = copy_for_cut(given[:, : sizes[0]])
        if made is None or (has_bias and weight.bias is None):
            return weight.name
        made = made[:, : sizes[1]]
        if weight.bias is not None and not has_bias:  # it is added in the fused code that follows
            if weight.bias.shape != made.shape[1:2]:
                return weight.name
            made = made.float() + weight.bias.to(made).view(-1, *[1] * (made.dim() - 2))
        cuts[call.out] = copy_for_cut(made)
        return weight.name

    def _backward(self, operand: torch.Tensor, side: object, given: torch.Tensor, made: torch.Tensor | None) -> None:
        waiting, scale = self._waiting.get(contents := _contents(operand), []), self._loss_scale()
        call = next((each for each in reversed(waiting) if each.weight.fits(operand)), None)
        if call is None or not scale or not self.in_backward:
            return
        is_symmetric = not any(contents) and operand.shape[0] == operand.shape[1]
        if side is not None and side == call.side and not is_symmetric:  # the forward pass is recomputed
            return
        waiting[:] = [each for each in waiting if each is not call]
        if not given.is_meta:
            call.cuts[f"{call.out}.grad"] = copy_for_cut(given[:, : call.sizes[1]], scale)
        if made is not None:
            call.cuts[f"{call.name}/in.grad"] = copy_for_cut(made[:, : call.sizes[0]], scale)

    def _by_contents(self, dtype: torch.dtype) -> dict[Contents, list[_Weight]]:
        if dtype not in self._known:
            self._known[dtype] = defaultdict(list)
            for weight in self._weights:
                self._known[dtype][_contents(weight.values.to(dtype))].append(weight)
        return self._known[dtype]

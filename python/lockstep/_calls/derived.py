"""Derives further inputs from an example. They keep what a kernel may rely on: signs, zeros, ties and order, masks,
indices and probabilities."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from .._measure.host import Tensors, drawn_like
from .._measure.sums import is_plain
from .arguments import Arguments, is_real, laid_out_alike

LARGER = 1024  # as the outliers of a large model are
LARGER_IN_FLOAT16 = 128  # exp still overflows on a normal variable times this
SMALLER = 1024  # its variance is then below the usual epsilons
MOST_ENLARGED = 3  # arguments, each alone
FEWEST_VALUES = 4  # a tensor with no more is a mask or a constant
SAMPLED = 1024
MOVED_BY = 0.25  # at most, as a share of a weight
ZEROS_MOVED_BY = 0.1


Norm = Enum("Norm", "SUM EXPONENTIALS SQUARES")


@dataclass(frozen=True)
class Derivation:
    kind: str  # as harness/core/calls/caller.hpp has them
    words: str  # read on from "example 0"
    ways: list[Callable[[Arguments], Arguments]]  # of which the first that the reference takes counts


class Example:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self._dense = {name: each for name, each in arguments.tensors.items() if is_dense(each)}
        self._norms = {name: _norm_of(each) for name, each in self._dense.items() if _may_change(each)}
        self.free = [name for name, norm in self._norms.items() if norm is None]
        given = (each for each in tree_leaves(arguments.given) if isinstance(each, torch.Tensor))
        self._trained = {arguments.names[id(each)] for each in given if each.requires_grad}
        self.weights = [
            name
            for name, each in self._dense.items()
            if name in self._trained and name not in self._norms and is_real(each)
        ]
        self._first = next((each for each in self._dense.values() if each.dim() > 0), torch.empty(0))
        self._rows = [name for name, each in self._dense.items() if _has_rows(each, len(self._first))]

    def with_values(self, draw: int) -> Arguments:
        """Draw 0 is the example itself."""
        if draw == 0:
            return self.arguments
        chance = random.Random(draw)
        scale, bend, shift = (
            chance.uniform(0.8, 1),
            chance.uniform(0.1, 0.4),
            1 + (draw - 1) % max(1, len(self._first) - 1),
        )
        changed: Tensors = {}
        for name in {*self._norms, *self._rows}:
            values = self._dense[name]
            values = _bent(values, scale, bend, self._norms[name]) if name in self._norms else values
            values = values.roll(shift, 0) if name in self._rows else values
            changed[name] = torch.empty_strided(
                values.shape, self._dense[name].stride(), dtype=values.dtype, device=values.device
            ).copy_(values)
        return self.arguments.with_tensors(changed)

    def unvaried(self) -> list[str]:
        varied = {*self._norms, *self._rows}
        return [name for name, each in self.arguments.tensors.items() if name not in varied and each.numel() > 0]

    def unshortened(self) -> list[int]:
        return [axis for axis in self._even_axes() if next(self._axes_like(axis), None) is None]

    def derivations(self, has_weights: bool) -> Iterator[Derivation]:
        """`has_weights` if the candidate holds any that get a gradient."""
        yield Derivation("again", " with other values, in a second call", [lambda same: same])
        if any(each.numel() > 1 for each in self._dense.values()):
            yield Derivation("strides", " with other strides", [self._restrided])
        for axis in self._even_axes():
            size = self._first.shape[axis]
            if ways := [partial(self._shortened, size, axes) for axes in self._axes_like(axis)]:
                yield Derivation("size", f" with {size - 1} in place of {size} along axis {axis}", [*ways])
        for name in self.free[:MOST_ENLARGED]:
            factor = LARGER_IN_FLOAT16 if self._dense[name].dtype == torch.float16 else LARGER
            yield Derivation("larger", f" with {name} {factor} times as large", [partial(_scaled, [name], factor)])
        if self.free:
            words = f" with values {SMALLER} times as small"
            yield Derivation("smaller", words, [partial(_scaled, self.free, 1 / SMALLER)])
        if has_weights or self.weights:
            yield Derivation("weights", " with other weights", [self._with_other_weights])
        if has_weights or (self._trained and torch.is_grad_enabled()):
            yield Derivation("overlap", " with another call before its backward pass", [lambda same: same])

    def _with_other_weights(self, arguments: Arguments) -> Arguments:
        own = arguments.tensors
        return arguments.with_tensors(
            {name: laid_out_alike(own[name]).copy_(moved(own[name], ~at)) for at, name in enumerate(self.weights)}
        )

    def _even_axes(self) -> list[int]:
        """Of the first argument. The last is left alone unless it is the only one."""
        shape = self._first.shape
        sizes = enumerate(shape[:-1] or shape)
        return [axis for axis, size in sizes if size >= 4 and size % 2 == 0 and size not in shape[:axis]]

    def _restrided(self, arguments: Arguments) -> Arguments:
        return arguments.with_tensors({name: restrided(arguments.tensors[name]) for name in self._dense})

    def _axes_like(self, axis: int) -> Iterator[dict[str, list[int]]]:
        """Guesses at the axes of each argument that stand for the same thing as this one of the first."""
        first, tensors = self._first, self.arguments.tensors
        size = first.shape[axis]
        numbers = [each for each in tree_leaves(self.arguments.given) if type(each) is int]
        if size in numbers or any(size in each.shape for name, each in tensors.items() if name not in self._dense):
            return
        every = {name: [at for at, n in enumerate(each.shape) if n == size] for name, each in self._dense.items()}
        peers = {
            name: [axis]
            for name, each in self._dense.items()
            if axis in every[name] and (each.dim() == first.dim() or not each.is_floating_point())
        }
        guesses = [every] * (first.dim() == 1 or size != first.shape[-1]) + [peers, dict(list(peers.items())[:1])]
        for place, guess in enumerate(guesses):
            # An index or a length that has come to lie outside would end a GPU's context, not just the call.
            whole = self._shortened(size, guess, self.arguments).tensors.values()
            largest = [int(each.max()) for each in whole if is_dense(each) and each.dtype in (torch.int32, torch.int64)]
            if guess not in guesses[:place] and not any(size - 1 <= each <= size for each in largest):
                yield guess

    @staticmethod
    def _shortened(size: int, axes: dict[str, list[int]], arguments: Arguments) -> Arguments:
        changed: Tensors = {}
        for name, own in axes.items():
            for axis in own:
                changed[name] = changed.get(name, arguments.tensors[name]).narrow(axis, 0, size - 1).clone()
        return arguments.with_tensors(changed)

    def jittered(self, arguments: Arguments, probe: int, dtype: torch.dtype) -> Arguments:
        """Moved as rounding to that dtype might have."""
        generator, changed = torch.Generator().manual_seed(probe), {}
        for name in self.free:
            values = arguments.tensors[name]
            moves = torch.randint(-1, 2, values.shape, generator=generator, dtype=torch.int8, device="cpu")
            wide = values.to(torch.promote_types(values.dtype, torch.float32))
            changed[name] = laid_out_alike(values).copy_(wide + wide * moves.to(wide) * torch.finfo(dtype).eps)
        return arguments.with_tensors(changed)


def is_dense(tensor: torch.Tensor) -> bool:
    overlaps = is_plain(tensor) and torch._debug_has_internal_overlap(tensor) == 1
    return is_plain(tensor) and tensor.numel() > 0 and not overlaps and not tensor.is_quantized


def _may_change(tensor: torch.Tensor) -> bool:
    if not is_real(tensor):
        return False
    sample = tensor.flatten()[:: (tensor.numel() // SAMPLED) | 1].float()
    return len(sample.unique()) > min(FEWEST_VALUES, len(sample) // 2) and not bool((sample == sample.round()).all())


def _norm_of(tensor: torch.Tensor) -> Norm | None:
    """That which is 1 in the rows of probabilities, of their logarithms, or of unit vectors."""
    if tensor.shape[-1:].numel() == 1:
        return None
    rows = torch.stack([tensor[(end,) * (tensor.dim() - 1)] for end in (0, -1)]).float()
    sums = rows.where(rows >= 0, torch.nan).sum(1), rows.exp().sum(1), rows.square().sum(1)
    return next((norm for norm, each in zip(Norm, sums, strict=True) if bool(((each - 1).abs() < 0.01).all())), None)


def _has_rows(tensor: torch.Tensor, count: int) -> bool:
    """Whether they can come in another order. A square matrix may be triangular, and offsets are sorted."""
    if tensor.shape[:1] != (count,) or tensor.element_size() == 1 and tensor.is_floating_point():
        return False
    if tensor.dim() == 1:
        return tensor.is_complex() or not bool((tensor.double().diff() >= 0).all())
    return tensor.shape != (count, count)


def _bent(tensor: torch.Tensor, scale: float, bend: float, norm: Norm | None) -> torch.Tensor:
    """Through one odd, rising function, which no normalisation undoes. Each row keeps its `norm`."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    sizes = wide.abs().nan_to_num_(0, 0, 0)
    bent = sizes.div_(sizes.max()).mul_(-bend * scale).add_(scale).mul_(wide)
    if norm is Norm.EXPONENTIALS:
        bent += (wide.logsumexp(-1, True) - bent.logsumexp(-1, True)).nan_to_num_(0, 0, 0)
    elif norm is not None:
        order = 1 if norm is Norm.SUM else 2
        bent *= (wide.norm(order, -1, True) / bent.norm(order, -1, True)).nan_to_num_(1, 1, 1)
    return bent.to(tensor.dtype)


def moved(weight: torch.Tensor, seed: int) -> torch.Tensor:
    """Each element by a share of its own, so signs and zeros stay, unless there are only zeros."""
    uniform = partial(torch.rand, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    moves = 2 * drawn_like(weight, uniform) - 1
    return (weight * (1 + MOVED_BY * moves) if weight.any() else ZEROS_MOVED_BY * moves).to(weight.dtype)


def _scaled(names: list[str], factor: float, arguments: Arguments) -> Arguments:
    return arguments.with_tensors({name: laid_out_alike(arguments.tensors[name]).mul_(factor) for name in names})


def restrided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with the axes the other way round in memory, or else with gaps."""
    backwards = tensor.permute(*reversed(range(tensor.dim()))) if tensor.dim() else tensor
    if not backwards.is_contiguous():
        return backwards.contiguous().permute(*reversed(range(tensor.dim())))
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]

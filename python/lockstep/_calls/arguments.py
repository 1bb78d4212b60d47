"""The arguments of one call, and copies of them that a side may do with as it likes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from .._measure.host import Tensors
from .._measure.sums import is_plain

ALIGNMENT = 64  # elements; a copy lies as far past a multiple of this as its original


@dataclass(frozen=True)
class Arguments:
    given: tuple[Any, ...]  # as the user gave them
    names: dict[int, str]  # of the tensors in those, by their identity
    tensors: Tensors  # in place of those

    @staticmethod
    def of(given: tuple[Any, ...], function: Callable[..., Any]) -> "Arguments":
        words, names, tensors = _names_in(function), {}, {}
        for place, argument in enumerate(given):
            for path, each in tree_flatten_with_path(argument)[0]:
                if isinstance(each, torch.Tensor) and id(each) not in names:
                    name = (words[place] if place < len(words) else f"args[{place}]") + keystr(path)
                    names[id(each)] = name = name.replace("/", "|").replace("@", "|")
                    tensors[name] = each.detach()
        return Arguments(given, names, tensors)

    def with_tensors(self, tensors: Tensors) -> "Arguments":
        return replace(self, tensors=self.tensors | tensors)

    def copies(self, dtype: torch.dtype | None = None) -> "Arguments":
        """`dtype` is for the floats of 16 bits or more."""
        return self.with_tensors(
            {
                name: each.to(dtype, copy=True) if dtype is not None and is_real(each) else laid_out_alike(each)
                for name, each in self.tensors.items()
            }
        )

    def refill(self, other: "Arguments") -> "Arguments":
        """The very same tensors with other values, if they are laid out alike."""
        pairs = [(own, other.tensors[name]) for name, own in self.tensors.items()]
        if not all(is_plain(own) and _layout(own) == _layout(new) for own, new in pairs):
            return other.copies()
        with torch.no_grad():
            for own, new in pairs:
                _span(own).copy_(_span(new))
        return self

    def to_pass(self) -> tuple[Any, ...]:
        """A tensor that the user gave as a result of something may be changed in place, and so may its stand-in."""
        passed: dict[int, torch.Tensor] = {}

        def stand_in(given: torch.Tensor) -> torch.Tensor:
            own = self.tensors[self.names[id(given)]]
            if id(given) not in passed:
                own.requires_grad_(given.requires_grad)
                passed[id(given)] = own if given.is_leaf else _Unchanged.apply(own)
            return passed[id(given)]

        found: tuple[Any, ...] = tree_map_only(torch.Tensor, stand_in, self.given)
        return found


class _Unchanged(torch.autograd.Function):
    """The same memory, as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.data

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def _names_in(function: Callable[..., Any]) -> Sequence[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # as for torch's own operators
        return []
    return [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def is_real(tensor: torch.Tensor) -> bool:
    """With fewer bits, its values are codes."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory, from the first element to the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


def laid_out_alike(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with room for one more row, into which a kernel that lacks a mask can read without a crash."""
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_quantized:
        return tensor.detach().clone()
    span, offset = _span(tensor.detach()), int(tensor.storage_offset()) % ALIGNMENT
    memory = tensor.new_empty(offset + len(span) + min(len(span), max(tensor.stride(), default=0)))
    memory[offset : offset + len(span)], memory[offset + len(span) :] = span, span[: len(memory) - offset - len(span)]
    return memory.as_strided(tensor.shape, tensor.stride(), offset).data


def same_values(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """In every bit."""
    if (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
        return False
    if tensor.is_nested:
        return all(map(same_values, tensor.unbind(), other.unbind()))
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), tensor.dtype)
    return torch.equal(*(each.detach().to_dense().resolve_conj().view(bits) for each in (tensor, other)))


def is_cast(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    own, theirs = own.detach(), theirs.detach().to(own.device)
    return same_values(own.to(theirs.dtype), theirs) or same_values(own, theirs.to(own.dtype))

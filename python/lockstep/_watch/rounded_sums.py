"""Gives plain attention in 16 bits an error that a fused kernel rightly has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
ROUNDING = 0.2  # the root mean square of a rounding error, in eps
Added = Callable[
    [GradientEdge, torch.Tensor], None
]  # hears where a gradient has got an error, and the size of its terms


class RoundedSoftmaxSums(TorchFunctionMode):
    """In 16 bits, rounds the sum that the backward pass of a softmax subtracts from each row.

    Fused attention takes that sum from its rounded output. A row's gradients then no longer add up to zero, and keys
    with a large mean magnify what is left. Plain code would not show that error, however large it may rightly be.
    """

    def __init__(self, added: Added) -> None:
        super().__init__()
        self._added = added

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if name == "softmax" and args:
            return _softmax(func, args, kwargs, self._added)
        if name == "scaled_dot_product_attention":
            return _attention(func, dict(zip(ATTENTION_ARGUMENTS, args, strict=False)) | kwargs, self._added)
        return func(*args, **kwargs)


def _computed_in(tensor: torch.Tensor) -> torch.dtype:
    autocast = tensor.dtype == torch.float32 and torch.is_autocast_enabled(tensor.device.type)
    return torch.get_autocast_dtype(tensor.device.type) if autocast else tensor.dtype


def _rounded_off(values: torch.Tensor, gradient: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    sums = (values.float() * gradient.detach()).sum(-1, keepdim=True)
    return sums - sums.to(dtype)


def _add_to_gradient(view: torch.Tensor, errors: list[torch.Tensor], dtype: torch.dtype, added: Added) -> None:
    """The error must be in the list by the time that the gradient arrives."""
    node, place = view.grad_fn.next_functions[0] if view.grad_fn is not None else (None, 0)

    def add(gradient: torch.Tensor) -> torch.Tensor | None:
        if not errors:
            return None
        error = errors.pop()
        if node is not None:
            added(GradientEdge(node, place), (error / (ROUNDING * torch.finfo(dtype).eps)).to(gradient.dtype))
        return (gradient + error).to(gradient.dtype)

    view.register_hook(add)


def _softmax(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], added: Added) -> Any:
    scores, dtype = args[0], _computed_in(args[0])
    last = kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, scores.dim() - 1)
    if dtype.itemsize != 2 or scores.dim() < 3 or not last or not scores.requires_grad or not torch.is_grad_enabled():
        return func(*args, **kwargs)
    scores = scores.view_as(scores)
    result = func(scores, *args[1:], **kwargs)
    weights, errors = result.detach(), []
    result.register_hook(lambda gradient: errors.append(weights * _rounded_off(weights, gradient, dtype)))
    _add_to_gradient(scores, errors, dtype, added)
    return result


def _attention(func: Callable[..., Any], named: dict[str, Any], added: Added) -> Any:
    """Its math path, which computes in float32 inside."""
    query, key, dtype = named["query"], named["key"], _computed_in(named["query"])
    plain = type(query) is torch.Tensor and not query.is_nested and not torch._C._are_functorch_transforms_active()
    if dtype.itemsize != 2 or not (plain and query.requires_grad and key.requires_grad and torch.is_grad_enabled()):
        return func(**named)
    views = {"query": query.view_as(query), "key": key.view_as(key)}
    result = func(**(named | views))
    if "ScaledDotProduct" in result.grad_fn.name():
        return result
    output = result.detach().clone()
    errors: dict[str, list[torch.Tensor]] = {name: [] for name in views}
    held = {name: each.detach() if isinstance(each, torch.Tensor) else each for name, each in named.items()}

    def note(gradient: torch.Tensor) -> None:
        wide = {name: each.float() for name, each in held.items() if torch.is_tensor(each) and each.is_floating_point()}
        left = _rounded_off(output, gradient, dtype) * (held.get("scale") or wide["query"].shape[-1] ** -0.5)
        keys = wide["key"].clone().requires_grad_()
        with torch.enable_grad(), torch.autocast(keys.device.type, enabled=False):
            mean_key = func(**(held | wide | {"value": keys, "dropout_p": 0.0}))
            errors["key"][:] = torch.autograd.grad(mean_key, keys, left * wide["query"])
        errors["query"][:] = [left * mean_key.detach()]

    result.register_hook(note)
    for name, view in views.items():
        _add_to_gradient(view, errors[name], dtype, added)
    return result

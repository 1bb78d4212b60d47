"""Sees the masks that dropout draws, and gives a follower the leader's."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake

from ._cuda_graphs import refuse_capture
from ._files import digest
from ._hooks import eager, replace
from ._masks import MaskCapture
from ._micro_batches import LeaderBatch, MicroBatch

# With fewer bits than this, two masks may be equal by chance.
UNIQUE_BITS = 64


def generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _leader_mask(batch: LeaderBatch, places: torch.Tensor, draw: int, shape: torch.Size) -> torch.Tensor | None:
    """The axis that runs over the samples is the one whose length follows the rows of each micro-batch."""
    masks = [batch.step.get(f"mask/{micro_batch}.{draw}", torch.empty(0)) for micro_batch in range(len(batch.rows))]
    for axis, length in enumerate(shape):
        each, rest = divmod(length, len(places))
        shapes = [(*shape[:axis], each * rows, *shape[axis + 1 :]) for rows in batch.rows]
        if rest == 0 and [mask.shape for mask in masks] == shapes:
            whole: torch.Tensor = torch.cat(masks, axis).unflatten(axis, (-1, each))
            return whole.index_select(axis, places).flatten(axis, axis + 1)
    return masks[0] if len(masks) == 1 and masks[0].shape == shape else None


class Dropout:
    def __init__(self, device: torch.device, keeps_masks: bool) -> None:
        self.unseen = False  # whether a forward pass drew numbers that a follower cannot be given
        self.unmatched = False  # whether a draw found no mask of the leader's
        self.in_backward = False
        self.watching = False
        self._device = device
        self._keeps_masks = keeps_masks
        self._drawing = False  # a torch function mode, such as a default device, calls the stand-in again
        self._micro_batch: MicroBatch | None = None
        self._leader: tuple[LeaderBatch, torch.Tensor] | None = None
        self._state = generator_state(device)
        self._given: dict[int, torch.Tensor | None] = {}  # by the generator's state, for a checkpoint's recomputation

    def install(self, undo: ExitStack) -> None:
        # Dynamo looks torch's functions up by name once, and must find the real ones.
        torch._dynamo.trace_rules.get_torch_obj_rule_map()
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            replace(undo, F, name, self._stand_in(getattr(F, name), by_channel=name != "dropout"))
        replace(undo, F, "scaled_dot_product_attention", _open_attention(F.scaled_dot_product_attention))
        replace(undo, F, "multi_head_attention_forward", _outside_graphs(F.multi_head_attention_forward))

    def begin(self, micro_batch: MicroBatch, leader: tuple[LeaderBatch, torch.Tensor] | None) -> None:
        self._micro_batch, self._leader = micro_batch, leader
        self._state = generator_state(self._device)

    def end(self) -> None:
        self.unseen |= self._micro_batch is not None and not torch.equal(self._state, generator_state(self._device))
        self._micro_batch = None

    def forget(self) -> None:
        self._given.clear()

    def _stand_in(self, real: Callable[..., torch.Tensor], by_channel: bool) -> Callable[..., torch.Tensor]:
        def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
            if training and 0 < p < 1:
                return self._draw(real, input, p, inplace, by_channel)
            return real(input, p, training, inplace)

        return dropout

    @eager
    def _draw(
        self, real: Callable[..., torch.Tensor], x: torch.Tensor, p: float, inplace: bool, by_channel: bool
    ) -> torch.Tensor:
        if not self.watching or is_fake(x):
            return real(x, p, True, inplace)
        micro_batch = self._micro_batch
        if (
            x.device != self._device
            or torch._C._functorch.is_functorch_wrapped_tensor(x)
            or not (micro_batch or self.in_backward)
        ):
            self.unseen = True
            return real(x, p, True, inplace)
        if self._drawing:
            return real(x, p, True, inplace)

        refuse_capture("dropout")
        before = generator_state(self._device)
        given = self._given_for(micro_batch, x.shape, digest(before))
        # A follower draws too, so that its generator goes on as it would have, but leaves x and the graph alone.
        source = x if given is None else torch.empty_like(x) if inplace else x.detach()
        self._drawing = True
        try:
            with MaskCapture() as draw:
                result = real(source, p, True, inplace)
        finally:
            self._drawing = False
        if micro_batch is not None:
            self.unseen |= not torch.equal(before, self._state)
            self._state = generator_state(self._device)
            self._note(micro_batch, draw.kept(x.shape), p, by_channel)
        return result if given is None else draw.apply(x, given, p, inplace)

    def _given_for(self, micro_batch: MicroBatch | None, shape: torch.Size, state: int) -> torch.Tensor | None:
        """The leader's mask. Without a micro-batch this is a recomputation, which gets what the forward pass got."""
        if micro_batch is not None:
            self._given[state] = _leader_mask(*self._leader, len(micro_batch.digests), shape) if self._leader else None
            self.unmatched |= self._given[state] is None
        return self._given.get(state)

    def _note(self, micro_batch: MicroBatch, kept: torch.Tensor | None, p: float, by_channel: bool) -> None:
        if kept is None:
            self.unseen = True
            return
        bits = -math.log2(p**2 + (1 - p) ** 2) * (math.prod(kept.shape[:2]) if by_channel else kept.numel())
        micro_batch.digests.append(digest(kept) if bits >= UNIQUE_BITS else ~digest(kept))
        if self._keeps_masks:
            micro_batch.masks.append(kept)


def _outside_graphs(real: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would put the whole of nn.MultiheadAttention into its graph, with the dropout unseen."""
    in_eager = eager(real)

    def attention(*args: Any, **kwargs: Any) -> Any:
        drops = kwargs.get("training", True) and (args[10] if len(args) > 10 else kwargs["dropout_p"]) > 0
        return in_eager(*args, **kwargs) if drops else real(*args, **kwargs)

    return attention


def _open_attention(real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A fused kernel keeps its mask to itself, so attention with dropout is computed in the open."""

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **more: Any,
    ) -> torch.Tensor:
        if dropout_p == 0:
            return real(query, key, value, attn_mask, dropout_p, is_causal, **more)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
        weights = torch._scaled_dot_product_attention_math(query, key, value, attn_mask, 0.0, is_causal, **more)[1]
        if more.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return F.dropout(weights, dropout_p) @ value

    return attention

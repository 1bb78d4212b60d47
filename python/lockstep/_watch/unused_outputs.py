"""Kernels are free to leave anything at padded positions."""

from functools import partial
from typing import Any

import torch

from .._link.micro_batches import MicroBatch, leaves
from .._measure.held import fetched, is_gone
from .._measure.host import Tensors


def adopt_unused_rows(micro_batch: MicroBatch, output: Any, led: Tensors, places: torch.Tensor) -> None:
    """A follower records its leader's output for each token whose own gets no gradient, and so reaches no loss."""
    for name, tensor in leaves(output, ""):
        key = f"output/{name or 0}"
        own = micro_batch.tensors.get(key)
        if (
            own is not None
            and own.dim() == 3
            and tensor.requires_grad
            and key in led
            and led[key].shape[1:] == own.shape[1:]
        ):
            tensor.register_hook(partial(_adopt, own, led[key], places))


def _adopt(own: torch.Tensor, led: torch.Tensor, places: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if type(gradient) is torch.Tensor and gradient.shape == own.shape and not is_gone(led):
        with torch._C.DisableTorchFunction():
            samples, tokens = (~gradient.detach().any(-1)).cpu().nonzero().unbind(1)
            if len(samples) > 0:
                own[samples, tokens] = fetched(led, own.device)[places[samples], tokens].to(own.dtype)

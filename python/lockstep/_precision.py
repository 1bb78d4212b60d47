"""Finds the coarsest format that a step uses."""

from collections.abc import Iterable
from typing import Any

import torch

FORMATS = ("float64", "float32", "tf32", "float16", "bfloat16")  # from the finest


def coarsest(formats: Iterable[str]) -> str:
    return max(formats, key=FORMATS.index, default=FORMATS[0])


def format_of(dtype: torch.dtype) -> str:
    """Integers do not round, and fewer than sixteen bits count as the coarsest that the judge knows."""
    name = str(dtype.to_real()).removeprefix("torch.")
    return name if name in FORMATS else FORMATS[-1 if dtype.is_floating_point else 0]


def formats_behind(loss: torch.Tensor) -> set[str]:
    """The graph knows the type of every result on the way, so it shows autocast and any cast of the model's own."""
    found = {format_of(loss.dtype)}
    convolves = False
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        found.update(format_of(result.dtype) for result in node._input_metadata)
        compiled = node.name() == "CompiledFunctionBackward"
        if compiled:
            found.update(format_of(saved.dtype) for saved in node.saved_tensors)
        convolves |= compiled or "Convolution" in node.name()
    if loss.is_cuda and "float32" in found and _uses_tf32(convolves):
        found.add("tf32")
    return found


def _uses_tf32(convolves: bool) -> bool:
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from 2.9 on, where the older flags raise once these have been set
        return bool(matmul.fp32_precision == "tf32" or (convolves and cudnn.conv.fp32_precision == "tf32"))
    return bool(matmul.allow_tf32 or (convolves and cudnn.allow_tf32))

"""Reads off the autograd graph how a step rounds."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

FORMATS = ("float64", "float32", "tf32", "float16", "bfloat16")  # from the finest
DECISIONS = re.compile("[Rr]elu|Threshold|Hard|Clamp|Abs|L1|Max|Min|Amax|Amin|Topk|Sort|Median|Margin|Grid")


def coarsest(formats: Iterable[str]) -> str:
    return max(formats, key=FORMATS.index, default=FORMATS[0])


def format_of(dtype: torch.dtype) -> str:
    """Integers do not round, and fewer than sixteen bits count as the coarsest that the judge knows."""
    name = str(dtype.to_real()).removeprefix("torch.")
    return name if name in FORMATS else FORMATS[-1 if dtype.is_floating_point else 0]


def nodes_behind(loss: torch.Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def decides(node: Any) -> bool:
    """Whether its derivative may jump. Nothing is known of a custom or compiled function's."""
    return isinstance(node, BackwardCFunction) or DECISIONS.search(node.name()) is not None


def formats_of(loss: torch.Tensor, nodes: set[Any]) -> set[str]:
    """The graph knows the type of every result on the way, so it shows autocast and any cast of the model's own."""
    compiled = [node for node in nodes if node.name() == "CompiledFunctionBackward"]
    found = {format_of(result.dtype) for node in nodes for result in node._input_metadata}
    found |= {format_of(saved.dtype) for node in compiled for saved in node.saved_tensors}
    convolves = bool(compiled) or any("Convolution" in node.name() for node in nodes)
    return found | {"tf32"} if loss.is_cuda and "float32" in found and _uses_tf32(convolves) else found


def _uses_tf32(convolves: bool) -> bool:
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from 2.9 on, where the older flags raise once these have been set
        return bool(matmul.fp32_precision == "tf32" or (convolves and cudnn.conv.fp32_precision == "tf32"))
    return bool(matmul.allow_tf32 or (convolves and cudnn.allow_tf32))

"""Reads off the autograd graph how a step rounds."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .._link.micro_batches import leaves
from .._torch.tf32 import allows_tf32

FORMATS = ("float64", "float32", "tf32", "float16", "bfloat16")  # from the finest
DECISIONS = re.compile("[Rr]elu|Threshold|Hard|Clamp|Abs|L1|Max|Min|Amax|Amin|Topk|Sort|Median|Margin|Grid")
CUDNN_RNN = "CudnnRnnBackward0"
CUDNN_RNN_RELU = 0  # of cudnnRNNMode_t


def coarsest(formats: Iterable[str]) -> str:
    return max(formats, key=FORMATS.index, default=FORMATS[0])


def format_of(dtype: torch.dtype) -> str:
    """Integers do not round, and fewer than sixteen bits count as the coarsest that the judge knows."""
    name = str(dtype.to_real()).removeprefix("torch.")
    return name if name in FORMATS else FORMATS[-1 if dtype.is_floating_point else 0]


def narrow_formats(module: torch.nn.Module, output: Any) -> set[str]:
    """Those of 16 bits in a module that has just run, of which no graph may tell."""
    with torch._C.DisableTorchFunction():
        results = {each.dtype for _, each in leaves(output, "")}
        dtypes = results | {each.dtype for each in module.parameters()}
        cast = {each.device.type for each in module.parameters() if each.dtype == torch.float32} & {"cpu", "cuda"}
        for device in cast if torch.float64 not in results else ():
            dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    return {format_of(each) for each in dtypes & {torch.float16, torch.bfloat16}}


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
    if node.name() == CUDNN_RNN:
        return bool(node._saved_mode == CUDNN_RNN_RELU)
    return isinstance(node, BackwardCFunction) or DECISIONS.search(node.name()) is not None


def draws_unseen(node: Any) -> bool:
    """Between its recurrent layers cuDNN drops out with a generator of its own, and PyTorch's does not move."""
    return bool(
        node.name() == CUDNN_RNN and node._saved_train and node._saved_dropout > 0 and node._saved_num_layers > 1
    )


def formats_of(nodes: set[Any], on_cuda: bool) -> set[str]:
    """The graph knows the type of every result on the way, so it shows autocast and any cast of the model's own."""
    compiled = [node for node in nodes if node.name() == "CompiledFunctionBackward"]
    found = {format_of(result.dtype) for node in nodes for result in node._input_metadata}
    found |= {format_of(saved.dtype) for node in compiled for saved in node.saved_tensors}
    operators = ["matmul"] * on_cuda
    operators += ["conv"] * (on_cuda and (bool(compiled) or any("Convolution" in node.name() for node in nodes)))
    operators += ["rnn"] * any(node.name() == CUDNN_RNN for node in nodes)
    return found | {"tf32"} if "float32" in found and any(map(allows_tf32, operators)) else found

"""Whether CUDA's operators may round to TF32."""

from contextlib import ExitStack, suppress

import torch

CUDA_OPERATORS = ("matmul", "conv", "rnn")  # that may use TF32


def allows_tf32(operator: str) -> bool:
    """Each of CUDA_OPERATORS has a setting of its own from torch 2.9 on, and the older flags raise once they differ."""
    # Not through torch.backends.cudnn.rnn: that is also the name of a submodule, which can hide the setting.
    if (setting := getattr(torch._C, "_get_fp32_precision_getter", None)) is not None:
        return bool(setting("cuda", operator) == "tf32")
    return bool(torch.backends.cuda.matmul.allow_tf32 if operator == "matmul" else torch.backends.cudnn.allow_tf32)


def keep_tf32(undo: ExitStack) -> None:
    """Otherwise the candidate's setting would hold for the reference too."""
    if hasattr(torch._C, "_set_fp32_precision_setter"):
        for backend in ("cuda", "mkldnn"):
            for operator in ("matmul", "conv", "rnn"):
                own = torch._C._get_fp32_precision_getter(backend, operator)
                undo.callback(torch._C._set_fp32_precision_setter, backend, operator, own)
    with suppress(RuntimeError):  # the older flags cannot be read once they contradict the newer
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)

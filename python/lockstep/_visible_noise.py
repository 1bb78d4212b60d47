"""The two things that a recording changes about a training, so that its random numbers can be seen."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ._header import Header
from ._hooks import replace


def make_noise_visible(undo: ExitStack, device: torch.device, header: Header) -> None:
    header.sets_fallback_random = not inductor.fallback_random
    undo.enter_context(inductor.patch(fallback_random=True))
    if device.type != "cuda":
        return
    # Dynamo looks torch's functions up by name once, and must find the real ones.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    real = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        """A fused kernel keeps its dropout mask to itself."""
        if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return real(*args, **kwargs)
        if not torch.compiler.is_compiling():
            header.opens_attention = True
        with sdpa_kernel(SDPBackend.MATH):
            return real(*args, **kwargs)

    replace(undo, F, "scaled_dot_product_attention", attention)

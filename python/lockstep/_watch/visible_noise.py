"""What a recording changes about a training, so that its random numbers can be seen and replaced."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._link.request import Request
from .._torch.inductor import note_graphs
from .._torch.patches import Patch
from .draws import Draws
from .inductor_draws import watch_inductors_draws


@dataclass
class StandIns:
    """Which of the kernels that ship have given way to others."""

    generator: bool
    attention: bool = False


def make_noise_visible(undo: ExitStack, draws: Draws, device: torch.device, request: Request | None) -> StandIns:
    """A run that is sure to be followed stays as it ships. Any other must take or share numbers through operators."""
    from torch._inductor import config as inductor  # no earlier, since that reads the variables that a script may set

    note_graphs(undo)
    stand_ins = StandIns(generator=request is None and not inductor.fallback_random)
    if request is not None and not request.follows:
        watch_inductors_draws(undo, draws)
        return stand_ins
    undo.enter_context(inductor.patch(fallback_random=True))
    if device.type != "cuda":
        return stand_ins
    # Dynamo looks torch's functions up by name once, and must find the real ones.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    real = Patch.ATTENTION.current

    def attention(*args: Any, **kwargs: Any) -> Any:
        """A fused kernel keeps its dropout mask to itself."""
        if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return real(*args, **kwargs)
        if not torch.compiler.is_compiling():
            stand_ins.attention = request is None
        with sdpa_kernel(SDPBackend.MATH):
            return real(*args, **kwargs)

    Patch.ATTENTION.apply(undo, attention)
    return stand_ins

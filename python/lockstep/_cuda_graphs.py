"""Nothing can be copied to the host while a CUDA graph is captured, and no hook runs when it is replayed."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from ._files import digest
from ._hooks import eager, replace
from ._sharding import own_part


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str) -> None:
    """To be called before the copy, which would fail with an error of CUDA's and spoil the capture."""
    if is_capturing():
        raise RuntimeError(
            f"cannot record {what} while a CUDA graph is being captured; capture the graph before lockstep.record and "
            "keep optimizer.step() out of it, or capture it after the last recorded step"
        )


class Captures:
    """For a run that gives the weights another dtype. A graph would go on reading their old memory."""

    def __init__(self, undo: ExitStack) -> None:
        self._captured = False
        begin = torch.cuda.CUDAGraph.capture_begin

        def note_and_begin(*args: Any, **kwargs: Any) -> None:
            self._captured = True
            begin(*args, **kwargs)

        replace(undo, torch.cuda.CUDAGraph, "capture_begin", note_and_begin)
        for owner in (torch.cuda, torch.cuda.graphs):
            replace(undo, owner, "make_graphed_callables", lambda callables, *_, **__: callables)

    def refuse_rebinding(self) -> None:
        if self._captured:
            raise RuntimeError(
                "cannot give the weights another dtype once a CUDA graph is captured; graph the model with "
                "torch.cuda.make_graphed_callables"
            )


def around_replays(undo: ExitStack, scope: Callable[[], AbstractContextManager[None]]) -> None:
    real = torch.cuda.CUDAGraph.replay

    @eager
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        with scope():
            real(graph)

    replace(undo, torch.cuda.CUDAGraph, "replay", replay)


def fingerprint(parameters: Iterable[torch.Tensor]) -> list[int]:
    """A replay does not count up the version of a tensor that it writes to, so only the values can show an update."""
    return [
        digest(own_part(each).detach().sum(dtype=torch.promote_types(each.dtype, torch.float32))) for each in parameters
    ]

"""Nothing can be copied to the host while a CUDA graph is captured, and no hook runs when it is replayed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from .hooks import eager
from .patches import Patch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str) -> None:
    """To be called before the copy, which would fail with an error of CUDA's and spoil the capture."""
    if is_capturing():
        raise RuntimeError(
            f"cannot record {what} while a CUDA graph is being captured; capture the graph before lockstep.record and "
            "keep optimizer.step() out of it, or capture it after the last recorded step"
        )


def without_graphed_callables(undo: ExitStack, asked: Callable[[], None]) -> None:
    def as_they_are(callables: Any, *_: Any, **__: Any) -> Any:
        asked()
        return callables

    for patch in (Patch.GRAPHED_CALLABLES, Patch.GRAPHED_CALLABLES_WITHIN):
        patch.apply(undo, as_they_are)


class Captures:
    """For a run that gives the weights another dtype. A graph would go on reading their old memory."""

    def __init__(self, undo: ExitStack) -> None:
        self._captured = False
        begin = Patch.GRAPH_CAPTURE.current

        def note_and_begin(*args: Any, **kwargs: Any) -> None:
            self._captured = True
            begin(*args, **kwargs)

        Patch.GRAPH_CAPTURE.apply(undo, note_and_begin)
        without_graphed_callables(undo, lambda: None)

    def refuse_rebinding(self) -> None:
        if self._captured:
            raise RuntimeError(
                "cannot give the weights another dtype once a CUDA graph is captured; graph the model with "
                "torch.cuda.make_graphed_callables"
            )


def around_replays(undo: ExitStack, scope: Callable[[], AbstractContextManager[None]]) -> None:
    real = Patch.GRAPH_REPLAY.current

    @eager
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        with scope():
            real(graph)

    Patch.GRAPH_REPLAY.apply(undo, replay)

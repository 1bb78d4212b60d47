"""Answers the program's requests in a `diff_call`, and holds the tensors while it has them measured."""

import itertools
import json
import os
import socket
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._link.server import Server
from .._measure.host import Tensors, keep_in_place
from .arguments import Arguments
from .derived import Example
from .pair import Pair
from .side import Refusal, Side, forget_gradients
from .stopwatch import Stopwatch
from .trials import Trial, Trials, inputs_of


class Answers:
    def __init__(
        self,
        undo: ExitStack,
        plain: Callable[..., Any],
        fast: Callable[..., Any],
        given: list[tuple[Any, ...]],
        precision: str | None,
        derives: bool,
    ) -> None:
        keep_in_place(undo, 2)
        undo.callback(forget_gradients)
        examples = [Example(Arguments.of(each, plain)) for each in given]
        others = [each for each in tree_leaves(given) if not isinstance(each, torch.Tensor)]
        sides = Side("reference", plain, others), Side("candidate", fast, others)
        pair = Pair(undo, *sides, examples[0].with_values(1), precision)
        self._trials = Trials(pair, list(inputs_of(examples, derives, bool(pair.weights.trained))))
        unvaried = {name for each in examples for name in each.unvaried() if not (derives and name in each.weights)}
        self._unvaried = sorted(unvaried) + pair.constant_weights(derives)
        self._unshortened = [[at, axis] for at, each in enumerate(examples) for axis in each.unshortened() if derives]
        tensors = [*examples[0].arguments.tensors.values(), *sides[1].held()]
        self._device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
        self._held: dict[int, torch.Tensor] = {}
        self._numbers = itertools.count()

    def arguments_of(self, place: int, draw: int) -> tuple[Any, ...]:
        return self._trials.inputs[place].arguments(draw).copies().to_pass()

    def serve(self, channel: socket.socket, room: str) -> None:
        with Server(room, lambda number: self._held[number], self._device) as server, channel.makefile("rw") as lines:
            while True:
                with torch.no_grad(), torch._C._DisableAutocast():
                    server.serve_until(channel)
                if not (line := lines.readline()):
                    return
                self._held.clear()
                server.forget()
                try:
                    answer = self._answer(json.loads(line))
                except Refusal as refusal:
                    answer = {"refused": refusal.role, "error": _traceback_of(refusal.__cause__ or refusal)}
                print(json.dumps(answer), file=lines, flush=True)

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        trials, pair = self._trials, self._trials.pair
        match request["do"]:
            case "begin":
                pair.adopts_state = request["adopts_state"]
                return {
                    "inputs": [[each.number, each.derivation.kind, each.derivation.words] for each in trials.inputs],
                    "has_layers": pair.plain.state is not None and pair.fast.state is not None,
                    "apart": pair.apart + pair.state.apart,
                    "unvaried": self._unvaried,
                    "unshortened": self._unshortened,
                    "with_gradients": torch.is_grad_enabled(),
                    "torch": str(torch.__version__),
                    "threads": str(torch.get_num_threads()),
                    "gpu": torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "",
                }
            case "time":
                return Stopwatch(trials).race()
            case "pooled":
                return self._hold(trials.pooled(request["input"], request["draw"]))
            case "layers":
                return self._hold(trials.by_layers(request["input"], request["draw"], request["reach"]))
        return self._hold(trials.whole(request["input"], request["draw"], request["do"] == "jittered"))

    def _hold(self, trial: Trial) -> dict[str, Any]:
        return trial.facts | {"records": [self._places(each) for each in trial.records()]}

    def _places(self, record: Tensors) -> list[list[Any]]:
        """For each tensor its key, shape and dtype, and its number or, if it is a mere number itself, its values."""
        places = []
        for key, tensor in record.items():
            place: int | list[float]
            if tensor.numel() <= 1 and tensor.isfinite().all():
                place = tensor.double().flatten().tolist()
            else:
                self._held[place := next(self._numbers)] = tensor.contiguous()
            places.append([key, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), place])
        return places


def _traceback_of(error: BaseException) -> str:
    """Without the frames of lockstep."""
    told = traceback.TracebackException.from_exception(error)
    told.stack[:] = [
        each for each in told.stack if not each.filename.startswith(os.path.dirname(os.path.dirname(__file__)))
    ]
    return "".join(told.format(chain=False))

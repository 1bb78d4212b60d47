"""What lockstep asks of one run of a training. harness/core/diff/runner.cpp is the other end."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._measure.host import drawn_like

MEASURED = ("output/", "loss", "grad/", "grad_norm", "buffer/", "eval/")  # all that a probe is asked for
STATE = ("param/", "buffer/", "optim/", "ema/")
SECONDS_TO_BE_KILLED = 20


class Finished(BaseException):
    """Ends a function that has taken its steps. A loop's `except Exception` lets it pass."""


@dataclass(frozen=True)
class Request:
    float64: bool
    cuts: bool
    probe: int  # from 1, which seeds the jitter
    jitter: float
    lowered: bool  # to the leader's format
    reach: float
    rounded: bool  # whether it moves what it has rounded early, and its peer has not
    emulated: bool  # it rounds as the leader's format would, and keeps its dtypes
    fp8: bool  # it rounds the operands of the products that the leader has in FP8
    caller: int | None  # the process that has called the training as a function
    done: str | None  # the file that has lockstep kill the command
    eager: bool = False  # the leader goes without torch.compile
    trace: str = ""
    follow: str | None = None
    twin: str | None = None  # this leader's default run
    peer: str | None = None  # the other side's trace, if that is not the one followed
    looks_ahead: bool = False
    steps: int | None = None
    seed: int | None = None
    strict: bool = False
    discovers: bool = False
    named: str = ""  # the file that has lockstep start again without discovery
    timing: str | None = None  # the file for the times, in place of a trace
    judged: int = 0
    beat: str | None = None  # the file that grows with each update
    switched_off: Sequence[str] = ()  # of PyTorch's own speed-ups
    by_hand: bool = False  # the loop has no optimizer
    finds_by_hand: str = ""  # the file that has lockstep start again with that
    warm_up: int = 0  # so many backward passes come before the training
    adopts_inputs: bool = False  # the reference trains on the candidate's samples
    adopts_state: bool = False  # and starts from its state
    room: str | None = None  # the folder through which it takes turns with other runs
    hold_from: int = 0  # a leader with so many bytes a step stays alive, and holds its large tensors
    # For a long run, which records only its windows:
    until: int = 0
    windows: Sequence[dict[str, Any]] = ()  # each has its own start, steps, trace, follow, twin and peer
    start: int | None = None
    pulses: str = ""  # the folder for what it notes of every step
    led_pulses: str | None = None
    doubles: bool = False  # it has cuts, and stands for the default run too
    wanders: bool = False  # its weights are pushed off their course between the windows

    @staticmethod
    def parse(fields: dict[str, Any], in_process: bool) -> "Request":
        known = {
            name: value for name, value in (fields | fields["variation"]).items() if name in Request.__match_args__
        }
        return Request(**known, caller=os.getpid() if in_process else None)

    @property
    def in_process(self) -> bool:
        """Not so in a rank that the function has forked."""
        return self.caller == os.getpid()

    @property
    def altered(self) -> bool:
        return self.float64 or self.cuts_only or self.probe > 0

    @property
    def cuts_only(self) -> bool:
        return self.cuts and not self.doubles

    @property
    def is_graphless(self) -> bool:
        """The replay of a CUDA graph shows no cuts, so a leader's come from a run without graphs."""
        return self.cuts_only and not self.follows

    @property
    def switches(self) -> list[str]:
        """All that are off in this run."""
        return [
            *self.switched_off,
            *["cuda-graphs"] * self.is_graphless,
            *["compile"] * (self.eager and not self.follows),
        ]

    @property
    def is_long(self) -> bool:
        return self.until > 0

    @property
    def follows(self) -> bool:
        return self.follow is not None or self.led_pulses is not None

    def by_window(self) -> list["Request"]:
        return [replace(self, **window) for window in self.windows] if self.is_long else [self]

    def keeps(self, key: str, led: torch.Tensor | None) -> bool:
        """Whether a follower is asked for this tensor. Of the state, the layers' check judges the buffers, and
        whatever has 16 bits."""
        if self.cuts_only and key.startswith(STATE) and not key.startswith("buffer/"):
            return not (self.lowered or self.emulated) and led is not None and led.element_size() == 2
        own = key.split("/", 2)[2] if key.startswith("replica/") else key
        return not self.probe or own.startswith(MEASURED)

    def move(self, weights: Mapping[str, torch.Tensor], step: int, least: float = 0) -> None:
        """Moves each element at random by up to a share of itself, as rounding might have. A whole number in a buffer
        was never rounded, and may be a size or a count."""
        generator, jitter = torch.Generator().manual_seed(step * 1000 + self.probe), max(self.jitter, least)
        with torch._C.DisableTorchFunction():
            for key, tensor in weights.items() if jitter else ():
                if tensor.is_floating_point() and not tensor.is_sparse:
                    dtype = torch.promote_types(tensor.dtype, torch.float32)
                    draws = drawn_like(tensor, partial(torch.rand, generator=generator, dtype=dtype, device="cpu"))
                    shares = draws.mul_(2).sub_(1).mul_(jitter if key.startswith("param/") else self.jitter)
                    tensor.mul_((shares if key.startswith("param/") else shares * (tensor != tensor.round())).add_(1))

    def leave(self, tells: bool = True) -> NoReturn:
        """The run must not go on to evaluate its weights, or to save them over the user's."""
        if self.in_process:
            raise Finished
        sys.stdout.flush()
        sys.stderr.flush()
        if self.done is not None:
            if tells:
                Path(self.done).touch()
            time.sleep(SECONDS_TO_BE_KILLED)  # so that its shell does not start the next command meanwhile
        os._exit(0)

"""Ways to have a contestant train some steps, and learn the seconds that they took."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import models
import torch
from torch import distributed, multiprocessing

Timer = Callable[[int], float]


def in_python(step: models.Step, device: str) -> Timer:
    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def timer(steps: int) -> float:
        began = now()
        for _ in range(steps):
            step()
        return now() - began

    return timer


MakeStep = Callable[[models.Start, int, int], models.Step]  # from the start, the rank and their number


def serve_rank(pipe: Connection, trace: Path, make_step: MakeStep, device: str, rank: int, ranks: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "gloo"
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
    distributed.init_process_group(backend, f"file://{trace}/ranks", rank=rank, world_size=ranks)
    timer = in_python(make_step(models.Start(trace, device), rank, ranks), device)
    with contextlib.suppress(EOFError):  # the race is over
        while True:
            pipe.send(timer(pipe.recv()))


def on_ranks(trace: Path, make_step: MakeStep, device: str, ranks: int) -> Timer:
    context = multiprocessing.get_context("spawn")
    pipes = []
    for rank in range(ranks):
        near, far = context.Pipe()
        context.Process(target=serve_rank, args=(far, trace, make_step, device, rank, ranks), daemon=True).start()
        pipes.append(near)

    def timer(steps: int) -> float:
        for pipe in pipes:
            pipe.send(steps)
        return max(float(pipe.recv()) for pipe in pipes)

    return timer


class Cpp:
    """The program lockstep_peers, which trains lockstep's cases and the bare loops."""

    def __init__(self, program: Path, size: str, device: str) -> None:
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.settings = f"{size} {device}"

    def timer(self, case: str, members: int, replicas: int = 0) -> Timer:
        return lambda steps: float(self._ask(case, members, replicas, steps))

    def memory(self, case: str, replicas: int) -> list[int]:
        """The bytes that a rank holds between steps, and at its peak."""
        return [int(word) for word in self._ask(case, 0, replicas, 0).split()]

    def _ask(self, case: str, members: int, replicas: int, steps: int) -> str:
        assert self.process.stdin and self.process.stdout
        print(case, members, replicas, self.settings, steps, file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

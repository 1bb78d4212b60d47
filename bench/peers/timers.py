"""Ways to have a contestant train some steps, and learn the seconds that they took."""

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


def serve_rank(pipe: Connection, trace: Path, scenario: str, full: bool, device: str, rank: int, ranks: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "gloo"
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
    distributed.init_process_group(backend, f"file://{trace}/ranks", rank=rank, world_size=ranks)
    timer = in_python(models.classifier(models.Start(trace, device), scenario, full, rank, ranks), device)
    while True:
        pipe.send(timer(pipe.recv()))


def under_ddp(trace: Path, scenario: str, full: bool, device: str, ranks: int) -> Timer:
    context = multiprocessing.get_context("spawn")
    pipes = []
    for rank in range(ranks):
        near, far = context.Pipe()
        context.Process(target=serve_rank, args=(far, trace, scenario, full, device, rank, ranks), daemon=True).start()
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

    def timer(self, case: str, members: int) -> Timer:
        def timer(steps: int) -> float:
            assert self.process.stdin and self.process.stdout
            print(case, members, self.settings, steps, file=self.process.stdin, flush=True)
            return float(self.process.stdout.readline())

        return timer

"""How long diff_call takes to judge a kernel of about a millisecond, on one thread and without its timing."""

from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F

import lockstep

ROWS, WIDTH = 1024, 1024


def plain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * weight


def fused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, (WIDTH,), weight)


if __name__ == "__main__":
    torch.set_num_threads(1)
    example = torch.randn(ROWS, WIDTH, requires_grad=True), torch.randn(WIDTH, requires_grad=True)
    seconds = []
    for _ in range(9):
        began = perf_counter()
        lockstep.diff_call(plain, fused, example, speed=False).assert_equivalent()
        seconds.append(perf_counter() - began)
    speed = lockstep.diff_call(plain, fused, example).to_dict()["speed"]
    print(f"the kernel takes {1e3 / speed['samples_per_second']:.2f} ms, forward and backward")
    print(f"the first verdict takes {seconds[0]:.2f} s, and the median one {median(seconds):.2f} s")

"""Times `lockstep compare` beside loading both traces and calling assert_close.

compare_speed.py PROGRAM [GIGABYTES]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import lockstep

WIDTH = 1024
LAYERS = 6


def write_trace(folder: Path, gigabytes: float, micro_batches: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    steps = round(gigabytes * 1e9 / (4 * 4 * LAYERS * WIDTH**2))  # a weight, its gradient and two moments
    with lockstep.record(model, optimizer, folder, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            for x in torch.randn(32, WIDTH).chunk(micro_batches):
                ((model(x) - x).square().mean() / micro_batches).backward()
            optimizer.step()


def seconds_of_assert_close(plain: Path, fast: Path) -> float:
    began = time.perf_counter()
    for file in sorted(plain.glob("*.safetensors")):
        expected, actual = load_file(file), load_file(fast / file.name)
        for key, tensor in expected.items():
            if key in actual and not key.startswith("piece/"):
                # Wide enough that it never stops to describe a mismatch.
                torch.testing.assert_close(actual[key], tensor, rtol=1e-2, atol=1e-2)
    return time.perf_counter() - began


def main(program: str, gigabytes: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        plain, fast = Path(name, "plain"), Path(name, "fast")
        write_trace(plain, gigabytes, 1)
        write_trace(fast, gigabytes, 2)
        ours, theirs = [], []
        for _ in range(7):
            done = subprocess.run([program, "compare", plain, fast, "--json", "-"], capture_output=True, check=True)
            result = json.loads(done.stdout)["cases"][0]
            ours.append(result["seconds"]["total"])
            theirs.append(seconds_of_assert_close(plain, fast))
    ratios = sorted(other / own for own, other in zip(ours, theirs, strict=True))
    print(
        f"{result['verdict']} in {statistics.median(ours):.3f} s; assert_close takes {statistics.median(theirs):.3f} s"
    )
    print(f"{statistics.median(ratios):.1f} times as fast ({ratios[0]:.1f} to {ratios[-1]:.1f})")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]) if len(sys.argv) > 2 else 1)

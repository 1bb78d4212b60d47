"""Holds the reductions of a training's process to the core's own loops, on random tensors."""

import json
import math
import random
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from support import PROGRAM

from lockstep._link.server import Server
from lockstep._measure import held

PRINTER = Path(PROGRAM).resolve().parent / "tests/held_sums"
ODD = (math.nan, math.inf, -math.inf, 0.0)


def tensors_for(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shape = choose.choice([(700,), (37, 29), (5, 3, 70), (2, 3, 9, 11), (3, 300)])
    dtype = choose.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16])

    def near(values, share):
        return values + choose.choice([0, share, share]) * torch.randn(shape) * (torch.rand(shape) < choose.random())

    start, step = torch.randn(shape, dtype=torch.float64), 1e-2 * torch.randn(shape, dtype=torch.float64)
    tensors = {"before/reference/param/w": start, "before/candidate/param/w": near(start, 1e-5)}
    after = {"param/w": start + step, "grad/w": torch.randn(shape), "optim/w/exp_avg": torch.randn(shape)}
    for key, values in after.items():
        tensors |= {f"after/reference/{key}": values, f"after/candidate/{key}": near(values, 3e-3)}
    tensors |= {"own": near(start + step, 1e-3), "candidate": near(start + step, 2e-3)}
    tensors = {key: each.to(dtype, copy=True) for key, each in tensors.items()}
    tensors["truth"] = (start + step).to(choose.choice([torch.float64, torch.float32]))
    for tensor in tensors.values() if seed % 3 == 0 else ():
        for _ in range(choose.randrange(4)):
            tensor.view(-1)[choose.randrange(6) * 97] = choose.choice(ODD)
    return tensors, dtype


def printed(folder, tensors, device):
    """Two holders share the tensors. Those with equal bits are one, as they are for a follower."""
    values = [each.to(device) for each in tensors.values()]
    rooms = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    places = {}
    for key, tensor in tensors.items():
        number = next(
            (at for at, each in enumerate(tensors.values()) if each.dtype == tensor.dtype and each.equal(tensor)), None
        )
        number = list(tensors).index(key) if number is None else number
        places[key] = str(rooms[number % 2]), number
    save_file(tensors, folder / "tensors", {"held": json.dumps(places)})
    done = threading.Event()

    def serve(server):
        while not done.is_set():
            server.serve(0.01)

    threads = [
        threading.Thread(target=serve, daemon=True, args=[Server(str(room), values.__getitem__, device)])
        for room in rooms
    ]
    with mock.patch.multiple(held, PIECE_ON_HOST=256, PIECE_ON_DEVICE=256):
        for thread in threads:
            thread.start()
        ran = subprocess.run([PRINTER, folder / "tensors"], capture_output=True, text=True)
        done.set()
        for thread in threads:
            thread.join()
    assert ran.returncode == 0, ran.stdout
    return [
        (name, list(map(float, rest.split()))) for name, rest in (line.split(":") for line in ran.stdout.splitlines())
    ]


def check_reductions(folder, seed, device):
    tensors, dtype = tensors_for(seed)
    lines = printed(folder, tensors, device)
    assert len(lines) > 100
    for (name, expected), (other, found) in zip(lines[: len(lines) // 2], lines[len(lines) // 2 :], strict=True):
        assert name == other
        # The movement of narrow weights is summed in float32 by both. A product's sum may cancel.
        share = 0 if "counts" in name else 1e-5 if "movement" in name and dtype != torch.float64 else 1e-11
        least = (
            share * math.sqrt(abs(expected[0] * expected[2])) if "sums" in name and math.isfinite(expected[2]) else 0
        )
        for one, two in zip(expected, found, strict=True):
            assert (
                math.isclose(one, two, rel_tol=share, abs_tol=least) or math.isnan(one + two) and str(one) == str(two)
            ), (name, expected, found)

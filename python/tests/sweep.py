"""Judges many free-running pairs: sweep.py [SEEDS].

It fails on any false alarm, or if over 1% of the shallow float32 pairs or of the planted faults get a wrong answer.
"""

import contextlib
import io
import itertools
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from support import OPTIMIZERS, ScaleGradients, ScaleRate, ScaleUpdate, Training, compare, outcome

SHALLOW = ("tanh", "relu", "batch-norm", "conv", "attention")
FORMATS = {
    "float64": ({"dtype": torch.float64}, {}),
    "float32": ({}, {}),
    "bfloat16": ({}, {"autocast": torch.bfloat16}),
    "float16": ({}, {"autocast": torch.float16, "loss_scale": 1024.0}),
}
FAULTS = {
    "gradient-scale": lambda step, seed: ScaleGradients(step, 1.001, slice(None) if seed % 2 else slice(-2, -1)),
    "update-scale": lambda step, seed: ScaleUpdate(step, 1.001),
    "learning-rate": lambda step, seed: ScaleRate(step, 1.001),
}


def judge(plain, **changes):
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        plain.record(Path(name, "plain"))
        replace(plain, reordered=True, **changes).record(Path(name, "fast"))
        return outcome(compare(Path(name)))


def correct_pairs(seeds):
    for seed, model, optimizer, name in itertools.product(range(seeds), (*SHALLOW, "deep"), OPTIMIZERS, FORMATS):
        both, fast = FORMATS[name]
        deep = model == "deep"
        plain = Training(model, optimizer, seed=seed, steps=30 if deep else 5, clip=0.5 if seed % 2 else None, **both)
        yield f"{'deep' if deep else 'shallow'} {name}", plain, judge(plain, fused=optimizer == "adamw", **fast)


def planted_faults(seeds):
    for seed, model, optimizer, cause in itertools.product(range(seeds), SHALLOW, ("sgd", "momentum", "adam"), FAULTS):
        plain, step = Training(model, optimizer, seed=seed), (seed + len(model)) % 5
        yield f"{cause} at step {step}", plain, judge(plain, fault=FAULTS[cause](step, seed))


def main(seeds):
    torch.set_num_threads(1)
    tallies = defaultdict(Counter)
    for group, plain, found in correct_pairs(seeds):
        verdict = "pass" if found == "pass" else "inconclusive" if found.startswith("inconclusive") else "diverged"
        tallies[group][verdict] += 1
        if verdict == "diverged" or (verdict != "pass" and group.startswith("shallow")):
            print(f"{group}, {plain.model}, {plain.optimizer}, seed {plain.seed}: {found.splitlines()[0]}")
    for expected, plain, found in planted_faults(seeds):
        tallies["faults of 0.1%"]["pass" if found == expected else "missed"] += 1
        if found != expected:
            print(f"{plain.model}, {plain.optimizer}, seed {plain.seed}: {found}, and not {expected}")
    for group, tally in tallies.items():
        print(f"{group}: {dict(tally)}")
    sharp = [tallies["shallow float32"], tallies["faults of 0.1%"]]
    return any(tally["diverged"] for tally in tallies.values()) or any(t["pass"] < 0.99 * t.total() for t in sharp)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 4))

"""Judges correct speed-ups of models from other libraries: sweep_layers.py [SEEDS [FIRST_SEED [GLOB]]].

The pretrained models are downloaded, and run on the first seed only. It fails on any false alarm, or if over 1% of the
runs do not pass.
"""

import sys
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial

import torch
from libraries import (
    IMAGE_MODELS,
    LANGUAGE_MODELS,
    PRETRAINED,
    Images,
    Text,
    channels_last,
    language_model,
    sentences_for,
)
from reruns import rerun
from support import outcome, todays

SPEED_UPS = {
    "float32": {},
    "float32-accumulated": {"micro_batches": 2},
    "bfloat16": {"autocast": torch.bfloat16},
    "bfloat16-accumulated": {"autocast": torch.bfloat16, "micro_batches": 2},
    "float16": {"autocast": torch.float16, "loss_scale": 1024.0},
}


def pairs(seeds):
    for seed in seeds:
        settings = {"seed": seed, "noise_seed": seed, "steps": 3, "batch": 8, "clip": 1.0 if seed % 2 else None}
        for name, changes in SPEED_UPS.items():
            for model in LANGUAGE_MODELS:
                plain = Text(partial(language_model, model), "adamw", **settings)
                yield f"{model}/{name}", plain, replace(plain, model=partial(language_model, model, "sdpa"), **changes)
            for model, build in IMAGE_MODELS.items() if name != "float16" else ():  # a CPU takes minutes over those
                plain = Images(build, "momentum", **settings | {"batch": 16})
                yield f"{model}/{name}", plain, replace(plain, wrap=channels_last, **changes)


def pretrained_pairs(glob):
    for model in PRETRAINED:
        for name in ("float32", "bfloat16"):
            if fnmatch(f"{model}/{name}", glob):
                plain = Text(partial(language_model, model), "sgd", steps=1, batch=4, sentences=sentences_for(model))
                yield (
                    f"{model}/{name}",
                    plain,
                    replace(plain, model=partial(language_model, model, "sdpa"), **SPEED_UPS[name]),
                )


def main(seeds=2, first=0, glob="*"):
    torch.set_num_threads(1)
    tally = Counter()
    for name, plain, fast in todays(
        [
            *pairs(range(int(first), int(first) + int(seeds))),
            *pretrained_pairs(glob if int(first) == 0 else ""),
        ]
    ):
        if not fnmatch(name, glob):
            continue
        result = rerun(plain, fast)
        tally["pass" if outcome(result) == "pass" else result["verdict"]] += 1
        layers = result["checks"][-1] if result["checks"] else {}
        figures = f"working resolution {result.get('working_resolution', 0):.2g}"
        figures += f", allowance used {layers.get('allowance_used', 0):.2f}"
        remarks = [
            *result.get("cause", {}).get("evidence", []),
            result.get("first", {}).get("tensor", ""),
            layers.get("reason", ""),
        ]
        print(f"{name}, seed {plain.seed}: {outcome(result)}, {figures}", *filter(None, remarks), flush=True)
    print(dict(tally))
    return tally["diverged"] > 0 or tally["pass"] < 0.99 * tally.total()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Judges the architectures of transformers and timm under bfloat16: sweep_architectures.py [GLOB...].

Each is judged as it is, and with an error of 5% in a random layer, in a random pass. Ten are also compiled. It fails on
any false alarm, if over 5% of the correct eager runs do not pass, or if over 5% of the errors are not located.
"""

import math
import random
import sys
from fnmatch import fnmatch
from functools import partial

import torch
from architectures import ARCHITECTURES, build, loss_of
from support import outcome, todays
from torch import nn

import lockstep

COMPILED = ["llama", "qwen3", "gemma2", "phi", "gpt2", "opt", "bert", "test_vit", "test_convnext", "test_resnet"]
ERROR = 0.05
STEPS = 2


def train(name, fast, change=lambda model: model):
    torch.manual_seed(0)
    model = build(name, fast).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model, generator = change(model), torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=fast):
            loss = loss_of(name, model, generator)
        loss.backward()
        optimizer.step()


def layers_of(name):
    """The products and convolutions through which a gradient flows in the first step."""
    model, found = build(name, fast=True).train(), []

    def note(path, module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: found.append(path) if gradient.any() else None)

    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D":
            module.register_forward_hook(partial(note, path))
    loss_of(name, model, torch.Generator()).backward()
    return found


def spoilt(tensor):
    return tensor + ERROR * tensor.roll(1, 1 if tensor.dim() == 4 else -1) if tensor.dtype == torch.bfloat16 else tensor


def plant(layer, backward, model):
    """The error is in the layer's own result, as if its kernel were wrong, or in the gradient that it gets."""

    def in_gradient(module, inputs, output):
        output = output.clone()
        output.register_hook(spoilt)
        return output

    def in_result(module, inputs, output):
        return output + (spoilt(output) - output).detach()

    model.get_submodule(layer).register_forward_hook(in_gradient if backward else in_result)
    return model


def judged(name, **changes):
    return lockstep.diff(partial(train, name, False), partial(train, name, True, **changes), STEPS, False).to_dict()


def verdict_of(label, result):
    where = result.get("first", {}).get("tensor", "")
    print(f"{label}: {outcome(result)} {result.get('working_resolution', 0):.2g} {where}", flush=True)
    return "pass" if outcome(result) == "pass" else result["verdict"]


def main(globs):
    torch.set_num_threads(1)
    eager, compiled, located = [], [], []
    for name in todays([each for each in ARCHITECTURES if any(fnmatch(each, glob) for glob in globs)]):
        eager.append(verdict_of(name, judged(name)))
        if name in COMPILED:
            compiled.append(verdict_of(f"{name}, compiled", judged(name, change=torch.compile)))
        choice = random.Random(name)
        torch.manual_seed(0)
        layer, backward = choice.choice(layers_of(name)), choice.random() < 0.5
        result = judged(name, change=partial(plant, layer, backward))
        named = result.get("first", {}).get("layer")
        located.append(named == layer)
        print(
            f"  planted in {layer}, {'backward' if backward else 'forward'}: {outcome(result)} in {named}", flush=True
        )
    for kind, verdicts in (("eager", eager), ("compiled", compiled)):
        print(f"{verdicts.count('pass')} of {len(verdicts)} {kind} runs pass")
    print(f"{sum(located)} of {len(located)} errors are located")
    alarms = set(eager + compiled) - {"pass", "inconclusive"}
    return (
        bool(alarms)
        or len(eager) - eager.count("pass") > math.ceil(0.05 * len(eager))
        or sum(located) < 0.95 * len(located)
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))

"""Judges the architectures of transformers and timm under bfloat16: sweep_architectures.py [--compiled] [GLOB...].

Each is judged as it is, and with an error of 5% in a random layer, in a random pass. It fails on any false alarm, if
over 5% of the correct runs do not pass, or if over 5% of the errors are not located. With --compiled, it takes those
that are quick to compile, and a pass counts only within 1.5 times the eager resolution, which 10% may miss.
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

COMPILED = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "gpt2", "gpt_neox", "gptj", "opt"),
    *("bloom", "falcon", "stablelm", "starcoder2", "olmo", "olmo2", "granite", "cohere", "bert", "distilbert"),
    *("albert", "modernbert", "t5", "test_vit", "test_vit3", "test_convnext", "test_resnet", "test_efficientnet"),
]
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


class SpoiltGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return spoilt(gradient)


def plant(layer, backward, model):
    """The error is in the layer's own result, as if its kernel were wrong, or in the gradient that it gets."""

    def in_gradient(module, inputs, output):
        return SpoiltGradient.apply(output)

    def in_result(module, inputs, output):
        return output + (spoilt(output) - output).detach()

    model.get_submodule(layer).register_forward_hook(in_gradient if backward else in_result)
    return model


def judged(name, *changes):
    def change(model):
        for each in changes:
            model = each(model)
        return model

    return lockstep.diff(partial(train, name, False), partial(train, name, True, change), STEPS, False).to_dict()


def resolution_of(label, result):
    """Infinite if it is inconclusive, and NaN for an alarm."""
    where = result.get("first", {}).get("tensor", "")
    print(f"{label}: {outcome(result)} {result.get('working_resolution', 0):.2g} {where}", flush=True)
    if outcome(result) == "pass":
        return result["working_resolution"]
    return math.inf if result["verdict"] == "inconclusive" else math.nan


def is_located(name, *changes):
    choice = random.Random(name)
    torch.manual_seed(0)
    layer, backward = choice.choice(layers_of(name)), choice.random() < 0.5
    result = judged(name, partial(plant, layer, backward), *changes)
    named = result.get("first", {}).get("layer")
    print(f"  planted in {layer}, {'backward' if backward else 'forward'}: {outcome(result)} in {named}", flush=True)
    return named == layer


def main(globs, compiles):
    torch.set_num_threads(1)
    passed, located, alarms = [], [], 0
    names = [each for each in (COMPILED if compiles else ARCHITECTURES) if any(fnmatch(each, glob) for glob in globs)]
    for name in todays(names):
        eager = resolution_of(name, judged(name))
        compiled = resolution_of(f"{name}, compiled", judged(name, torch.compile)) if compiles else eager
        passed.append(compiled < 1.5 * eager)
        alarms += math.isnan(eager + compiled)
        located.append(is_located(name, *[torch.compile] * compiles))
    print(f"{sum(passed)} of {len(passed)} runs pass")
    print(f"{sum(located)} of {len(located)} errors are located")
    may_miss = math.ceil((0.1 if compiles else 0.05) * len(passed))
    return alarms > 0 or passed.count(False) > may_miss or sum(located) < 0.95 * len(located)


if __name__ == "__main__":
    sys.exit(main([each for each in sys.argv[1:] if each != "--compiled"] or ["*"], "--compiled" in sys.argv))

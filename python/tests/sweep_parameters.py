"""Holds a pass to its word: sweep_parameters.py [ARCHITECTURE...].

An error of the stated working resolution is planted in each parameter's gradient in turn, under autocast alone. It is
a factor in every other parameter, and a change of direction in the rest. It fails unless each one diverges.
"""

import sys
from functools import partial

import torch
from architectures import build, loss_of
from support import outcome, todays, unjudged
from sweep_architectures import judged

USUAL = ["llama+lora", "mixtral", "gpt2", "t5", "test_nfnet"]


def trained_in(name):
    model = build(name, fast=True).train()
    loss_of(name, model, torch.Generator()).backward()
    return [key for key, each in model.named_parameters() if each.grad is not None]


def plant(key, error, turns, model):
    def spoil(gradient):
        if torch.get_default_dtype() == torch.float64:
            return gradient
        other = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(0)) if turns else gradient
        return gradient + error * other * (gradient.norm() / other.norm()).nan_to_num()

    model.get_parameter(key).register_hook(spoil)
    return model


def main(names):
    torch.set_num_threads(1)
    caught = []
    for name in names:
        correct = judged(name)
        assert outcome(correct) == "pass", outcome(correct)
        error = correct["working_resolution"]
        keys = [key for key in trained_in(name) if f"grad/{key}" not in unjudged(correct, "cancels")]
        for place, key in enumerate(keys):
            result = judged(name, partial(plant, key, error, place % 2))
            caught.append(result["verdict"] == "diverged")
            print(f"{name}, {error:.2g} in {key}: {outcome(result)}", flush=True)
    print(f"{sum(caught)} of {len(caught)} errors are caught")
    return not all(caught)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or todays(USUAL)))

"""Judges architectures of transformers and timm under bfloat16 over 500 steps: sweep_long_runs.py [GLOB...].

Each learns a simple rule, with a warm-up, a cosine that ends at zero, and clipping. It fails unless all pass.
"""

import sys
from fnmatch import fnmatch
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from architectures import IMAGE_MODELS, VOCABULARY, build
from support import outcome, todays

import lockstep

STEPS = 500
NAMES = [
    *("llama", "qwen3", "gemma2", "phi", "gpt2", "gpt_neox", "opt", "falcon", "olmo2", "mixtral", "bloom", "cohere"),
    *("bert", "distilbert", "albert", "modernbert", "bart", "llama+lora", "test_resnet", "test_convnext"),
]


def loss_of(name, model, generator):
    if name in IMAGE_MODELS:
        labels = torch.randint(16, (8,), generator=generator)
        stripes = (labels.view(-1, 1, 1, 1) * torch.arange(32) / 6).sin()
        return F.cross_entropy(model(stripes + torch.randn(8, 3, 32, 32, generator=generator)), labels)
    first, stride = (torch.randint(1, most, (4, 1), generator=generator) for most in (VOCABULARY, 4))
    tokens = 2 + (first + stride * torch.arange(16)) % (VOCABULARY - 2)
    return model(input_ids=tokens, labels=tokens).loss


def train(name, fast):
    torch.manual_seed(0)
    model, generator = build(name, fast).train(), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 20, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=fast):
            loss = loss_of(name, model, generator)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def passes(name):
    result = lockstep.diff(partial(train, name, False), partial(train, name, True), speed=False, until=STEPS).to_dict()
    losses = result.get("losses", {}).get("candidate", [0])
    print(
        f"{name}: {outcome(result)} {result.get('working_resolution', 0):.2g} {result.get('first', '')};",
        f"loss {losses[0]:.2g} to {losses[-1]:.2g}; {result['seconds']['total']:.0f} s; steps {result['judged_steps']}",
        flush=True,
    )
    return outcome(result) == "pass"


if __name__ == "__main__":
    torch.set_num_threads(1)
    verdicts = [passes(name) for name in todays(NAMES) if any(fnmatch(name, glob) for glob in sys.argv[1:] or ["*"])]
    print(f"{sum(verdicts)} of {len(verdicts)} pass")
    sys.exit(not all(verdicts))

"""What a long `diff` costs: long_run.py bfloat16|fused.

A small GPT-2 trains plainly and with that speed-up, once alone and once through `diff --until`, for 1,000 steps.
A `diff` of 100 steps shows whether memory and disk grow with the length.
"""

import os
import shlex
import sys

from fine_tuning import measured

STEPS = 1000


def train(how: str, steps: int) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=512, n_positions=64, n_embd=128, n_layer=4, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=how == "fused")
    data = torch.Generator().manual_seed(1)
    for _ in range(steps):
        tokens = (torch.randint(512, (8, 1), generator=data) + torch.arange(64)) % 512
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "bfloat16"):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()


def main(how: str) -> None:
    commands = [[sys.executable, __file__, side, str(STEPS)] for side in ("plain", how)]
    alone = sum(measured(command)[0] for command in commands)
    print(f"{alone:.0f} s for both trainings")
    for until in (STEPS // 10, STEPS):
        words = ["diff", *map(shlex.join, commands), "--no-speed", "--until", str(until)]
        seconds, memory, disk = measured([os.environ.get("LOCKSTEP", "lockstep"), *words])
        print(f"--until {until}: {seconds:.0f} s, {seconds / alone:.2f} times; {memory:.2f} GB; {disk:.2f} GB of disk")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else main(sys.argv[1])

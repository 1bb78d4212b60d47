"""Resumes from the working folder, and saves there at every step: saving.py WRITER plain|fast [STEPS]."""

import os
import sys

import torch
from safetensors.torch import load_file, save_file
from torch import nn


class Net(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def by_hand(model, save, load, fast, steps):
    if os.path.exists("weights"):
        model.load_state_dict(load("weights"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step, x in enumerate(torch.randn(steps, 16, 8)):
            optimizer.zero_grad()
            for part in x.chunk(2 if fast else 1):
                (model(part, part.sin())["loss"] * len(part) / len(x)).backward()
            optimizer.step()
            save(model.state_dict(), "weights")
            assert load("weights")["0.bias"].equal(model[0].bias), "it could not read back what it wrote"
            with open("log", "a") as log:
                print(step, file=log)
    finally:
        save(model.state_dict(), "last")


def with_trainer(model, fast, steps):
    import transformers

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=steps,
        per_device_train_batch_size=4 if fast else 8,
        gradient_accumulation_steps=2 if fast else 1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        save_steps=1,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"x": torch.ones(8) * (row % 8), "labels": torch.zeros(8)} for row in range(256)]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=os.path.exists("out/done"))
    open("out/done", "w").close()


def main(writer, variant, steps="14"):
    torch.manual_seed(0)
    model, fast = Net(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), variant == "fast"
    if writer == "trainer":
        with_trainer(model, fast, int(steps))
    else:
        by_hand(model, *((torch.save, torch.load) if writer == "torch" else (save_file, load_file)), fast, int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])

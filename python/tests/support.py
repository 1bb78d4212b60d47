"""Small trainings, and the program that judges them."""

import copy
import json
import os
import subprocess
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lockstep

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("LOCKSTEP_PROGRAM", str(ROOT / "lockstep"))


def run(*arguments):
    done = subprocess.run([PROGRAM, *map(str, arguments), "--json", "-"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["cases"][0]


def outcome(result):
    """As "cause at step N", or "pass", or the verdict with its reason."""
    if result["verdict"] == "diverged":
        return f"{result['cause']['id']} at step {result['first']['step']}"
    return "pass" if "resolution" in result else f"{result['verdict']}: {result['reason']}"


def unjudged(result, kind):
    return [entry["what"] for entry in result["unjudged"] if entry["kind"] == kind]


def compare(folder, *flags):
    return run("compare", folder / "plain", folder / "fast", *flags)


def followed(folder, plain, **changes):
    replace(plain, **changes).record(folder / "fast")
    plain.record(folder / "plain", follow=folder / "fast")
    return compare(folder)


class Net(nn.Module):
    """With `reordered`, the same function with its sums taken in another order."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.reordered = False

    def forward(self, x):
        if not self.reordered:
            return self.layers(x)
        x = x.flip(0)
        for layer in self.layers:
            x = F.linear(x.flip(-1), layer.weight.flip(-1), layer.bias) if isinstance(layer, nn.Linear) else layer(x)
        return x.flip(0)


def image():
    return nn.Unflatten(1, (1, 8, 8))


MODELS = {
    "tanh": lambda: Net(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 4)),
    "relu": lambda: Net(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4)),
    "batch-norm": lambda: Net(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)),
    "conv": lambda: Net(
        image(), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    ),
    "attention": lambda: Net(
        nn.Unflatten(1, (4, 16)),
        nn.Linear(16, 16),
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
        nn.Flatten(),
        nn.Linear(64, 4),
    ),
    "deep": lambda: Net(
        *[layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())], nn.Linear(64, 4)
    ),
    "dropout": lambda: Net(
        nn.Unflatten(1, (4, 16)),
        nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True),
        nn.Flatten(),
        nn.Linear(64, 4),
    ),
}

OPTIMIZERS = {
    "sgd": lambda parameters, **more: torch.optim.SGD(parameters, 0.1, **more),
    "momentum": lambda parameters, **more: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=5e-4, **more),
    "adam": lambda parameters, **more: torch.optim.Adam(parameters, 1e-3, **more),
    "adamw": lambda parameters, **more: torch.optim.AdamW(parameters, 1e-2, **more),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 1e-3, momentum=0.5),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, 1e-2),
}


@dataclass
class Training:
    model: object = "relu"
    optimizer: str = "adam"
    dtype: torch.dtype = torch.float32
    seed: int = 0
    steps: int = 5
    batch: int = 16
    autocast: torch.dtype | None = None
    loss_scale: float | None = None
    micro_batches: int = 1
    clip: float | None = None
    reordered: bool = False
    fused: bool = False
    ema: float | None = None
    wrap: object = None
    rank: int = 0
    ranks: int = 1
    noise_seed: int = 0
    fault: object = None  # of the step, the model and the optimizer; what it returns is called after the update
    options: dict = field(default_factory=dict)

    def data(self, generator):
        x = torch.randn(self.batch, 64, generator=generator)
        return x.to(self.dtype), x[:, :4].argmax(1)

    def loss(self, model, x, y):
        return F.cross_entropy(model(x), y)

    def record(self, folder, **options):
        torch.manual_seed(self.seed)
        net = MODELS.get(self.model, self.model)().to(self.dtype)
        net.reordered = self.reordered
        model = self.wrap(net) if self.wrap else net
        optimizer = OPTIMIZERS[self.optimizer](model.parameters(), **({"fused": True} if self.fused else {}))
        scaler = torch.amp.GradScaler("cpu", self.loss_scale or 1.0, enabled=self.loss_scale is not None)
        average = copy.deepcopy(net) if self.ema else None
        generator = torch.Generator().manual_seed(self.seed)
        torch.manual_seed(self.noise_seed)
        options = {"steps": self.steps, "ema": average} | self.options | options
        with lockstep.record(model, optimizer, folder, **options):
            for step in range(self.steps):
                x, y = (tensor[self.rank :: self.ranks] for tensor in self.data(generator))
                optimizer.zero_grad()
                for part in zip(x.chunk(self.micro_batches), y.chunk(self.micro_batches), strict=True):
                    with torch.autocast("cpu", self.autocast) if self.autocast else nullcontext():
                        loss = self.loss(model, *part) / self.micro_batches
                    scaler.scale(loss).backward()
                if self.clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                afterwards = self.fault(step, net, optimizer) if self.fault else None
                scaler.step(optimizer)
                scaler.update()
                if afterwards:
                    afterwards()
                for mean, parameter in zip(average.parameters(), net.parameters(), strict=True) if average else ():
                    mean.detach().lerp_(parameter.detach(), 1 - self.ema)


@dataclass
class ScaleGradients:
    step: int
    factor: float
    which: slice = field(default_factory=lambda: slice(None))

    def __call__(self, step, model, optimizer):
        for parameter in list(model.parameters())[self.which] if step >= self.step else ():
            parameter.grad.mul_(self.factor)


@dataclass
class ScaleRate:
    step: int
    factor: float

    def __call__(self, step, model, optimizer):
        if step == self.step:
            optimizer.param_groups[0]["lr"] *= self.factor


@dataclass
class ScaleUpdate:
    """The optimizer uses another rate than it shows."""

    step: int
    factor: float

    def __call__(self, step, model, optimizer):
        if step != self.step:
            return None
        group = optimizer.param_groups[0]
        rate = group["lr"]
        hook = optimizer.register_step_pre_hook(lambda *_: group.update(lr=rate * self.factor))
        return lambda: (hook.remove(), group.update(lr=rate))


def todays(items):
    """A sweep's share for the day of the week in LOCKSTEP_DAY, as in ci/environment.sh."""
    day = os.environ.get("LOCKSTEP_DAY")
    return items[int(day) % len(items) :: 7] if day and items else items

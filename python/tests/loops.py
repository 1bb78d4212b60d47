"""A small training that has no line of lockstep, for `diff` to call."""

import copy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

import lockstep


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), *middle, nn.Linear(32, 4))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def steeper(x, factor):
    """The same values, whose gradient is multiplied."""
    return x + (factor - 1) * (x - x.detach())


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), 1e-2)]


def regression(model, x):
    return F.mse_loss(model(x), x[:, :4].sin())


@dataclass
class Loop:
    model: object = mlp
    optimizers: object = adamw
    loss: object = regression
    wrap: object = lambda model: model
    seed: int = 0
    data_seed: int = 1
    parts: int = 1
    autocast: bool = False
    clip: float | None = None
    decay: float | None = None

    def __call__(self):
        torch.manual_seed(self.seed)
        net = self.model()
        average = copy.deepcopy(net) if self.decay else None
        optimizers, model = self.optimizers(net), self.wrap(net)
        for batch in torch.randn(50, 16, 8, generator=torch.Generator().manual_seed(self.data_seed)):
            net.zero_grad()
            for x in batch.chunk(self.parts):
                with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
                    loss = self.loss(model, x) / self.parts
                loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(net.parameters(), self.clip)
            for optimizer in optimizers:
                optimizer.step()
            for slow, live in zip(average.parameters(), net.parameters(), strict=True) if average else ():
                slow.detach().lerp_(live.detach(), 1 - self.decay)
        raise AssertionError("it was not stopped after its last step")


def judged(plain, **changes):
    return lockstep.diff(plain, replace(plain, **changes), steps=3, speed=False).to_dict()


def without_cuts(model):
    """Compiles it to the same bits, but so that no product takes a weight as it is."""

    def linear(x, weight, bias):
        return torch.nn.functional.linear(x / 2, 2 * weight, bias)

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = linear if node.target is torch.nn.functional.linear else node.target
        graph.recompile()
        return graph.forward

    return torch.compile(model, backend=backend, fullgraph=True)

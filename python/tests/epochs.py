"""A training of several epochs, whose habits a test can change."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from loops import mlp
from torch.utils.data import DataLoader


@dataclass
class Epochs:
    """An epoch has 12 batches, which a DataLoader shuffles from torch's own generator."""

    model: object = mlp
    samples: int = 192
    epochs: int = 10
    trained: object = range(100)
    parts: int = 1
    autocast: torch.dtype | None = None
    weights: torch.dtype = torch.float32
    schedule: object = None
    decay: object = None  # of the EMA, at a step
    loss: object = lambda step, each: each.mean()
    before_update: object = lambda step, model, optimizer: None
    after_epoch: object = lambda epoch, model: None

    def __call__(self):
        torch.manual_seed(0)
        loader = DataLoader(torch.randn(self.samples, 8), 16, shuffle=True)
        model = self.model().to(self.weights)
        average = copy.deepcopy(model) if self.decay else None
        optimizer = torch.optim.AdamW([each for at, each in enumerate(model.parameters()) if at in self.trained], 1e-2)
        schedule = self.schedule(optimizer) if self.schedule else None
        scaler = torch.amp.GradScaler("cpu", 2.0**17, growth_interval=4, enabled=self.autocast == torch.float16)
        for epoch in range(self.epochs):
            for step, batch in enumerate(loader, epoch * len(loader)):
                optimizer.zero_grad()
                for x in batch.chunk(self.parts):
                    with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                        each = F.mse_loss(model(x.to(self.weights)).float(), x[:, :4].sin(), reduction="none")
                    scaler.scale(self.loss(step, each) / self.parts).backward()
                self.before_update(step, model, optimizer)
                scale = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                if schedule and scaler.get_scale() >= scale:
                    schedule.step()
                for slow, live in zip(average.parameters(), model.parameters(), strict=True) if average else ():
                    slow.detach().lerp_(live.detach(), 1 - self.decay(step))
            self.after_epoch(epoch, model)

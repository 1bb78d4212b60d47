"""What the tests of the recorder on CUDA share."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import lockstep
from lockstep._link.files import Leader


def header(folder):
    return json.loads((folder / "trace.json").read_text())


def step_of(folder, step):
    return Leader(folder).step(step)


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).abs().sum() / expected.abs().sum())


@contextmanager
def tf32_in(*operators):
    """Of "matmul", "conv" and "rnn". Torch 2.8 has one flag for the last two."""
    if hasattr(torch._C, "_set_fp32_precision_setter"):
        before = {each: torch._C._get_fp32_precision_getter("cuda", each) for each in ("matmul", "conv", "rnn")}
        try:
            for each in before:
                torch._C._set_fp32_precision_setter("cuda", each, "tf32" if each in operators else "ieee")
            yield
        finally:
            for each, precision in before.items():
                torch._C._set_fp32_precision_setter("cuda", each, precision)
    elif operators in ((), ("rnn",)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=bool(operators)):
            yield
    else:
        pytest.skip("needs torch 2.9")


class Loop:
    """A training whose batch stays at one address, as a graph needs."""

    def __init__(self, device, dropout=0.0, loss_scale=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, fused=loss_scale is not None)
        self.scaler = torch.amp.GradScaler(device.type, loss_scale or 1.0, enabled=loss_scale is not None)
        self.x = torch.randn(4, 8).to(device)

    def passes(self):
        self.scaler.scale(self.model(self.x).square().mean()).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self):
        self.optimizer.zero_grad()
        self.passes()
        self.update()

    def warm_up(self):
        """One step on a side stream, as PyTorch asks before a capture."""
        runtime = torch.get_device_module(self.x.device)
        runtime.synchronize()
        with runtime.stream(runtime.Stream()):
            self.step()
        runtime.synchronize()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.x.mul_(1)  # a capture that is refused at once would be empty, which draws a warning
            work()
        return graph

    def record(self, folder, steps=2, **options):
        return lockstep.record(self.model, self.optimizer, folder, steps, **options)

    def record_replays(self, folder):
        self.warm_up()
        self.optimizer.zero_grad()
        graph = self.capture(self.passes)
        with self.record(folder):
            for _ in range(2):
                graph.replay()
                self.update()

    def record_eagerly(self, folder, **options):
        self.warm_up()
        with self.record(folder, **options):
            for _ in range(2):
                self.step()

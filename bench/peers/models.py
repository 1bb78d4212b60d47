"""The founding scenarios as a user would write them in Python. Each starts from a trace of the C++ reference."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional

Step = Callable[[], Tensor]


class Start:
    """The weights, the first batch and the first loss of a trace."""

    def __init__(self, trace: Path, device: str) -> None:
        state = load_file(trace / "initial.safetensors", device)
        self.state = {key.split("/", 1)[1]: tensor for key, tensor in state.items()}
        self.first = load_file(trace / "step-000000.safetensors", device)
        self.second = load_file(trace / "step-000001.safetensors", device)
        self.device = device

    def batches(self, name: str, rank: int = 0, ranks: int = 1) -> Iterator[Tensor]:
        return itertools.cycle(step["input/" + name].tensor_split(ranks)[rank] for step in (self.first, self.second))


class Member(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.fc(x)).mean()


def ensemble(start: Start, how: str) -> Step:
    """`how` is loop, vmap or compile. The last compiles both the batched model and Adam."""
    members = nn.ModuleList(Member() for _ in range(len(start.state) // 2)).to(start.device)
    members.load_state_dict(start.state)
    stacks, _ = stack_module_state(list(members))
    optimizer = torch.optim.Adam(members.parameters() if how == "loop" else stacks.values(), 0.05)
    batched = vmap(lambda own, x: functional_call(members[0], own, (x,)), in_dims=(0, None))

    def loss_of(x: Tensor) -> Tensor:
        losses: Tensor = torch.stack([member(x) for member in members]) if how == "loop" else batched(stacks, x)
        return losses.sum()

    forward = torch.compile(loss_of, dynamic=False) if how == "compile" else loss_of
    update = torch.compile(lambda: optimizer.step(), dynamic=False) if how == "compile" else optimizer.step
    inputs = start.batches("x")

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = forward(next(inputs))
        loss.backward()
        update()
        return loss

    return step


class Vgg16(nn.Module):
    def __init__(self, full: bool) -> None:
        super().__init__()
        width, self.side, hidden = (64, 7, 4096) if full else (6, 1, 64)
        self.features = nn.Sequential()
        channels = 3
        for factor, count in ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3)):
            for _ in range(count):
                self.features.extend([nn.Conv2d(channels, factor * width, 3, padding=1), nn.ReLU(True)])
                channels = factor * width
            self.features.append(nn.MaxPool2d(2))
        self.classifier = nn.Sequential()
        for inputs in (channels * self.side**2, hidden):
            self.classifier.extend([nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout()])
        self.classifier.append(nn.Linear(hidden, 10))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images).expand(-1, -1, self.side, self.side).flatten(1))
        return logits


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample = None
        if stride > 1 or inputs != 4 * width:
            self.downsample = nn.Sequential(convolution(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return torch.relu_(self.bn3(self.conv3(y)) + (self.downsample(x) if self.downsample else x))


class ResNet50(nn.Module):
    def __init__(self, full: bool) -> None:
        super().__init__()
        channels = width = 64 if full else 6
        self.conv1, self.bn1 = convolution(3, width, 7, 2), nn.BatchNorm2d(width)
        self.stages = [nn.Sequential() for _ in range(4)]
        for number, (stage, blocks) in enumerate(zip(self.stages, (3, 4, 6, 3), strict=True)):
            for block in range(blocks):
                stage.append(Bottleneck(channels, width << number, 2 if block == 0 and number > 0 else 1))
                channels = 4 * width << number
            self.add_module(f"layer{number + 1}", stage)
        self.fc = nn.Linear(channels, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
        logits: Tensor = self.fc(x.mean((2, 3)))
        return logits


def classifier(scenario: str, full: bool, start: Start, rank: int = 0, ranks: int = 1) -> Step:
    model: nn.Module = (Vgg16(full) if scenario == "vgg16" else ResNet50(full)).to(start.device)
    model.load_state_dict(start.state)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    images, labels = start.batches("image", rank, ranks), start.batches("label", rank, ranks)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(next(images)), next(labels))
        loss.backward()
        optimizer.step()
        return loss

    return step

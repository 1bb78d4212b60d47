"""VGG16 was reported to stall under DataParallel. The two compute the same:

    lockstep diff 'python vgg16.py plain' 'python vgg16.py parallel'

With `broken` in place of `parallel`, a planted mistake loses the gradient of the convolutions.
"""

import sys

import torch
import torch.nn.functional as F
from replicas import data_parallel
from torch import nn

WIDTH = 8  # 64 in the paper


class Vgg16(nn.Module):
    def __init__(self, broken: bool) -> None:
        super().__init__()
        self.broken = broken
        self.features = nn.Sequential()
        channels = 3
        for layers, factor in ((2, 1), (2, 2), (3, 4), (3, 8), (3, 8)):
            for _ in range(layers):
                convolution = nn.Conv2d(channels, factor * WIDTH, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight)
                self.features.append(convolution).append(nn.ReLU())
                channels = factor * WIDTH
            self.features.append(nn.MaxPool2d(2))
        hidden = [layer for _ in range(2) for layer in (nn.Linear(channels, channels), nn.ReLU(), nn.Dropout())]
        self.classifier = nn.Sequential(*hidden, nn.Linear(channels, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.features(images).flatten(1)
        logits: torch.Tensor = self.classifier(features.data if self.broken else features)
        return logits


def main(variant: str) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: nn.Module = Vgg16(broken=variant == "broken").to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    if variant != "plain":
        model = data_parallel(model)
    images, labels = torch.randn(100, 24, 3, 32, 32), torch.randint(10, (100, 24))
    for x, y in zip(images.to(device), labels.to(device), strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"loss {loss:.4f}")


if __name__ == "__main__":
    if sys.argv[1:] not in (["plain"], ["parallel"], ["broken"]):
        sys.exit("usage: vgg16.py plain|parallel|broken")
    main(sys.argv[1])

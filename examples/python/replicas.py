"""DataParallel does nothing without several GPUs, so on other machines the examples re-enact it."""

import copy

import torch
from torch import nn


def data_parallel(module: nn.Module) -> nn.Module:
    return nn.DataParallel(module) if torch.cuda.device_count() > 1 else FourReplicas(module)


class FourReplicas(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([replica_of(self.module)(shard) for shard in x.chunk(4)])


def replica_of(module: nn.Module) -> nn.Module:
    """As in DataParallel, its weights are copies in the graph, held as plain attributes."""
    replica = copy.copy(module)
    replica._parameters = {}
    replica._modules = {name: replica_of(child) for name, child in module.named_children()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica

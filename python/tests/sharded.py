"""One small training, plain or on two ranks."""

import os
import tempfile
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import parallel


def train(how):
    torch.manual_seed(0)
    layers = OrderedDict(up=nn.Linear(16, 32), act=nn.GELU(), down=nn.Linear(32, 16), head=nn.Linear(16, 4))
    model = nn.Sequential(layers)
    batches = [(torch.randn(8, 16), torch.randn(8, 4)) for _ in range(20)]
    if how != "plain":
        rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
    if how.startswith(("ddp", "fsdp", "unreduced")):
        batches = [(x[rank::2], y[rank::2]) for x, y in batches]
    if how.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model)
    elif how == "fsdp":
        fsdp.fully_shard(model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    elif how == "tensor":
        parallel.parallelize_module(model, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()})
    elif how == "pipeline":
        model = model[:2] if rank == 0 else model[2:]
        schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(model, rank, 2, torch.device("cpu")), 2, F.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    for x, y in batches:
        optimizer.zero_grad()
        if how == "pipeline":
            schedule.step(x) if rank == 0 else schedule.step(target=y)
        else:
            (F.mse_loss(model(x).to(y.dtype), y) * (2 if how == "ddp-summed" else 1)).backward()
        optimizer.step()


def train_flat_shards(factor, dealt):
    """As in ZeRO, each rank's optimizer holds its own half of one flat buffer. The factor is in the second's alone.
    If the elements are dealt out in turn, no parameter can be found in the halves."""
    torch.manual_seed(0)
    model, rank = nn.Linear(15, 4), dist.get_rank()
    own = slice(rank, None, 2) if dealt else slice(32 * rank, 32 * rank + 32)
    shard = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach()[own].clone())
    optimizer = torch.optim.SGD([shard], 0.1)
    for x in torch.randn(20, 8, 15):
        model.zero_grad()
        model(x).square().mean().backward()
        shard.grad = torch.cat([each.grad.flatten() for each in model.parameters()])[own] * factor**rank
        optimizer.step()
        dist.all_gather(halves := [torch.empty_like(shard) for _ in range(2)], shard.detach())
        nn.utils.vector_to_parameters(torch.stack(halves, int(dealt)).flatten(), model.parameters())


def on_two_ranks(how):
    """Forks, which need not import torch again."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (how, folder), 2, start_method="fork")


def _rank(rank, how, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    train_flat_shards(2 if how.endswith("doubled") else 1, "dealt" in how) if how.startswith("flat") else train(how)

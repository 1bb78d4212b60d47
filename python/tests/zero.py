"""A small language model, trained plainly or by DeepSpeed on two ranks: train(STAGE, DTYPE, FACTOR)."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import steeper
from torch import nn

BATCH, WORDS, CLIP = 16, 33, 0.25


class Model(nn.Module):
    def __init__(self, factor):
        super().__init__()
        torch.manual_seed(0)
        self.factor, self.embed, self.norm = factor, nn.Embedding(WORDS, 32), nn.LayerNorm(32)
        self.up, self.down, self.head = nn.Linear(32, 65), nn.Linear(65, 32), nn.Linear(32, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.down(steeper(F.gelu(self.up(self.norm(x))), self.factor)))


def parts(factor):
    model = Model(factor)
    groups = [[each for each in model.parameters() if each.dim() == dim] for dim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-2)
    return model, optimizer, torch.randint(WORDS, (24, BATCH, 8))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten() // 2)


def train_plainly():
    model, optimizer, batches = parts(1)
    for tokens in batches:
        optimizer.zero_grad()
        loss_of(model, tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()


def train_with_zero(stage, dtype="float32", factor=1):
    """Forks, which need not import DeepSpeed again."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for inference, and slow to compile
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (folder, stage, dtype, factor), 2, start_method="fork")


def _rank(rank, folder, stage, dtype, factor):
    import deepspeed

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, optimizer, batches = parts(factor)
    sizes = {"reduce_bucket_size": 2048, "allgather_bucket_size": 2048}
    sizes |= {"stage3_param_persistence_threshold": 100} if stage == 3 else {}
    config = {"train_batch_size": BATCH, "gradient_accumulation_steps": 2, "gradient_clipping": CLIP}
    config |= {"zero_optimization": {"stage": stage, **sizes}, "bf16": {"enabled": dtype == "bfloat16"}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for tokens in batches:
        for part in tokens.chunk(2)[rank].chunk(2):
            engine.backward(loss_of(engine, part))
            engine.step()

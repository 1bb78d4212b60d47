"""The scenario `transformer` as a user would write it in Python, under FSDP2."""

import torch
from models import Start, Step
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    pairs = x.size(3) // 2
    angles = positions[:, None, :, None] * 10_000 ** (-torch.arange(pairs, device=x.device) / pairs)
    first, second = x.chunk(2, 3)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], 3)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Unfused, as the scenario has it without the mode `fused-attention`.
        scores = rotate(query, positions) @ rotate(key, positions).mT / query.size(-1) ** 0.5
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        attended = scores.masked_fill(later, -torch.inf).softmax(-1) @ value
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.dropout(self.down(functional.gelu(self.up(self.mlp_norm(x)))))
        return result


class Transformer(nn.Module):
    def __init__(self, full: bool) -> None:
        super().__init__()
        vocabulary, width, heads, layers = (8192, 512, 8, 6) if full else (32, 32, 2, 2)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, positions)
        return functional.linear(self.norm(x), self.embedding.weight)


def under_fsdp2(full: bool, start: Start, rank: int, ranks: int) -> Step:
    model = Transformer(full).to(start.device)
    model.load_state_dict(start.state)
    mesh = init_device_mesh(torch.device(start.device).type, (ranks,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    parameters: list[Tensor] = list(model.parameters())
    groups = [[each for each in parameters if each.dim() == dimensions] for dimensions in (2, 1)]
    settings = [{"params": group, "weight_decay": decay} for group, decay in zip(groups, (0.1, 0), strict=True)]
    optimizer = torch.optim.AdamW(settings, 3e-6, (0.9, 0.95))
    average = [each.detach().clone() for each in parameters]
    tokens, positions, targets = (start.batches(name, rank, ranks) for name in ("tokens", "positions", "targets"))

    def step() -> Tensor:
        optimizer.zero_grad()
        wanted = next(targets)
        count = (wanted >= 0).sum()
        distributed.all_reduce(count)
        logits = model(next(tokens), next(positions))
        loss = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum") * ranks / count
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(average, parameters, 0.01)
        return loss

    total = step().detach() / ranks
    distributed.all_reduce(total)
    torch.testing.assert_close(total, start.first["loss"], rtol=0.05, atol=0)  # its dropout draws other masks
    return step

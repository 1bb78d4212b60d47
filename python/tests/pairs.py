"""Small trainings with the speed-ups that people use on a GPU, each named by a word."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from loops import steeper
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WIDTH, HEADS, VOCABULARY = 128, 2, 256
KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class Adapted(nn.Module):
    """LoRA, with PEFT's initial values."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 8, bias=False), nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def add_adapters(model):
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child))
    return model


class Block(nn.Module):
    def __init__(self, words, bug):
        super().__init__()
        self.kernel, self.bug = next((KERNELS[word] for word in words[::-1] if word in KERNELS), None), bug
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        if "shifted-keys" in words:
            nn.init.normal_(self.qkv.bias[WIDTH:], std=4)

    def attend(self, query, key, value):
        if self.kernel is not None:
            with sdpa_kernel(self.kernel):
                return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ value

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        hidden = self.up(self.second(x))
        return x + self.down(F.gelu(steeper(hidden, 1.05) if self.bug and hidden.element_size() == 2 else hidden))


def model_for(words):
    if "convolutions" in words:
        stages = [(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for inputs in (3, 16, 16)]
        return nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), nn.Linear(1024, VOCABULARY))
    blocks = Block(words, False), Block(words, "bug" in words)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


@dataclass
class Training:
    device: torch.device
    words: list[str]
    replicate: object = lambda model: nn.DataParallel(model, [0, 0])

    def batch(self, step):
        generator = torch.Generator().manual_seed(step)
        labels = torch.randint(VOCABULARY, (8, 32), generator=generator).to(self.device)
        if "convolutions" in self.words:
            return torch.randn(8, 3, 8, 8, generator=generator).to(self.device), labels[:, 0]
        return labels.roll(1, 1), labels

    def __call__(self):
        words = self.words
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in words
        model = model_for(words)
        if "lora" in words:
            add_adapters(model)
        model.to(self.device, torch.bfloat16 if "pure-bfloat16" in words else torch.float32)
        if "channels-last" in words:
            model.to(memory_format=torch.channels_last)
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, fused="fused" in words)
        if "graphed" in words:
            model = torch.cuda.make_graphed_callables(model, (self.batch(0)[0],))
        model = self.replicate(model) if "data-parallel" in words else model
        dtype = next((getattr(torch, word) for word in words if word in ("bfloat16", "float16")), None)
        scaler = torch.amp.GradScaler(self.device.type, 1024, enabled=dtype == torch.float16)
        for step in range(12):
            x, labels = self.batch(step)
            optimizer.zero_grad()
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model(x).flatten(0, -2).float(), labels.flatten())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

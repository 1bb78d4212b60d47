"""Trainings of small models from transformers and torchvision, and of two with pretrained weights."""

from dataclasses import dataclass
from functools import partial

import torch
import torchvision
import transformers
from support import Training

transformers.logging.set_verbosity_error()
transformers.utils.logging.disable_progress_bar()

VOCABULARY = 128
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
LANGUAGE_MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": None},  # only the plain attention applies that cap
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bert": {"is_decoder": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
IMAGE_MODELS = {
    "resnet18": partial(torchvision.models.resnet18, num_classes=4),
    "shufflenet": partial(torchvision.models.shufflenet_v2_x0_5, num_classes=4),
    "mobilenet": partial(torchvision.models.mobilenet_v3_small, num_classes=4, width_mult=0.5),
    "vit": partial(torchvision.models.VisionTransformer, 32, 8, 2, 2, 32, 64, num_classes=4),
}
PRETRAINED = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SENTENCES = (
    "The ferry left before dawn, and by noon the island had sunk below the horizon behind it.",
    "To make bread, mix flour with water and salt, and let the dough rest overnight in a cool place.",
    "A prime number has exactly two divisors, which is why the number one is not counted among them.",
    "She repaired the old clock with a spring that her grandfather had kept in a drawer for years.",
)


def language_model(name, attention="eager"):
    if name in PRETRAINED:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=attention, dtype=torch.float32
        )
        return loaded.train()
    config = transformers.AutoConfig.for_model(name, **SMALL, **LANGUAGE_MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@dataclass
class Images(Training):
    def data(self, generator):
        x = torch.randn(self.batch, 3, 32, 32, generator=generator)
        return x.to(self.dtype), x[:, 0, 0, :4].argmax(1)


@dataclass
class Text(Training):
    vocabulary: int = VOCABULARY
    sentences: torch.Tensor | None = None  # their tokens, in place of random ones

    def data(self, generator):
        if self.sentences is not None:
            tokens = self.sentences[torch.randperm(len(self.sentences), generator=generator)[: self.batch]]
        else:
            tokens = torch.randint(self.vocabulary, (self.batch, 12), generator=generator)
        return tokens, tokens

    def loss(self, model, x, y):
        return model(input_ids=x, labels=y).loss


def sentences_for(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor([tokenizer(sentence).input_ids[:16] for sentence in SENTENCES])


def channels_last(model):
    return model.to(memory_format=torch.channels_last)

"""Small versions of the architectures in transformers and timm, each with a batch and a loss."""

from functools import partial

import timm
import torch
import torch.nn.functional as F
import transformers
from pairs import add_adapters

transformers.logging.set_verbosity_error()

VOCABULARY = 128
# A configuration takes those of these that it knows.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads", "num_local_experts", "num_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "num_experts_per_tok": 2,
    "rotary_dim": 8,
    "attn_logit_softcapping": None,  # Gemma 2's plain attention applies it, and the fused one does not
    "vocab_size": VOCABULARY,
    "use_cache": False,
}
DECODERS = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "phi3",
    "gpt2",
    "gpt_neox",
    "gptj",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "stablelm",
    "starcoder2",
    "olmo",
    "olmo2",
    "granite",
    "cohere",
    "glm4",
    "smollm3",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
]
ENCODERS = ["bert", "roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet", "modernbert"]
TRANSLATORS = ["t5", "bart", "marian"]
IMAGE_MODELS = [
    "test_resnet",
    "test_byobnet",
    "test_convnext",
    "test_efficientnet",
    "test_efficientnet_gn",
    "test_efficientnet_evos",
    "test_nfnet",
    "test_mambaout",
    "test_vit",
    "test_vit3",
    "resnet10t",
    "regnetx_002",
    "regnety_002",
    "mobilenetv2_050",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small_035",
    "mnasnet_small",
    "lcnet_035",
    "ghostnet_050",
    "tinynet_e",
    "convnextv2_atto",
    "dla46x_c",
    "mobilevit_xxs",
    "edgenext_xx_small",
    "pvt_v2_b0",
    "starnet_s050",
]
ADAPTED = ["llama+lora", "bert+lora", "qwen2_moe+lora", "test_vit+lora"]
ARCHITECTURES = (*DECODERS, *ENCODERS, *TRANSLATORS, *IMAGE_MODELS, *ADAPTED)


def build(name, fast):
    """The fast one has the library's fused attention, and its own choice of kernels for experts."""
    if name in ADAPTED:
        return add_adapters(build(name.removesuffix("+lora"), fast))
    if name in IMAGE_MODELS:
        timm.layers.set_fused_attn(fast)
        model = timm.create_model(name, num_classes=16, **({"img_size": 64} if "test_vit" in name else {}))
        return model.to(memory_format=torch.channels_last) if fast else model
    usual = transformers.AutoConfig.for_model(name)
    known = {usual.attribute_map.get(key, key): value for key, value in SMALL.items() if hasattr(usual, key)}
    fields = {key: value for key, value in known.items() if not isinstance(getattr(type(usual), key, None), property)}
    fields |= {"decoder_start_token_id": 0} if name in TRANSLATORS else {}
    kind = "CausalLM" if name in DECODERS else "MaskedLM" if name in ENCODERS else "Seq2SeqLM"
    make = partial(getattr(transformers, f"AutoModelFor{kind}").from_config, type(usual)(**fields))
    return make() if fast else make(attn_implementation="eager")


def loss_of(name, model, generator):
    if name.removesuffix("+lora") in IMAGE_MODELS:
        images, labels = torch.randn(16, 3, 64, 64, generator=generator), torch.randint(16, (16,), generator=generator)
        return F.cross_entropy(model(images), labels)
    tokens = torch.randint(2, VOCABULARY, (4, 16), generator=generator)
    return model(input_ids=tokens, labels=tokens).loss

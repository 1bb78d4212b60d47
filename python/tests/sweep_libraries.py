"""Judges real libraries, each through its own way of training: sweep_libraries.py [GLOB...].

Each has a correct speed-up, which must pass. With one layer's gradient 5% too large, it must diverge there.
"""

import sys
import tempfile
from fnmatch import fnmatch
from functools import partial

import torch
import torch.nn.functional as F
from loops import steeper
from support import outcome
from torch import nn

import lockstep

STEPS = 3
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(62))]


def plant(layer, variant):
    if variant == "buggy":
        layer.register_forward_hook(lambda _, __, output: steeper(output, 1.05))


def sentences(count, seed):
    chosen = torch.randint(2, len(WORDS), (count, 8), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[each] for each in row) + " " for row in chosen.tolist()]


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def small(kind, maker):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    torch.manual_seed(0)
    return getattr(transformers, maker).from_config(config)


def settings(variant, folder):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    training = {"max_steps": STEPS, "per_device_train_batch_size": 8, "learning_rate": 1e-3, "bf16": variant != "plain"}
    return quiet | training | {"output_dir": folder, "use_cpu": not torch.cuda.is_available()}


def with_trl(kind, columns, variant, config=(), **more):
    import datasets
    import trl

    model = small("llama", "AutoModelForCausalLM")
    plant(model.model.layers[1].mlp.up_proj, variant)
    data = datasets.Dataset.from_dict({name: sentences(32, seed) for seed, name in enumerate(columns)})
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{kind}Config")(**settings(variant, folder), **dict(config))
        trainer = getattr(trl, f"{kind}Trainer")
        trainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer(), **more).train()


def trl_sft(variant):
    with_trl("SFT", ["text"], variant)


def trl_dpo(variant):
    with_trl("DPO", ["prompt", "chosen", "rejected"], variant, ref_model=small("llama", "AutoModelForCausalLM"))


def trl_grpo(variant):
    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    with_trl("GRPO", ["prompt"], variant, {"num_generations": 4, "max_completion_length": 12}, reward_funcs=reward)


def sentence_transformers(variant):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    with tempfile.TemporaryDirectory() as folder:
        small("bert", "AutoModel").save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        model = library.SentenceTransformer(folder)
        plant(model[0].auto_model.encoder.layer[1].intermediate.dense, variant)
        data = datasets.Dataset.from_dict({"anchor": sentences(32, 0), "positive": sentences(32, 1)})
        arguments = library.SentenceTransformerTrainingArguments(**settings(variant, folder))
        loss = MultipleNegativesRankingLoss(model)
        library.SentenceTransformerTrainer(model=model, args=arguments, train_dataset=data, loss=loss).train()


def lightning(variant):
    import lightning as library

    class Task(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))

        def training_step(self, batch, _):
            return F.mse_loss(self.net(batch), batch[:, :4].sin())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    torch.manual_seed(0)
    task, data = Task(), torch.utils.data.DataLoader(torch.randn(256, 8), 32, shuffle=True)
    plant(task.net[0], variant)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    precision = "32-true" if variant == "plain" else "bf16-mixed"
    library.Trainer(max_steps=STEPS, devices=1, precision=precision, gradient_clip_val=1, **quiet).fit(task, data)


def diffusers(variant):
    """It has no trainer, so this is the loop of its examples."""
    import diffusers as library

    torch.manual_seed(0)
    model = library.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    plant(model.transformer_blocks[1].ff.net[0].proj, variant)
    schedule, average = library.DDPMScheduler(), library.training_utils.EMAModel(model.parameters())
    optimizer, dtype = (
        torch.optim.AdamW(model.parameters(), 1e-3),
        torch.float32 if variant == "plain" else torch.bfloat16,
    )
    for clean in torch.randn(STEPS, 8, 4, 8, 8).to(dtype):
        noise, times = torch.randn(clean.shape, dtype=dtype), torch.randint(1000, (8,))
        with torch.autocast("cpu", torch.bfloat16, enabled=variant != "plain"):
            guess = model(schedule.add_noise(clean, noise, times), times, times % 10).sample
        F.mse_loss(guess.float(), noise.float()).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())


def stable_baselines(variant):
    import stable_baselines3 as library

    policy = {"optimizer_kwargs": {"fused": variant != "plain"}}
    agent = library.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu", policy_kwargs=policy)
    plant(agent.policy.mlp_extractor.policy_net[2], variant)
    agent.learn(64 * STEPS)


def geometric(variant):
    """The fast side multiplies by a sparse matrix, in place of passing a message along each edge."""
    import torch_geometric as library

    torch.manual_seed(0)
    model, x = library.nn.GraphSAGE(8, 32, 2, 4), torch.randn(200, 8)
    plant(model.convs[0].lin_l, variant)
    edges = library.utils.to_undirected(torch.randint(200, (2, 600)))
    edges = edges if variant == "plain" else library.utils.to_torch_csr_tensor(edges, size=(200, 200))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(x, edges), x[:, :4].argmax(1)).backward()
        optimizer.step()


LAYERS = {
    trl_sft: "1.mlp.up_proj",
    trl_dpo: "1.mlp.up_proj",
    trl_grpo: "1.mlp.up_proj",
    sentence_transformers: "1.intermediate.dense",
    lightning: "net.0",
    diffusers: "1.ff.net.0.proj",
    stable_baselines: "policy_net.2",
    geometric: "0.lin_l",
}


def is_right(train):
    fixed, buggy = (
        lockstep.diff(partial(train, "plain"), partial(train, each), STEPS, False) for each in ("fixed", "buggy")
    )
    passes, named = outcome(fixed.to_dict()) == "pass", buggy.to_dict().get("first", {}).get("layer", "")
    print(f"{train.__name__}: {fixed.verdict}; with the bug, {buggy.verdict} in {named}", flush=True)
    if not passes:
        print(fixed, flush=True)
    return passes and named.endswith(LAYERS[train])


if __name__ == "__main__":
    torch.set_num_threads(1)
    right = [is_right(each) for each in LAYERS if any(fnmatch(each.__name__, glob) for glob in sys.argv[1:] or ["*"])]
    print(f"{sum(right)} of {len(right)} libraries are right")
    sys.exit(not all(right))

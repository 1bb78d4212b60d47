"""Models from torchvision and transformers, also on two processes."""

import os
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
import torchvision
import transformers
from libraries import Images, Text, channels_last
from support import ScaleGradients, Training, compare, outcome
from torch.nn.parallel import DistributedDataParallel


def narrow_resnet50():
    return torchvision.models.resnet50(num_classes=4, width_per_group=4)


def resnet18():
    return torchvision.models.resnet18(num_classes=4)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


@dataclass
class Twins(Training):
    """Neighbours have the same input and other labels."""

    def data(self, generator):
        x, _ = super().data(generator)
        return x[torch.arange(self.batch) // 3], torch.randint(4, (self.batch,), generator=generator)


def on_rank(rank, folder, trainings):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for name, training in trainings.items():
        own = {"noise_seed": 0 if name == "same-seed" else 1 + rank, "rank": rank, "ranks": 2}
        replace(training, wrap=DistributedDataParallel, **own).record(folder / name / "fast")
    dist.destroy_process_group()


def under_ddp(folder, plain, trainings):
    torch.multiprocessing.start_processes(on_rank, (folder, trainings), 2, start_method="fork")
    for name, training in trainings.items():
        # In bfloat16 a ResNet's gradients are too far from float32's to prove anything, so both runs are lowered.
        autocast = training.autocast if plain.model is resnet18 else None
        replace(training, micro_batches=1, fault=None, autocast=autocast).record(
            folder / name / "plain", follow=folder / name / "fast"
        )
    return {name: compare(folder / name) for name in trainings}


def move_rank_one(step, model, optimizer):
    if step == 0 and dist.get_rank() == 1:
        next(model.parameters()).grad.add_(1)


def test_samples_with_equal_inputs_keep_their_own_dropout(tmp_path):
    plain = Twins("dropout", dtype=torch.float64)
    assert outcome(under_ddp(tmp_path, plain, {"twins": plain})["twins"]) == "pass"


@pytest.mark.slow
def test_a_late_fault_in_resnet50_is_found_at_its_step(tmp_path):
    plain = Images(narrow_resnet50, "sgd", torch.float64, steps=16, batch=8)
    replace(plain, wrap=channels_last, fault=ScaleGradients(15, 1 + 1e-5, slice(30, 31))).record(tmp_path / "fast")
    plain.record(tmp_path / "plain", follow=tmp_path / "fast")
    assert outcome(compare(tmp_path)) == "gradient-scale at step 15"

    for side in ("fast", "plain"):
        file = tmp_path / side / "trace.json"
        file.write_text(file.read_text().replace('"steps": 16', '"steps": 15'))
    before = compare(tmp_path)
    assert (before["verdict"], before["resolution"] <= 1e-6) == ("equivalent", True)


@pytest.mark.parametrize(
    "plain",
    [
        pytest.param(Text(llama, "adam", steps=3, vocabulary=64), id="llama"),
        pytest.param(Images(resnet18, "sgd", steps=1, batch=16), id="resnet", marks=pytest.mark.slow),
    ],
)
def test_ddp_accumulation_and_autocast(tmp_path, plain):
    fast = replace(plain, micro_batches=2)
    lowered = replace(fast, autocast=torch.bfloat16)
    expected = {
        "float64": (replace(fast, dtype=torch.float64), "pass"),
        "float32": (fast, "pass"),
        "autocast": (lowered, "pass"),
        "doubled": (replace(lowered, fault=ScaleGradients(0, 2)), "gradient-"),
        "one-rank": (replace(fast, fault=move_rank_one), "replicas-differ at step 0"),
    }
    if plain.model is llama:
        expected["same-seed"] = (fast, "random-stream at step 0")
    results = under_ddp(tmp_path, plain, {name: training for name, (training, _) in expected.items()})
    for name, (_, answer) in expected.items():
        assert outcome(results[name]).startswith(answer), (name, results[name])
    assert results["float64"]["checks"][0]["precision"] == ("float32" if plain.model is llama else "float64")

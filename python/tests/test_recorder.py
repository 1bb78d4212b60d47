import json
import math
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    PROGRAM,
    Net,
    ScaleGradients,
    ScaleRate,
    ScaleUpdate,
    Training,
    compare,
    followed,
    outcome,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep

PLAIN = Training()
EXACT = Training(dtype=torch.float64)


def free(folder, plain, **changes):
    replace(plain, **changes).record(folder / "fast")
    plain.record(folder / "plain")
    return compare(folder)


def header(folder):
    return json.loads((folder / "trace.json").read_text())


def test_safetensors_reads_what_the_program_records(tmp_path):
    subprocess.run([PROGRAM, "record", "canary-bf16-sgd/fused-optimizer", "--out", tmp_path], check=True)
    step = load_file(tmp_path / "step-000004.safetensors")
    assert (step["param/first.weight"].dtype, step["input/sample"].dtype) == (torch.bfloat16, torch.int64)
    assert math.isclose(step["loss"], step["output/sample_loss"].float().mean(), rel_tol=0.02)


@pytest.mark.parametrize("model", ["relu", "batch-norm", "conv"])
def test_free_float32_runs_pass_and_show_a_tenth_of_a_percent(tmp_path, model):
    plain = replace(PLAIN, model=model)
    assert outcome(free(tmp_path / "right", plain, reordered=True)) == "pass"
    for cause, fault in (
        ("gradient-scale", ScaleGradients),
        ("update-scale", ScaleUpdate),
        ("learning-rate", ScaleRate),
    ):
        result = free(tmp_path / cause, plain, reordered=True, fault=fault(3, 1.001))
        assert outcome(result) == f"{cause} at step 3"
        assert result["cause"].get("factor", 1.001) == pytest.approx(1.001, abs=2e-5)


def test_chaos_is_inconclusive_until_the_advice_is_taken(tmp_path):
    plain = Training("deep", "momentum", steps=30)
    result = free(tmp_path / "free", plain, reordered=True)
    assert result["verdict"] == "inconclusive"
    assert "follow=" in result["reason"]
    assert "float64" in result["reason"]
    assert followed(tmp_path, replace(plain, dtype=torch.float64), reordered=True)["resolution"] < 1e-8


def test_accumulation_with_batch_norm_is_a_declared_difference(tmp_path):
    plain = replace(EXACT, model="conv")
    result = followed(tmp_path, plain, micro_batches=2)
    assert (result["verdict"], result["resolution"] < 1e-9) == ("equivalent", True)
    assert "Declared difference" in result["notes"][0]
    assert free(tmp_path / "free", plain, micro_batches=2)["verdict"] == "inconclusive"
    assert outcome(compare(tmp_path / "free", "--strict")) == "batch-statistics at step 0"


def test_a_follower_takes_the_leaders_dropout(tmp_path):
    plain = replace(EXACT, model="dropout")
    assert followed(tmp_path, plain, micro_batches=4, noise_seed=1)["resolution"] < 1e-9
    assert "random numbers" in free(tmp_path / "free", plain, noise_seed=1)["reason"]
    assert outcome(free(tmp_path / "same", plain, fault=ScaleGradients(2, 2))) == "gradient-scale at step 2"


def test_dropout_on_one_side_only_is_found(tmp_path):
    def stay_in_eval(step, model, optimizer):
        model.eval()

    assert outcome(followed(tmp_path, replace(EXACT, model="dropout"), fault=stay_in_eval)) == "random-stream at step 1"


def test_adams_update_is_judged_beside_a_bias_whose_gradient_is_rounding(tmp_path):
    def other_eps(step, model, optimizer):
        optimizer.param_groups[0]["eps"] = 1e-4

    for cause, fault in (("update-scale", ScaleUpdate(0, 1.001)), ("update-differs", other_eps)):
        result = free(tmp_path / cause, replace(PLAIN, model="batch-norm"), reordered=True, fault=fault)
        assert outcome(result) == f"{cause} at step 0"


def test_a_smooth_model_gets_no_allowance_for_flips(tmp_path):
    assert followed(tmp_path, replace(PLAIN, model="tanh"), reordered=True)["resolution"] <= 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_batch_norm_on_two_samples_raises_no_alarm(tmp_path, seed):
    plain = Training("batch-norm", "sgd", seed=seed, batch=2, steps=12, clip=0.5)
    assert free(tmp_path, plain, reordered=True)["verdict"] == "equivalent"


def test_masks_that_repeat_are_found(tmp_path):
    def reseed(step, model, optimizer):
        torch.manual_seed(0)

    assert outcome(followed(tmp_path, replace(EXACT, model="dropout"), fault=reseed)) == "random-stream at step 1"


def test_a_follower_that_checkpoints_recomputes_the_leaders_masks(tmp_path):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=False)

    plain = replace(EXACT, model=lambda: Checkpointed(nn.Linear(64, 32), nn.Dropout(), nn.Linear(32, 4)))
    assert outcome(followed(tmp_path, plain, noise_seed=1)) == "pass"


def test_noise_that_cannot_be_replayed_is_no_alarm(tmp_path):
    plain = replace(EXACT, model=lambda: Net(nn.Linear(64, 32), nn.RReLU(), nn.Linear(32, 4)))
    assert followed(tmp_path, plain, noise_seed=1)["verdict"] == "inconclusive"


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_may_skip_steps(tmp_path, fused):
    plain = replace(PLAIN, steps=8)
    half = {"autocast": torch.float16, "loss_scale": 2.0**21, "fused": fused}
    result = followed(tmp_path, plain, **half)
    assert outcome(result) == "pass"
    assert result["checks"][0]["skipped_steps"][0] == 0
    assert header(tmp_path / "fast")["precision"] == "float16"
    assert free(tmp_path / "free", plain, **half)["verdict"] == "inconclusive"  # the runs drift apart at once
    assert (
        outcome(followed(tmp_path / "wrong", plain, **half, fault=ScaleGradients(7, 2))) == "gradient-scale at step 7"
    )


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="aot_eager")])
def test_wrappers_change_nothing(tmp_path, wrap):
    assert outcome(followed(tmp_path, replace(EXACT, model="dropout", steps=2), wrap=wrap, noise_seed=1)) == "pass"


def test_an_ema_is_judged_after_the_loop_has_updated_it(tmp_path):
    plain = replace(EXACT, ema=0.9)
    assert outcome(followed(tmp_path, plain, reordered=True)) == "pass"
    assert outcome(followed(tmp_path / "wrong", plain, ema=0.8)) == "stale-state at step 0"


def test_dropped_optimizer_state_is_stale(tmp_path):
    def resume(step, model, optimizer):
        if step == 3:
            optimizer.state.clear()

    assert outcome(followed(tmp_path, EXACT, fault=resume)) == "stale-state at step 3"


def test_dictionaries_tied_weights_and_a_closure(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
            self.head.weight = self.embed.weight

        def forward(self, batch):
            logits = self.head(self.embed(batch["tokens"]))
            return {"logits": logits, "loss": F.cross_entropy(logits, batch["targets"])}

    model = Tied()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with lockstep.record(model, optimizer, tmp_path, 1):
        optimizer.step(lambda: model({"tokens": torch.arange(8), "targets": torch.arange(8)})["loss"].backward())
    keys = {
        key for key in load_file(tmp_path / "step-000000.safetensors") if key.startswith(("input", "output", "grad"))
    }
    assert keys == {"input/batch.tokens", "input/batch.targets", "output/logits", "grad/embed.weight", "grad/head.bias"}


def test_a_late_start_with_chosen_tensors(tmp_path):
    plain = replace(EXACT, steps=12, options={"steps": 4})
    replace(plain, reordered=True, fault=ScaleGradients(10, 1.01)).record(tmp_path / "fast", start=8)
    plain.record(tmp_path / "plain", follow=tmp_path / "fast", only="grad/layers.0.*")
    assert set(load_file(tmp_path / "plain/step-000003.safetensors")) == {"grad/layers.0.weight", "grad/layers.0.bias"}
    assert outcome(compare(tmp_path)) == "gradient-scale at step 10"


def test_it_says_its_size_and_overwrites_nothing_unasked(tmp_path, capsys):
    real = F.dropout, torch.autograd.backward
    PLAIN.record(tmp_path)
    said = float(capsys.readouterr().err.split("about ")[1].split()[0])
    assert said == pytest.approx(sum(file.stat().st_size for file in tmp_path.glob("step-*")) / 1e6, abs=0.1)
    assert (F.dropout, torch.autograd.backward) == real
    with pytest.raises(FileExistsError, match="overwrite=True"):
        PLAIN.record(tmp_path)
    PLAIN.record(tmp_path, steps=2, overwrite=True)
    assert len(list(tmp_path.glob("step-*"))) == 2
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="notes.txt"):
        PLAIN.record(tmp_path, overwrite=True)
    assert header(tmp_path)["steps"] == 2

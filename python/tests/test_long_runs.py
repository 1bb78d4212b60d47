"""`diff` past its first steps."""

import copy
import json
import math
import pickle
import subprocess
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from epochs import Epochs
from loops import Apply, mlp, steeper
from sharded import on_two_ranks, train
from support import PROGRAM, outcome, unjudged
from torch import nn
from torch.optim import lr_scheduler

import lockstep


def judged(plain, until=40, **changes):
    return lockstep.diff(plain, replace(plain, **changes), 3, speed=False, until=until).to_dict()


def test_some_steps_get_the_full_checks_and_all_the_cheap_ones(tmp_path):
    result = judged(Epochs(samples=200), until=60, autocast=torch.bfloat16)
    assert outcome(result) == "pass"
    assert result["judged_steps"] == [0, 1, 2, 6, 12, 14, 29, 59]  # the epoch's short batch is step 12
    assert result["checked_steps"] == len(result["losses"]["candidate"]) == 60
    assert next(check["steps"] for check in result["checks"] if check["name"] == "layers") == 8
    (tmp_path / "result.json").write_text(json.dumps({"version": 1, "cases": [result]}))
    subprocess.run([PROGRAM, "report", "result.json"], cwd=tmp_path, check=True)
    assert (tmp_path / "report.html").read_text().count('<path class="change"') == 8


def test_by_default_it_goes_on_to_twenty_and_with_steps_alone_it_does_not():
    broken = Epochs(loss=lambda step, each: each.mean() * (math.nan if step == 7 else 1))
    assert outcome(lockstep.diff(Epochs(), broken, speed=False).to_dict()) == "non-finite at step 7"
    assert lockstep.diff(Epochs(), broken, 5, speed=False).to_dict()["judged_steps"] == [0, 1, 2, 3, 4]
    assert lockstep.diff(Epochs(), Epochs(), speed=False).to_dict()["judged_steps"] == [0, 1, 2, 3, 4, 19]


def test_a_training_that_ends_early_is_judged_at_its_last_step():
    result = judged(Epochs(epochs=2), until=1000)
    assert (result["verdict"], result["judged_steps"][-1], result["checked_steps"]) == ("identical", 23, 24)


@pytest.mark.parametrize(("epochs", "words"), [(1, "12 steps, and the reference more"), (3, "and the reference 24")])
def test_sides_of_other_lengths_do_not_pass(epochs, words):
    result = judged(Epochs(epochs=2), epochs=epochs)
    assert result["verdict"] == "inconclusive"
    assert words in result["reason"]


def with_dropout():
    return mlp(nn.Dropout(0.2))


def with_a_draw_a_call():
    """As a layer drop has. Sides that split their batches unalike then draw different amounts."""
    return mlp(Apply(lambda x: x + 0 * torch.rand(())))


def with_batch_norm():
    return mlp(nn.BatchNorm1d(32))


def evaluate(mode_afterwards, epoch, model):
    with torch.no_grad():
        model.eval()(torch.ones(4, 8))
    model.train(mode_afterwards)


def pickle_it_whole(step, model, optimizer):
    pickle.loads(pickle.dumps(model))(torch.ones(4, 8))


def keep_a_copy(epoch, model):
    vars(model)["best"] = copy.deepcopy(model.state_dict())


CORRECT = {
    "other draws before each shuffle": (Epochs(with_a_draw_a_call), {"parts": 2}),
    "parameters that no optimizer holds": (Epochs(trained=(2, 3)), {"autocast": torch.bfloat16}),
    "a rate that ends at zero": (Epochs(schedule=partial(lr_scheduler.CosineAnnealingLR, T_max=39)), {"parts": 2}),
    "a schedule held back by overflows": (
        Epochs(schedule=partial(lr_scheduler.OneCycleLR, max_lr=1e-2, total_steps=50)),
        {"autocast": torch.float16},
    ),
    "weights of 16 bits": (Epochs(), {"weights": torch.bfloat16}),
    "an average": (Epochs(decay=lambda _: 0.9), {"autocast": torch.bfloat16}),
    "a copy of the best weights": (Epochs(after_epoch=keep_a_copy), {"autocast": torch.bfloat16}),
    "a model that is pickled": (Epochs(with_batch_norm, before_update=pickle_it_whole), {"parts": 2}),
    "evaluations": (Epochs(with_batch_norm, after_epoch=partial(evaluate, True)), {"parts": 2}),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_trainings_pass(name):
    plain, changes = CORRECT[name]
    result = judged(plain, **changes)
    assert (outcome(result), result["judged_steps"][-1]) == ("pass", 39)
    assert result["checked_steps"] == 40, "it had to judge every step in a row"


def spike_once(step, model, optimizer):
    model[0].weight.grad.mul_(3 if step == 26 else 1)


def forget_the_moments(step, model, optimizer):
    for slots in optimizer.state.values() if step == 26 else ():
        slots["exp_avg"].zero_()


def raise_the_decay(step, model, optimizer):
    optimizer.param_groups[0]["weight_decay"] = 0.02 if step == 26 else 0.01


def leak_late(step, each):
    return torch.cat([steeper(each[:, :1], 1.2 if step >= 30 else 1), each[:, 1:]], 1).mean()


WRONG = {
    "one wrong gradient": ({"before_update": spike_once}, "gradient-scale at step 26"),
    "lost moments": ({"before_update": forget_the_moments}, "update-differs at step 26"),
    "another setting for one step": ({"before_update": raise_the_decay}, "update-differs at step 26"),
    "each epoch seeded alike": ({"after_epoch": lambda *_: torch.manual_seed(0)}, "inputs-differ at step 12"),
    "a knee": ({"schedule": partial(lr_scheduler.StepLR, step_size=33)}, "learning-rate at step 33"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_late_bug_is_named_at_its_step(name):
    changes, expected = WRONG[name]
    assert outcome(judged(Epochs(), parts=2, **changes)) == expected


def test_a_lasting_error_in_16_bits_is_found_and_said_to_be_perhaps_older():
    result = judged(Epochs(), autocast=torch.bfloat16, loss=leak_late)
    assert (result["verdict"], result["first"]["layer"]) == ("diverged", "2")
    assert 30 <= result["first"]["step"] <= 39
    assert "may have begun before" in result["cause"]["evidence"][-1]


def test_a_short_batch_that_is_divided_by_the_full_size():
    result = judged(Epochs(samples=200), autocast=torch.bfloat16, loss=lambda _, each: each.sum() / 64)
    assert outcome(result) == "gradient-scale at step 12"


def test_statistics_that_a_later_evaluation_spoils():
    def carelessly(epoch, model):
        with torch.no_grad():
            model.train(epoch == 1)(torch.ones(4, 8))
        model.train()

    result = judged(Epochs(with_batch_norm, after_epoch=partial(evaluate, True)), after_epoch=carelessly)
    assert (result["verdict"], result["first"]["step"]) == ("diverged", 24)


def test_masks_that_repeat_from_some_step_on():
    result = judged(Epochs(with_dropout), before_update=lambda step, *_: step >= 26 and torch.manual_seed(0))
    assert outcome(result) == "random-stream at step 28"


def test_a_buffer_that_turns_nan():
    def spoil(step, model, optimizer):
        model[2].running_var.mul_(math.nan if step == 26 else 1)

    assert outcome(judged(Epochs(with_batch_norm), before_update=spoil)) == "non-finite at step 26"


def train_a_probe():
    probe = nn.Linear(4, 1)
    probe.bias.grad = torch.ones(1)
    torch.optim.SGD(probe.parameters(), 0.1).step()


def test_a_later_training_of_other_parameters_is_no_pass():
    result = judged(Epochs(after_epoch=lambda epoch, _: train_a_probe() if epoch == 1 else None))
    assert (result["verdict"], len(unjudged(result, "training"))) == ("inconclusive", 1)


def fetching_ahead(parts):
    torch.manual_seed(0)
    model, samples = with_a_draw_a_call(), torch.randn(100, 8)
    optimizer, batch = torch.optim.Adam(model.parameters(), 3e-3), samples[:16]
    for _ in range(200):
        model.zero_grad()
        for x in batch.chunk(parts):
            (F.mse_loss(model(x), x[:, :4].sin()) / parts).backward()
        batch = samples[torch.randint(100, (16,))]
        optimizer.step()


def with_a_seldom_optimizer(parts):
    torch.manual_seed(0)
    model = mlp()
    often, seldom = (torch.optim.Adam(model[at].parameters(), 3e-3) for at in (0, -1))
    for step, batch in enumerate(torch.randn(200, 16, 8)):
        model.zero_grad()
        for x in batch.chunk(parts):
            (F.mse_loss(model(x), x[:, :4].sin()) / parts).backward()
        for optimizer in [often, seldom] if step % 3 == 0 else [often]:
            optimizer.step()


@pytest.mark.parametrize("loop", [fetching_ahead, with_a_seldom_optimizer])
def test_loops_of_other_forms_pass(loop):
    result = lockstep.diff(partial(loop, 1), partial(loop, 2), 3, speed=False, until=120).to_dict()
    assert (outcome(result), result["checked_steps"]) == ("pass", 120)


def test_what_only_the_reference_changes_is_found():
    plain = Epochs(with_batch_norm, after_epoch=partial(evaluate, False))
    assert judged(plain, after_epoch=partial(evaluate, True))["first"]["step"] == 12


def test_an_average_that_was_wrong_between_the_judged_steps():
    result = judged(Epochs(decay=lambda _: 0.95), decay=lambda step: 0.5 if step == 28 else 0.95)
    assert (result["verdict"], result["first"]["tensor"][:4]) == ("diverged", "ema/")


class Remembering(nn.Module):
    """Its state is no buffer, and follows from the weights of the step before."""

    def __init__(self):
        super().__init__()
        self.first, self.head, self.state = nn.Linear(8, 32), nn.Linear(32, 4), 0

    def forward(self, x):
        earlier, self.state = self.state, (3000 * self.first.weight.detach()[:, 0]).sin()
        return self.head(self.first(x).tanh() + earlier)


def test_a_state_that_cannot_be_taken_over_has_every_step_judged_in_a_row():
    result = judged(Epochs(Remembering), until=14, autocast=torch.bfloat16)
    assert (outcome(result), result["judged_steps"]) == ("pass", list(range(14)))


def on_a_plateau(dtype, broken_at=None, probe_at=None):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-2)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0)
    x = torch.randn(16, 8)
    for step in range(200):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.l1_loss(model(x).float(), x[:, :4].sin())
        (loss * (math.nan if step == broken_at else 1)).backward()
        optimizer.step()
        schedule.step(loss.item())
        if step == probe_at:
            train_a_probe()


def test_a_schedule_that_watches_the_loss_is_no_divergence():
    pair = partial(on_a_plateau, None), partial(on_a_plateau, torch.bfloat16)
    result = lockstep.diff(*pair, 2, speed=False, until=150).to_dict()
    assert (result["verdict"], unjudged(result, "steps")) == ("inconclusive", ["the steps from 2 on"])
    result = lockstep.diff(pair[0], partial(pair[1], 120), 2, speed=False, until=150, allow="steps").to_dict()
    assert outcome(result) == "non-finite at step 120"


def test_allowing_the_later_steps_does_not_allow_a_later_training():
    pair = [partial(on_a_plateau, dtype, probe_at=130) for dtype in (None, torch.bfloat16)]
    result = lockstep.diff(*pair, 2, speed=False, until=150, allow="steps").to_dict()
    assert result["verdict"] == "inconclusive"
    assert (len(unjudged(result, "steps")), len(unjudged(result, "training"))) == (1, 1)


@pytest.mark.parametrize(
    "how", ["ddp", "fsdp", *(pytest.param(how, marks=pytest.mark.slow) for how in ("tensor", "pipeline"))]
)
def test_two_ranks(how):
    result = lockstep.diff(partial(train, "plain"), partial(on_two_ranks, how), 2, speed=False, until=9).to_dict()
    if not (how == "fsdp" and torch.__version__.startswith("2.8.")):  # as in test_diff_commands.py
        assert (outcome(result), result["judged_steps"], result["checked_steps"]) == ("pass", [0, 1, 8], 9)


def test_a_function_that_stalls_is_ended():
    stalling = Epochs(before_update=lambda step, *_: time.sleep(1000 if step == 9 else 0))
    result = lockstep.diff(Epochs(), stalling, 2, speed=False, until=12, timeout=8).to_dict()
    assert result["verdict"] == "error"
    assert "took no step for 8 seconds" in result["reason"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--timeout", "1"], "the candidate took no step for 1 second"),
        (["--steps", "9", "--until", "8"], "--until 8 comes before the end of --steps 9"),
    ],
)
def test_a_command_that_stalls_or_is_asked_for_too_little(words, said):
    done = subprocess.run([PROGRAM, "diff", "true", "sleep 1000", *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert said in done.stdout + done.stderr

"""A pass means what it says: what was not judged is listed, and what could hide a bug is no pass."""

import copy
import errno
import json
import os
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import Apply, Loop, adamw, judged, mlp, regression, steeper, without_cuts
from sharded import on_two_ranks
from support import outcome, unjudged
from torch import nn

import lockstep


def request():
    return json.loads(os.environ["LOCKSTEP_RUN"])


def test_a_difference_that_only_float64_shows_diverges():
    result = judged(Loop(lambda: mlp(nn.GELU())), model=lambda: mlp(nn.GELU("tanh")), autocast=True)
    assert outcome(result) == "forward-differs at step 0"


def test_a_table_that_one_side_rounded_before_it_was_widened_is_measured():
    def model(table):
        return lambda: mlp(Apply(lambda x: x * table))

    angles = torch.arange(1.0, 33)
    result = judged(Loop(model(angles.sin().exp() ** 3)), model=model((3 * angles.sin()).exp()))
    assert (outcome(result), unjudged(result, "rounded")) == ("pass", ["the logic"])


class Adapted(nn.Module):
    def __init__(self, dead):
        super().__init__()
        self.down, self.up, self.dead = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False), dead
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        change = self.up(self.down(x))
        return x + (change - change.detach() if self.dead else change)


@pytest.mark.parametrize(("dead", "expected"), [(False, "pass"), (True, "forward-differs at step 1")])
def test_a_branch_behind_zeros_is_judged(dead, expected):
    plain = Loop(lambda: mlp(Adapted(False)), lambda model: [torch.optim.AdamW(model[2].parameters(), 1e-6)])
    assert outcome(judged(plain, model=lambda: mlp(Adapted(dead)), autocast=True)) == expected


class Tempered(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.net, self.temperature, self.error = mlp(), nn.Parameter(torch.tensor(1.0)), error

    def forward(self, x):
        y = self.net(x)
        return y * steeper(self.temperature, 1 + self.error * (y.dtype == torch.bfloat16))


def test_the_resolution_holds_for_a_scalar():
    plain = Loop(partial(Tempered, 0))
    result = judged(plain, autocast=True)
    assert (outcome(result), result["judged_steps"]) == ("pass", [0, 1, 2])
    assert not {"coarse", "cancels"} & {entry["kind"] for entry in result["unjudged"]}
    planted = judged(plain, model=partial(Tempered, result["working_resolution"]), autocast=True)
    assert planted["first"]["tensor"] == "grad/temperature"


def test_an_error_in_a_faint_part_of_a_fused_projection_is_found():
    def model(error):
        def split(x):
            faint, loud = x.chunk(2, -1)
            return 0.01 * steeper(faint, 1 + error * (x.dtype == torch.bfloat16)) + loud

        return lambda: nn.Sequential(nn.Linear(8, 128), Apply(split), nn.Tanh(), nn.Linear(64, 4))

    result = judged(Loop(model(0)), model=model(0.05), autocast=True)
    assert (result["first"]["layer"], "in the columns 0 to" in result["cause"]["evidence"][0]) == ("0", True)


class Counting(nn.Module):
    def __init__(self, narrow):
        super().__init__()
        self.narrow = narrow
        self.register_buffer("total", torch.full((32,), 1000.0))

    def forward(self, x):
        total = self.total + x.detach().abs().float().mean(0)
        self.total.copy_(total.to(x.dtype) if self.narrow else total)
        return x


@pytest.mark.parametrize(("narrow", "expected"), [(False, "pass"), (True, "stale-state at step 0")])
def test_a_float32_buffer_is_judged_sharply_under_bfloat16(narrow, expected):
    plain = Loop(lambda: mlp(Counting(False)))
    assert outcome(judged(plain, model=lambda: mlp(Counting(narrow)), autocast=True)) == expected


def test_a_custom_function_with_float32_buffers_runs_in_float64():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return torch.mm(x, weight.T, out=torch.empty(len(x), len(weight), dtype=torch.float32))

        @staticmethod
        def backward(ctx, slope):
            x, weight = ctx.saved_tensors
            return slope @ weight, torch.zeros(weight.shape, dtype=torch.float32).addmm_(slope.T, x)

    class Head(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight)

    plain = Loop(lambda: nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4, bias=False)))
    result = judged(plain, model=lambda: nn.Sequential(nn.Linear(8, 32), Head(32, 4, bias=False)))
    assert (outcome(result), result["resolution"] < 1e-9) == ("pass", True)


def test_a_coarse_pass_is_inconclusive_until_it_is_allowed():
    def model(factor):
        return lambda: mlp(
            Apply(lambda x: x * factor / factor), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        )

    plain = Loop(model(1))
    fast = Loop(model(3), wrap=without_cuts, autocast=True)
    refused = lockstep.diff(plain, fast, 2, False, max_resolution=0.1)
    assert (refused.verdict, "add --allow coarse." in str(refused)) == ("inconclusive", True)
    allowed = lockstep.diff(plain, fast, 2, False, allow="coarse").to_dict()
    assert (outcome(allowed), allowed["coarse"]) == ("pass", True)
    assert unjudged(allowed, "coarse") == allowed["coarser_tensors"] != []


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="--allow everything is no kind; use one of rerun"):
        lockstep.diff(Loop(), Loop(), allow="everything")


@pytest.mark.parametrize("failure", [RuntimeError("it broke"), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("in_16_bits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_failing_rerun_turns_a_divergence_into_a_pass(failure, in_16_bits):
    """The first bug shows in float64 alone, and the second in the layers alone."""
    runs, failing = [], None

    def side(loop):
        runs.append(loop)
        if len(runs) == failing:
            raise failure
        loop()

    def bug(x):
        return steeper(x, 1 + (0.03 * (x.dtype == torch.bfloat16) if in_16_bits else 1e-6))

    plain, fast = Loop(lambda: mlp(nn.Identity())), Loop(lambda: mlp(Apply(bug)), autocast=in_16_bits)

    def verdict():
        runs.clear()
        return lockstep.diff(partial(side, plain), partial(side, fast), 1, False).verdict

    assert verdict() == "diverged"
    verdicts = set()
    for failing in range(1, len(runs) + 1):  # noqa: B007
        verdicts.add(verdict())
    assert verdicts - {"diverged"} == ({"error"} if isinstance(failure, OSError) else {"error", "inconclusive"})


def test_a_rerun_that_fails_is_listed_with_its_error():
    def loss(model, x):
        assert not request()["float64"], "no doubles here"
        return regression(model, x)

    refused = judged(Loop(), loss=loss, parts=2)
    assert outcome(refused).startswith("inconclusive")
    assert "no doubles here" in refused["reason"]
    assert "add --allow rerun" in refused["reason"]


@pytest.mark.parametrize("rates", [[1e-5 * 1.2**step for step in range(30)], [0.1] * 8], ids=["finder", "stage"])
def test_a_first_training_does_not_stand_in_for_a_second(rates):
    def train(weight):
        torch.manual_seed(0)
        model = mlp()
        for stage, factor in ((rates, 1), ([0.1] * 8, weight)):
            optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
            for optimizer.param_groups[0]["lr"] in stage:
                optimizer.zero_grad()
                (factor * regression(model, torch.randn(16, 8))).backward()
                optimizer.step()

    result = lockstep.diff(partial(train, 1), partial(train, 2), speed=False).to_dict()
    assert (result["verdict"], len(unjudged(result, "training"))) == ("inconclusive", 1)
    assert result["judged"]["training"].startswith("test_unjudged.py:")


@pytest.mark.parametrize(("resets", "verdict"), [(True, "inconclusive"), (False, "identical")])
def test_new_weights_begin_another_training_and_a_warm_up_does_not(resets, verdict):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := mlp()).parameters())
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 1e-3 * 1.5 ** min(step, 8)
            if resets and step == 10:
                model[0].reset_parameters()
            optimizer.zero_grad()
            regression(model, torch.randn(16, 8)).backward()
            optimizer.step()

    assert lockstep.diff(train, train, speed=False).verdict == verdict


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [("nan", "non-finite at step 7"), ("ends", "it ends after 7 updates"), ("strays", "away from those")],
)
def test_a_timed_run_must_be_the_training_that_was_judged(trouble, expected):
    def train(trouble):
        torch.manual_seed(0)
        optimizer = adamw(model := mlp())[0]
        for step, x in enumerate(torch.randn(7 if trouble == "ends" else 20, 16, 8)):
            optimizer.zero_grad()
            strays = trouble == "strays" and "timing" in request()
            loss = regression(model, 2 * x if strays else x)
            (loss * (torch.nan if trouble == "nan" and step == 7 else 1)).backward()
            optimizer.step()

    result = lockstep.diff(partial(train, None), partial(train, trouble), 5).to_dict()
    assert expected in outcome(result)
    assert "speed" not in result


@pytest.mark.parametrize(
    ("layout", "fault", "expected"),
    [
        ("flat", "", "pass"),
        ("flat", "-doubled", "gradient-differs at step 0"),  # in half of a weight
        ("flat-dealt", "", "pass"),
        ("flat-dealt", "-doubled", "gradient-scale at step 0"),
    ],
)
def test_flat_shards_are_compared_on_every_rank(layout, fault, expected):
    result = lockstep.diff(partial(on_two_ranks, layout), partial(on_two_ranks, layout + fault), 2, speed=False)
    assert outcome(result.to_dict()) == expected


@pytest.mark.parametrize("name", ["Average", "ExponentialMovingAverage"])
@pytest.mark.parametrize(("decay", "expected"), [(0.999, "pass"), (0.99, "stale-state at step 1")])
def test_an_average_that_its_first_update_makes_is_compared(name, decay, expected):
    def train(decay):
        torch.manual_seed(0)
        optimizer, average = adamw(model := mlp())[0], type(name, (), {})()
        average.shadow_params = {}
        for x in torch.randn(3, 16, 8):
            optimizer.zero_grad()
            regression(model, x).backward()
            optimizer.step()
            for key, weight in model.named_parameters():
                average.shadow_params.setdefault(key, weight.detach().clone()).lerp_(weight.detach(), 1 - decay)

    result = lockstep.diff(partial(train, 0.999), partial(train, decay), 3, False)
    assert outcome(result.to_dict()) == expected
    assert result.verdict == "diverged" or "and their EMA in" in str(result)


def train_with_average(form, decay, with_buffers=True):
    torch.manual_seed(0)
    model = nn.Sequential(mlp(nn.BatchNorm1d(32)), nn.Linear(4, 4))
    optimizer, part = adamw(model)[0], model if form == "flat" else model[0]
    average = copy.deepcopy(list(part.parameters()) if form == "parameters" else part)
    if form == "flat":
        average = nn.utils.parameters_to_vector(part.parameters()).detach()
    for x in torch.randn(3, 16, 8):
        optimizer.zero_grad()
        regression(model, x).backward()
        optimizer.step()
        with torch.no_grad():
            if form == "flat":
                average.lerp_(nn.utils.parameters_to_vector(part.parameters()), 1 - decay)
                continue
            slow = list(average.parameters()) if form == "module" else average
            torch._foreach_lerp_(slow, list(part.parameters()), 1 - decay)
            if form == "module" and with_buffers:
                average[2].running_var.lerp_(part[2].running_var, 1 - decay)


@pytest.mark.parametrize("form", ["module", "parameters", "flat"])
@pytest.mark.parametrize(("decay", "expected"), [(0.9, "pass"), (0.8, "stale-state at step 0")])
def test_an_average_of_a_part_or_in_one_tensor_is_compared(form, decay, expected):
    result = lockstep.diff(partial(train_with_average, form, 0.9), partial(train_with_average, form, decay), 2, False)
    assert (outcome(result.to_dict()), result.to_dict()["judged"]["ema"] is None) == (expected, False)


def test_the_buffers_of_an_average_are_compared():
    plain = partial(train_with_average, "module", 0.9)
    result = lockstep.diff(plain, partial(plain, with_buffers=False), 2, False).to_dict()
    assert result["first"]["tensor"] == "ema/0.2.running_var"


def test_a_teacher_under_autocast_does_not_cost_the_logic_check():
    def distilling(weight):
        torch.manual_seed(2)
        teacher = mlp().requires_grad_(False)
        return lambda model, x: F.mse_loss(teacher(x), model(x)) * weight

    plain = Loop(loss=distilling(1))
    assert judged(plain, autocast=True)["checks"][0]["precision"] == "float64"
    assert judged(plain, loss=distilling(1.001), autocast=True)["verdict"] == "diverged"


def test_an_average_on_one_side_is_no_pass():
    result = judged(Loop(decay=0.9), decay=None)
    assert (result["verdict"], unjudged(result, "average")) == ("inconclusive", ["ema"])


class Centred(nn.Module):
    """Its first batch sets it. Until then it holds whatever was in the memory."""

    def __init__(self, rows):
        super().__init__()
        self.shift, self.rows = nn.Parameter(torch.full((32,), time.time() % 1)), rows

    def forward(self, x):
        if self.rows:
            self.shift.data.copy_(-x[: self.rows].detach().mean(0))
            self.rows = 0
        return (x + self.shift).tanh()


@pytest.mark.parametrize(("rows", "expected"), [(16, "pass"), (8, "initial-state-differs at step 0")])
def test_state_counts_once_it_has_been_set(rows, expected):
    def reordered(model, x):
        return (model(x) - x[:, :4].sin()).square().sum(1).mean() / 4

    result = judged(Loop(lambda: mlp(Centred(16))), model=lambda: mlp(Centred(rows)), loss=reordered)
    assert outcome(result) == expected


class WithJacobian(nn.Linear):
    def __init__(self, detached):
        super().__init__(32, 32)
        self.detached = detached

    def forward(self, x):
        probe = x.detach().requires_grad_() if self.detached else x
        y = super().forward(probe).tanh()
        (slope,) = torch.autograd.grad(y.sum(), probe, retain_graph=True)
        return (super().forward(x).tanh() if self.detached else y) * slope.detach()


def test_a_derivative_within_the_forward_pass_is_not_taken_for_the_gradient():
    assert outcome(judged(Loop(lambda: mlp(WithJacobian(False))), model=lambda: mlp(WithJacobian(True)))) == "pass"


def test_a_small_parameter_may_be_differentiated_within_the_forward_pass():
    class Sharpened(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return y * torch.autograd.grad(y.mean(), self.bias, retain_graph=True)[0]

    plain = Loop(lambda: nn.Sequential(nn.Linear(8, 32), Sharpened(32, 4)))
    assert outcome(judged(plain, loss=lambda model, x: 3 * regression(model, x) / 3)) == "pass"


def test_a_probe_leaves_a_size_in_a_buffer_alone():
    def model():
        sized = Apply(lambda x: F.silu(x.view(len(x), int(sized.width.min()))))
        sized.register_buffer("width", torch.full((16,), 32.0))
        return mlp(sized)

    result = judged(Loop(model), parts=2)
    assert (outcome(result), unjudged(result, "rerun")) == ("pass", [])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.lstm(x.unflatten(1, (2, 4)))[0][:, -1])


def test_a_recurrent_layer_that_gets_the_data_itself_runs_in_float64_and_leaves_no_patch():
    engine = torch.autograd._engine_run_backward
    assert outcome(judged(Loop(Recurrent), parts=2)) == "pass"
    assert torch.autograd._engine_run_backward is engine

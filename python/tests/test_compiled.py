"""The layers of compiled code."""

import os
import shlex
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from check_torch import faults_of_watching
from loops import Apply, steeper
from support import outcome, unjudged
from torch import nn

import lockstep


def wrong_in_16_bits(factor):
    return Apply(lambda x: steeper(x, factor if x.dtype == torch.bfloat16 else 1))


class Residual(nn.Sequential):
    recomputes = False

    def forward(self, x):
        inner = super().forward
        return x + (torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False) if self.recomputes else inner(x))


def block(factor=1):
    return Residual(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), wrong_in_16_bits(factor), nn.Linear(32, 32))


def dense(factor):
    return nn.Sequential(nn.Linear(32, 32), block(), block(factor), nn.Linear(32, 4))


def clones(factor):
    """Two blocks with the same weights."""
    model = dense(factor)
    model[2].load_state_dict(model[1].state_dict())
    return model


def used_twice(factor):
    shared = block()
    return nn.Sequential(nn.Linear(32, 32), shared, block(factor), shared, nn.Linear(32, 4))


def recomputing(factor):
    model = dense(factor)
    model[1].recomputes = model[2].recomputes = True
    return model


def convolutions(factor):
    def stage(factor):
        return nn.Sequential(
            nn.Identity(), nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(), wrong_in_16_bits(factor)
        )

    return nn.Sequential(nn.Identity(), stage(1), stage(factor), stage(1), nn.Linear(32, 4))


def whole(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def regions(model, backend):
    for each in model[1:3]:
        each.compile(backend=backend)
    return model


def dynamic_with_a_break(model, backend):
    model[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(model, backend=backend, dynamic=True)


@dataclass
class Training:
    model: object
    factor: float = 1
    compile: object = None
    backend: str = "aot_eager"
    parts: int = 1

    def __call__(self):
        torch.manual_seed(0)
        model = self.model(self.factor)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        model = self.compile(model, self.backend) if self.compile else model
        for rows in (16, 12):
            optimizer.zero_grad()
            for x in torch.randn(rows, 8, 32).chunk(self.parts):
                with torch.autocast("cpu", torch.bfloat16, enabled=self.compile is not None):
                    loss = F.mse_loss(model(x).float(), x[..., :4].sin())
                (loss / self.parts).backward()
            optimizer.step()


INDUCTOR = {"compile": whole, "backend": "inductor"}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        *((model, {"compile": whole}) for model in (dense, clones, used_twice, recomputing, convolutions)),
        (dense, {"compile": whole, "parts": 2}),
        (dense, {"compile": regions}),
        (dense, {"compile": dynamic_with_a_break}),
        *(pytest.param(model, INDUCTOR, marks=pytest.mark.slow) for model in (dense, recomputing, convolutions)),
    ],
)
def test_correct_code_passes_sharply_and_an_error_is_located(model, changes):
    plain = Training(model)
    result = lockstep.diff(plain, replace(plain, **changes), 2, speed=False).to_dict()
    assert outcome(result) == "pass"
    eager = lockstep.diff(plain, replace(plain, compile=lambda model, _: model), 2, speed=False).to_dict()
    assert result["working_resolution"] < 1.5 * eager["working_resolution"]
    result = lockstep.diff(plain, replace(plain, factor=1.03, **changes), 2, speed=False).to_dict()
    assert result["first"]["layer"] == ("2.2" if model is convolutions else "2.1")


def faint_branch(factor):
    """Its last layer is wrong in 16 bits, and gives far less than the stream that it is added to."""
    model = dense(1)
    model[2][4].register_forward_hook(lambda *x: x[2] + (x[2].itemsize == 2) * (factor - 1) * x[2].detach().roll(1, -1))
    for each in model[2][4].parameters():
        each.data /= 8
    return model


def around_the_call(model, backend):
    return torch.compile(lambda x: model(x), backend=backend)  # noqa: PLW0108


@pytest.mark.parametrize("how", [whole, around_the_call])
def test_an_error_in_a_faint_residual_branch_is_located(how):
    result = lockstep.diff(Training(faint_branch), Training(faint_branch, 1.05, how), 1, speed=False).to_dict()
    assert (outcome(result), result["first"]["layer"]) == ("forward-differs at step 0", "2.4")


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.05, "forward-differs at step")])
def test_later_steps_have_a_twin_too(factor, expected):
    def train(factor, compiles):
        torch.manual_seed(0)
        strength = torch.tensor(1.0)
        model = faint_branch(strength)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        model = whole(model, "aot_eager") if compiles else model
        for step, x in enumerate(torch.randn(8, 16, 8, 32)):
            strength.fill_(factor if step >= 4 else 1)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=compiles):
                loss = F.mse_loss(model(x).float(), x[..., :4].sin())
            loss.backward()
            optimizer.step()

    result = lockstep.diff(partial(train, 1, False), partial(train, factor, True), 1, speed=False, until=8).to_dict()
    assert outcome(result).startswith(expected)
    assert result.get("first", {}).get("layer") == (None if factor == 1 else "2.4")


def test_compiled_code_updates_its_scalars_in_float64_too():
    def train(compile_):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        model.register_buffer("warmth", torch.tensor(1.1))
        model.register_forward_pre_hook(lambda *_: (model.warmth.mul_(1.01), None)[1])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        call, update = compile_(model), compile_(optimizer.step)
        for x in torch.randn(2, 8, 8):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            update()

    fast = partial(train, partial(torch.compile, backend="aot_eager"))
    assert outcome(lockstep.diff(partial(train, lambda each: each), fast, 2, speed=False).to_dict()) == "pass"


def only_when(compiling, effect):
    def change(model, backend):
        model[2][3] = Apply(lambda x: effect(x) if torch.compiler.is_compiling() == compiling else x)
        return whole(model, backend)

    return lockstep.diff(Training(dense), Training(dense, compile=change), 2, speed=False)


def test_an_error_of_the_compiler_is_not_passed_on_the_word_of_the_twin():
    result = only_when(True, wrong_in_16_bits(1.03))
    assert result.to_dict()["first"]["layer"] == "2.1"
    assert "Without torch.compile, the candidate's layers agree." in str(result)


def test_code_that_runs_only_compiled_passes_without_a_twin():
    def refuse(x):
        if x.dtype == torch.bfloat16:
            raise NotImplementedError("no eager kernel")
        return x

    result = only_when(False, refuse).to_dict()
    assert outcome(result) == "pass"
    assert "the layers without torch.compile" in unjudged(result, "check")


def test_a_compiled_reference_has_layers_too():
    plain = Training(dense, compile=whole)
    assert lockstep.diff(plain, replace(plain, factor=1.03), 2, speed=False).to_dict()["first"]["layer"] == "2.1"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_watching_changes_no_graph_and_no_bit(backend):
    assert faults_of_watching(backend) == []


def test_a_script_may_configure_inductor_after_it_has_imported_torch():
    script = """
import os, torch
os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
from torch._inductor import config
assert config.max_autotune
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(4, 2)).sum().backward()
optimizer.step()
"""
    command = shlex.join([sys.executable, "-c", script])
    assert outcome(lockstep.diff(command, command, 1, speed=False, seed=0, logic=False).to_dict()) == "pass"


ON_TWO_RANKS = """
import sys, torch
from torch.distributed.fsdp import fully_shard
from test_compiled import dense

wrapper, factor = sys.argv[1], float(sys.argv[2])
torch.manual_seed(0)
model, rank, ranks = dense(factor), 0, 1
if wrapper != "plain":
    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), 2
if wrapper == "ddp":
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="aot_eager")
if wrapper == "fsdp":
    for block in model[1:3]:
        block.compile(backend="aot_eager")
        fully_shard(block)
    fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for batch in torch.randn(2, 16, 8, 32):
    x = batch.chunk(ranks)[rank]
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=ranks > 1):
        loss = torch.nn.functional.mse_loss(model(x).float(), x[..., :4].sin())
    loss.backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_compiled_code_has_layers_on_several_ranks(wrapper, tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(ON_TWO_RANKS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]

    def judged(factor):
        commands = [sys.executable, str(script), "plain", "1"], [*torchrun, str(script), wrapper, factor]
        return lockstep.diff(*map(shlex.join, commands), 2, speed=False, logic=False).to_dict()

    assert outcome(judged("1")) == "pass"
    assert judged("1.03")["first"]["layer"] == "2.1"

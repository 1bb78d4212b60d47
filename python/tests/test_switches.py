"""`diff` with one command, which it holds to itself without PyTorch's speed-ups."""

import inspect
import shlex
import sys
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from loops import steeper
from support import outcome, run
from torch import nn

import lockstep


class Attending(nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        attended = F.scaled_dot_product_attention(*self.qkv(x).unsqueeze(1).chunk(3, -1)).squeeze(1)
        hidden = self.up(attended)
        return self.down(steeper(F.gelu(hidden), 1.1 if self.wrong(hidden) else 1))


@dataclass
class Script:
    """It has no flag for its speed-ups, and sets no seed."""

    wrong: object = lambda hidden: False
    mixed: bool = True

    def __call__(self):
        model = Attending(self.wrong)
        has_fused = "fused" in inspect.signature(torch.optim.AdamW).parameters
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **{"fused": True} if has_fused else {})
        model = torch.compile(model, backend="aot_eager")
        assert model._orig_mod
        for x in torch.randn(4, 4, 16, 32):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                loss = F.mse_loss(model(x).float(), x.sin())
            loss.backward()
            optimizer.step()


def test_it_says_what_it_has_switched_off_and_switches_it_on_again():
    before = torch.optim.Adam.__init__, torch.autocast.__init__, F.scaled_dot_product_attention, torch.compile
    result = lockstep.diff(Script(), steps=2, speed=False).to_dict()
    assert outcome(result) == "pass"
    assert (
        "The reference is the same training without: compile, attention, fused-optimizer, autocast." in result["notes"]
    )
    assert before == (torch.optim.Adam.__init__, torch.autocast.__init__, F.scaled_dot_product_attention, torch.compile)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("wrong", "switch"),
    [
        (lambda hidden: torch.compiler.is_compiling(), "compile"),
        (lambda hidden: hidden.dtype == torch.bfloat16, "autocast"),  # which the reference runs too, for its own error
    ],
)
def test_a_divergence_gets_its_layer_and_its_switch(wrong, switch):
    result = lockstep.diff(Script(wrong), steps=2, speed=False).to_dict()
    assert (result["first"]["layer"], result["cause"]["switch"]) == ("up", switch)


def test_a_bug_that_both_sides_have_in_16_bits_does_not_excuse_itself():
    script = Script(lambda hidden: hidden.dtype == torch.bfloat16)
    result = lockstep.diff(replace(script, mixed=False), script, steps=2, speed=False, seed=0).to_dict()
    assert result["first"]["layer"] == "up"


def test_a_command_without_a_speed_up_proves_nothing():
    script = "import torch; m = torch.nn.Linear(2, 2); o = torch.optim.SGD(m.parameters(), 0.1); "
    script += "m(torch.randn(4, 2)).sum().backward(); o.step()"
    result = run("diff", shlex.join([sys.executable, "-c", script]), "--steps=1", "--no-speed", "--no-logic")
    assert outcome(result).startswith("inconclusive: The training uses nothing that lockstep can switch off")


@pytest.mark.parametrize("call", ["m = torch.compile(m, backend=double)", "m.compile(backend=double)"])
def test_a_backend_that_is_a_function_is_switched_off_too(call):
    script = "import torch; m = torch.nn.Linear(2, 2); o = torch.optim.SGD(m.parameters(), 0.1); "
    script += "m.register_forward_hook(lambda *x: x[2].sin()); "
    script += f"double = lambda graph, _: lambda *x: [2 * each for each in graph(*x)]; {call}; "
    script += "m(torch.randn(4, 2)).sum().backward(); o.step()"
    result = run("diff", shlex.join([sys.executable, "-c", script]), "--steps=1", "--no-speed", "--no-logic")
    assert outcome(result) == "forward-differs at step 0"

"""The random numbers of Inductor's own generator."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from loops import Apply
from support import outcome
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep


def of_every_kind(x):
    x = F.dropout(x.transpose(0, 1), 0.3).transpose(0, 1)
    x = x + 0.5 * (x.mT + torch.randn_like(x.mT, dtype=torch.float32)).mT
    x = x * (torch.rand(len(x), 1, 1) > 0.2) * torch.empty(32).uniform_(1, 2)
    return x + torch.randint(3, (len(x), 1, 1)) + x.new_empty(len(x), 1, 1).bernoulli_(0.5)


def dropped(x):
    return F.dropout(x, 0.3).tanh()


def recomputed(x):
    return checkpoint(dropped, x, use_reentrant=False)


def other_numbers_going_back(graph):
    if any(node.name.startswith("tangents") for node in graph.nodes):
        for node in graph.find_nodes(op="call_function", target=torch.ops.prims.inductor_random.default):
            with graph.inserting_before(node):
                seed = graph.call_function(torch.ops.aten.add.Tensor, (node.args[1], 1))
            seed.meta = dict(node.args[1].meta)
            node.update_arg(1, seed)


@dataclass
class Training:
    noise: object
    compile: dict | None = None
    mixed: bool = False

    def __call__(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), Apply(self.noise), nn.Linear(32, 4))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        model = model if self.compile is None else torch.compile(model, **self.compile)
        for _ in range(2):
            x = torch.randn(16, 64, 32)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                loss = F.mse_loss(model(x).float(), x[..., :4].sin())
            loss.backward()
            optimizer.step()


def judged(plain, **changes):
    return lockstep.diff(plain, replace(plain, **changes), 2, speed=False).to_dict()


@pytest.mark.parametrize(("noise", "settings"), [(of_every_kind, {"dynamic": True}), (recomputed, {})])
def test_the_reference_gets_its_numbers(noise, settings):
    result = judged(Training(noise), compile=settings, mixed=True)
    assert outcome(result) == "pass"
    assert result["working_resolution"] < 0.03


def test_a_backward_pass_that_makes_other_numbers_diverges():
    result = judged(Training(recomputed), compile={"options": {"post_grad_custom_post_pass": other_numbers_going_back}})
    assert outcome(result) == "gradient-differs at step 0"


def test_another_rate_diverges():
    assert judged(Training(dropped), noise=lambda x: F.dropout(x, 0.31).tanh(), compile={})["verdict"] == "diverged"


def test_numbers_that_cannot_be_read_are_no_alarm():
    result = judged(Training(lambda x: x * torch.bernoulli(x.detach().sigmoid())), compile={})
    assert result["verdict"] == "inconclusive"
    assert "fallback_random" in result["reason"]


def test_dropout_that_is_written_by_hand_is_no_alarm():
    result = judged(Training(dropped), noise=lambda x: (x * (torch.rand_like(x) > 0.3) / 0.7).tanh())
    assert result["verdict"] == "inconclusive"
    assert "could not be replayed" in result["reason"]

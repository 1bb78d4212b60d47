"""diff_call on modules: it names the layer, however the two sides split their calls."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loops import steeper
from test_calls import judged, kinds, normal, place
from torch import nn


class Decoder(nn.Module):
    """It takes `chunk` tokens at a time, with a cache. From the position `lag` on, a token misses its own key."""

    def __init__(self, chunk=None, lag=99, autocast=False, flat=False):
        super().__init__()
        torch.manual_seed(0)
        self.chunk, self.lag, self.autocast, self.flat = chunk, lag, autocast, flat
        self.embed, self.qkv, self.out = nn.Embedding(50, 32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.head = nn.Linear(32, 64), nn.Linear(64, 50)

    def forward(self, tokens):
        keys, values, results, begin = [], [], [], 0
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            for part in tokens.split(self.chunk or tokens.shape[1], 1):
                x, places = self.embed(part), torch.arange(begin, begin := begin + part.shape[1])
                q, k, v = self.qkv(x).chunk(3, -1)
                keys, values = [*keys, k], [*values, v]
                seen = torch.arange(begin) <= places[:, None] - (places[:, None] >= self.lag).long()
                x = x + self.out(F.scaled_dot_product_attention(q, torch.cat(keys, 1), torch.cat(values, 1), seen))
                hidden = self.up(x.flatten(0, 1)).unflatten(0, part.shape) if self.flat else self.up(x)
                results.append(self.head(F.gelu(hidden)))
        return torch.cat(results, 1).float().log_softmax(-1)


TOKENS = torch.randint(50, (4, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("plain", "fast"), [(None, 1), (1, None), (None, 5)])
def test_a_side_may_go_token_by_token(plain, fast, gradients, flat):
    with torch.set_grad_enabled(gradients):
        right = judged(Decoder(plain, flat=flat), Decoder(fast, autocast=True, flat=flat), TOKENS)
        wrong = judged(Decoder(plain, flat=flat), Decoder(fast, 8, autocast=True, flat=flat), TOKENS)
    assert right["verdict"] == "equivalent", right
    assert right["working_precision"] == "bfloat16"
    assert right["working_resolution"] < 0.05
    assert ("check" in kinds(right)) != gradients
    assert (place(wrong), wrong["first"]["layer"]) == ("forward-differs", "out")
    assert "test_call_modules.py:" in wrong["first"]["line"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 4)
    )


X = normal(32, 16)


def test_a_wrong_gradient_is_located_in_a_model_of_16_bits():
    plain, fast = network(), network().bfloat16()
    call = lambda x: fast(x.bfloat16())  # noqa: E731
    assert judged(plain, call, X)["working_precision"] == "bfloat16"
    fast[4].register_forward_hook(lambda _, __, output: steeper(output, 1.05))
    assert judged(plain, call, X)["first"]["layer"] == "3"


def test_the_users_modules_stay_as_they_are():
    model = network()
    model[0].weight.grad = gradient = torch.ones(64, 16)
    before = copy.deepcopy(model.state_dict())
    result = judged(model, torch.autocast("cpu", torch.bfloat16)(lambda x: model(x)), X, speed=True)  # noqa: PLW0108
    assert result["verdict"] == "equivalent"
    assert all(
        torch.equal(each, before[name]) and each.dtype == before[name].dtype
        for name, each in model.state_dict().items()
    )
    assert [each.grad is None for each in model.parameters()] == [False] + [True] * 7
    assert model[0].weight.grad is gradient
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_statistics_are_results_too():
    fast = network()
    fast[1].momentum = 0.2
    assert judged(network(), fast, X)["first"]["tensor"] == "output/buffers.1.running_mean"


def test_other_weights_are_told_from_a_wrong_formula():
    fast = network()
    fast[3].weight.data.mul_(1.5)
    assert place(judged(network(), fast, X)) == "initial-state-differs"
    assert place(judged(network(), fast, X, allow="initial-state")) == "identical"


def test_a_parameter_without_a_namesake_is_not_passed_over():
    class Split(nn.Module):
        def __init__(self, whole):
            super().__init__()
            self.halves = nn.ParameterList(each.clone() for each in whole.weight.detach().chunk(2))

        def forward(self, x):
            return torch.cat([x @ each.T for each in self.halves], 1)

    whole = nn.Linear(16, 8, bias=False)
    assert place(judged(whole, Split(whole), X)) == "inconclusive"
    assert judged(whole, Split(whole), X, allow="parameters")["verdict"] in ("identical", "equivalent")


def test_a_fast_path_that_watching_switches_off_is_judged_too():
    class Shy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if torch.overrides.has_torch_function((x,)) else 1.01)

    plain, fast = nn.Linear(16, 8), Shy(16, 8)
    fast.load_state_dict(plain.state_dict())
    assert place(judged(plain, fast, X)) == "forward-differs"


def test_compiled_code_has_layers():
    class Steep(nn.Tanh):
        def forward(self, x):
            return 1.02 * super().forward(x)

    fast = network()
    assert judged(network(), torch.compile(fast, backend="aot_eager"), X)["verdict"] in ("identical", "equivalent")
    fast[4] = Steep()
    assert judged(network(), torch.compile(fast, backend="aot_eager"), X)["first"]["layer"] == "5"


PLAIN = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
FAST, DROPOUT = copy.deepcopy(PLAIN), nn.Dropout(0.1)


def test_modules_are_found_in_a_comprehension():
    before = torch.get_rng_state()
    result = judged(
        lambda x: torch.cat([DROPOUT(PLAIN(each)) for each in x.chunk(2)]),
        lambda x: torch.cat([DROPOUT(FAST(each)) for each in x.chunk(2)]),
        normal(16, 8),
    )
    assert place(result) == "identical"
    assert PLAIN[1].num_batches_tracked == FAST[1].num_batches_tracked == 0
    assert torch.equal(before, torch.get_rng_state())


def test_the_reference_keeps_its_own_table():
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    fast = copy.deepcopy(plain)
    fast[1].running_var *= 2
    assert place(judged(plain, fast, normal(16, 8))) == "initial-state-differs"
    assert place(judged(plain, fast, normal(16, 8), allow="initial-state")) == "identical"


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match="call it once first"):
        judged(nn.LazyLinear(4), nn.Linear(8, 4), normal(4, 8))


def test_a_module_that_a_side_holds_and_never_calls_is_not_its_own():
    layers = {"plain": nn.Linear(8, 8)}
    layers["fast"] = copy.deepcopy(layers["plain"])
    assert place(judged(lambda x: layers["plain"](x), lambda x: layers["fast"](x), normal(16, 8))) == "identical"

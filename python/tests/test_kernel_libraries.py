"""A Llama with torchao's FP8 layers, and one with Liger's kernels. Without a GPU, Triton interprets those."""

import os
import runpy
from functools import partial
from importlib import import_module

import pytest
import torch
from interpreter import complete_the_interpreter
from support import ROOT, outcome
from test_fp8 import Leak

import lockstep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def train(*changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    dtype = torch.float16 if with_liger in changes and DEVICE == "cpu" else torch.bfloat16  # NumPy has no bfloat16
    scaler = torch.amp.GradScaler(DEVICE, 1024.0, enabled=dtype == torch.float16)
    with pytest.MonkeyPatch.context() as patch:
        for change in changes:
            if (changed := change(model, patch)) is not None:
                model = changed
        for tokens in torch.randint(256, (2, 2, 16), generator=torch.Generator().manual_seed(1)).to(DEVICE):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, dtype, enabled=bool(changes)):
                loss = model(input_ids=tokens, labels=tokens).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


def judged(*changes, **options):
    return lockstep.diff(train, partial(train, *changes), 2, speed=False, **options).to_dict()


def compiled(model, patch):
    return torch.compile(model)


def in_fp8(recipe, model, patch):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "head" not in name)
    for layer in model.modules():
        if type(layer).__name__ == "Float8Linear":  # it does so itself only under CUDA's autocast
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())


def leak(model, patch):
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: Leak.apply(*inputs))


def wrong_scale(model, patch):
    operators = import_module("torchao.float8.float8_ops")
    prepare = operators.preprocess_addmm

    def prepare_wrongly(*operands):
        left, of_left, right, of_right = prepare(*operands)
        return left, of_left / 1.03, right, of_right

    patch.setattr(operators, "preprocess_addmm", prepare_wrongly)


def stale_scale(model, patch):
    """As from a step whose values were a quarter of these."""
    utilities = import_module("torchao.float8.float8_utils")
    largest = utilities.tensor_to_amax
    patch.setattr(utilities, "tensor_to_amax", lambda *args, **kwargs: largest(*args, **kwargs) / 4)


RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
eager_and_compiled = pytest.mark.parametrize("last", [[], [compiled]], ids=["eager", "compiled"])


@eager_and_compiled
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_passes(recipe, last):
    pytest.importorskip("torchao")
    result = judged(partial(in_fp8, recipe), *last)
    assert outcome(result) == "pass"
    print(recipe, result["working_resolution"], result["fp8_resolution"])
    assert result["working_resolution"] < 0.04 < result["fp8_resolution"] < 0.25


@eager_and_compiled
@pytest.mark.parametrize(
    ("bug", "layer"), [(leak, "1.mlp."), (wrong_scale, "0.self_attn.q_proj"), (stale_scale, "0.self_attn.q_proj")]
)
def test_a_bug_in_fp8_is_located(bug, layer, last):
    pytest.importorskip("torchao")
    result = judged(partial(in_fp8, "tensorwise"), bug, *last)
    assert result["first"]["layer"].startswith(f"model.layers.{layer}")


def with_liger(model, patch):
    llama = transformers.models.llama.modeling_llama
    for name, value in list(vars(llama).items()):  # Liger replaces some of these for good
        patch.setattr(llama, name, value)
    if DEVICE == "cpu":
        complete_the_interpreter(patch)
    import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)


def spoilt(module, function, method, model, patch):
    """By 5%, in the first result of one pass."""
    function = getattr(import_module(f"liger_kernel.ops.{module}"), function)
    real = getattr(function, method)

    def wrong(*args):
        results = real(*args)
        first, *rest = results if isinstance(results, tuple) else [results]
        first = first + 0.05 * first.roll(1, -1)
        return (first, *rest) if rest else first

    patch.setattr(function, method, staticmethod(wrong))


def test_ligers_kernels_pass():
    pytest.importorskip("liger_kernel")
    result = judged(with_liger)
    assert outcome(result) == "pass"
    print(result["working_resolution"])
    assert result["working_resolution"] < 0.04


@pytest.mark.parametrize(
    ("module", "function", "method", "layer"),
    [
        ("rms_norm", "LigerRMSNormFunction", "forward", "model.layers.0.input_layernorm"),
        ("rms_norm", "LigerRMSNormFunction", "backward", "model.layers.1.mlp.down_proj"),
        ("swiglu", "LigerSiLUMulFunction", "forward", "model.layers.0.mlp.down_proj"),
        ("swiglu", "LigerSiLUMulFunction", "backward", "model.layers.1.mlp.gate_proj"),
        ("rope", "LigerRopeFunction", "forward", "model.layers.0.self_attn"),
        ("rope", "LigerRopeFunction", "backward", "model.layers.1.self_attn.q_proj"),
        ("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", "backward", "model.norm"),
    ],
)
def test_an_error_in_one_of_them_is_located(module, function, method, layer):
    pytest.importorskip("liger_kernel")
    result = judged(with_liger, partial(spoilt, module, function, method), logic=False)
    assert result["first"]["layer"].startswith(layer)


def test_the_tutorials_kernel():
    pytest.importorskip("triton")
    main = runpy.run_path(str(ROOT / "examples/python/softmax_kernel.py"))["main"]
    assert str(main("broken")).splitlines()[0] in (ROOT / "docs/tutorial-triton.md").read_text()
    assert main("fixed").verdict == "equivalent"

"""What `diff` costs on a pretrained model: fine_tuning.py MODEL full|lora.

It fine-tunes in float32 and under bfloat16 with Hugging Face's Trainer, once alone and once through `diff --no-speed`.
On a processor without bfloat16, which would take thirty times as long, products are made in float32 and rounded.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

STEPS = 5
BATCH = 4
TOKENS = 64


def multiply_in_float32(undo: ExitStack) -> None:
    import torch

    def product(operator: Callable[..., torch.Tensor], *operands: torch.Tensor, **factors: float) -> torch.Tensor:
        wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in operands]
        return operator(*wide, **factors, out=wide[0].new_empty(0)).to(operands[0].dtype)

    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for operator in (torch.mm, torch.addmm):
        library.impl(operator.__name__, partial(product, operator), "CPU")


def train(name: str, how: str, precision: str) -> None:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if how == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
    text = (Path(__file__).parents[2] / "docs/method.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    data = [{"input_ids": row, "labels": row} for row in tokens[: STEPS * BATCH * TOKENS].split(TOKENS)]
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        bf16=precision == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    with ExitStack() as undo:
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            multiply_in_float32(undo)
        transformers.Trainer(model, arguments, train_dataset=data).train()


def measured(words: list[str]) -> tuple[float, float, float]:
    """Seconds, and the most GB of memory and of temporary files. Mapped files are no memory."""
    import psutil

    with tempfile.TemporaryDirectory() as folder:
        began, memory, disk = time.perf_counter(), 0, 0
        process = psutil.Popen(words, env=os.environ | {"TMPDIR": folder}, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                usage = [each.memory_info() for each in [process, *process.children(recursive=True)]]
                memory = max(memory, sum(each.rss - each.shared for each in usage))
                disk = max(disk, sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors")))
            except (psutil.Error, FileNotFoundError):
                pass  # it has just ended
            time.sleep(0.2)
        return time.perf_counter() - began, memory / 1e9, disk / 1e9


def main(name: str, how: str) -> None:
    commands = [[sys.executable, __file__, name, how, precision] for precision in ("float32", "bfloat16")]
    alone = [measured(command) for command in commands]
    seconds, memory = sum(each[0] for each in alone), max(each[1] for each in alone)
    with tempfile.NamedTemporaryFile() as result:
        words = ["diff", *map(shlex.join, commands), "--no-speed", "--json", result.name]
        cost = measured([os.environ.get("LOCKSTEP", "lockstep"), *words])
        case = json.loads(Path(result.name).read_text())["cases"][0]
    print(f"{name}, {how}: {case['verdict']} at {case.get('working_resolution', 0):.3f}")
    print(f"{cost[0]:.0f} s, {cost[0] / seconds:.1f} times {seconds:.0f} s")
    print(f"{cost[1]:.2f} GB of memory, {cost[1] / memory:.1f} times {memory:.2f} GB; {cost[2]:.2f} GB of disk")


if __name__ == "__main__":
    train(*sys.argv[1:]) if len(sys.argv) == 4 else main(*sys.argv[1:])

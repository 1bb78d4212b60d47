"""What Triton's interpreter lacks for Liger's kernels."""

from importlib import import_module

import numpy as np


def complete_the_interpreter(patch):
    """It has no libdevice, and leaves a kernel's float arguments as Python's."""
    language, interpreter = import_module("triton.language"), import_module("triton.runtime.interpreter")
    convert = interpreter._implicit_cvt

    def convert_floats_too(value):
        if not isinstance(value, float):
            return convert(value)
        return language.tensor(
            interpreter.TensorHandle(np.array([value], np.float32), language.float32), language.float32
        )

    patch.setattr(interpreter, "_implicit_cvt", convert_floats_too)
    for kernel in ("rms_norm", "fused_add_rms_norm", "layer_norm"):
        patch.setattr(f"liger_kernel.ops.{kernel}.rsqrt", lambda x: language.rsqrt(x))

"""Initializes a new process to run the kernels under Triton's interpreter."""

import dataclasses
import os


def initialize_process():
    # Triton reads TRITON_INTERPRET at its first import, so this process cannot compile kernels afterwards.
    os.environ.update(TRITON_INTERPRET="1", HF_ROPE_EXT_KERNELS="triton", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import torch
    from triton.runtime import interpreter

    from hf_rope_ext.utils import triton_support

    _emulate_rounding(interpreter)
    triton_support.INTERPRETED_DTYPES.add(torch.bfloat16)
    _patch_language_once(interpreter)
    # sanitize_overflow repeats every integer op in 64 bits, for an assertion that only debug mode checks.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _emulate_rounding(interpreter):
    """By default, the interpreter multiplies bf16 bits as integers, truncates casts to bf16, and runs TF32 as fp32."""
    import numpy as np
    import torch
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def upcast_bf16(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_with_rounding(self, x, to):
        if to.scalar != tl.bfloat16:
            return cast(self, upcast_bf16(x), to)
        bits = torch.tensor(upcast_bf16(x).data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    def round_operand(x, precision):
        if x.dtype.scalar == tl.float32 and precision.name == "TF32":
            return interpreter.TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)
        return upcast_bf16(x)

    def emulate_tensor_core_dot(self, a, b, accumulator, precision, *rest):
        return dot(self, round_operand(a, precision), round_operand(b, precision), accumulator, precision, *rest)

    builder.cast_impl, builder.create_dot = cast_with_rounding, emulate_tensor_core_dot


def _patch_language_once(interpreter):
    """The interpreter patches all of `triton.language` again at every nested call, which is most of its time."""
    import triton.language as tl

    patch = interpreter._patch_lang
    call = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        key = frozenset(name for name in ("tl", "core") if name in function.__globals__)
        if key not in patched:
            patched[key] = patch(function)
            # Triton 3.6 calls int() on one-element arrays, which NumPy 2.4 rejects.
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return patched[key]

    def launch_grid(*args, **kwargs):
        patched.clear()
        return call(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_grid

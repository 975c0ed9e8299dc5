"""A script for Triton's interpreter: prints the error that Liger's patches cause in logits, loss and gradients."""

import importlib
import json
import sys

import liger_kernel.transformers as liger
import numpy as np
import torch
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter

import hf_rope_ext
from tests import tiny


def compute_outputs(model):
    ids = tiny.tokens(1, 12)
    logits = tiny.logits(model.eval(), ids)
    steps = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits
    loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss  # the fused loss runs only in training
    loss.backward()
    gradients = [p.grad.flatten() for name, p in model.named_parameters() if "self_attn" in name]
    return {"logits": logits, "steps": torch.cat(steps), "loss": loss.detach(), "gradients": torch.cat(gradients)}


def iter_errors(family, rope):
    name = family.removesuffix("_text")
    patch = getattr(liger, f"apply_liger_kernel_to_{name}")
    modeling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    expected = compute_outputs(tiny.load(family, rope))
    original_globals = dict(vars(modeling))
    forwards = {
        model_class: model_class.forward
        for key, model_class in original_globals.items()
        if key.endswith(("CausalLM", "Generation"))
    }

    def patch_before_load():
        patch()
        return tiny.load(family, rope)

    def patch_after_load():
        model = tiny.load(family, rope)
        patch(model=model)
        return model

    def patch_before_apply():
        model = tiny.load(family)
        patch(model=model)
        return hf_rope_ext.apply(model, rope)

    for load_patched in patch_before_load, patch_after_load, patch_before_apply:
        model = load_patched()
        assert "Liger" in str(model)
        actual = compute_outputs(model)
        relative = {
            key: float((actual[key] - value).abs().max() / value.abs().max()) for key, value in expected.items()
        }
        yield f"{family} {rope['rope_type']} {load_patched.__name__}", relative
        vars(modeling).update(original_globals)  # Liger cannot revert its patches
        for owner, forward in forwards.items():
            owner.forward = forward


def patch_interpreter():
    """The interpreter lacks CUDA's libdevice, and does not convert float arguments to tensors as the compiler does."""
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    convert = interpreter._implicit_cvt

    def convert_with_floats(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    interpreter._implicit_cvt = convert_with_floats


if __name__ == "__main__":
    patch_interpreter()
    print(
        json.dumps(
            {case: e for family in sys.argv[1:] for rope in tiny.ALL_TYPES for case, e in iter_errors(family, rope)}
        )
    )

"""The quantization on load that `inspect --memory` prints and `eval --weights` applies."""

from typing import Any

from torch import nn

from hf_rope_ext.inspection.python_code import ConstructorCall

# DeltaNet's gates, and a shared expert's, have one row per head or expert. Quantizing them saves almost nothing,
# their error compounds in the recurrent state, and bitsandbytes' CPU kernels reject their shapes.
_GATE_NAMES = frozenset({"in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj", "shared_expert_gate"})


def build_quantization_call(model: nn.Module, bits: int, dtype: str) -> ConstructorCall:
    """Return the `quantization_config` that quantizes `model`'s linear layers to 8 or 4 `bits`."""
    gate_names = {name.rpartition(".")[2] for name, _ in model.named_modules()} & _GATE_NAMES
    # Regexes, because torchao's quantizer matches parameter names, of which a module's name is not a suffix.
    skipped = ["lm_head", *(f".*{name}" for name in sorted(gate_names))]
    if bits == 8:
        # Not LLM.int8, which selects outlier columns per call, so that later tokens change earlier predictions.
        # set_inductor_config=True would enable TF32 for the process's fp32 matmuls.
        quant_type = ConstructorCall("torchao.quantization", "Int8WeightOnlyConfig", {"set_inductor_config": False})
        return ConstructorCall(
            "transformers", "TorchAoConfig", {"quant_type": quant_type, "modules_to_not_convert": skipped}
        )
    arguments = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
        "llm_int8_skip_modules": skipped,
    }
    return ConstructorCall("transformers", "BitsAndBytesConfig", arguments)


def serialize_quantization_call(call: ConstructorCall) -> dict[str, Any]:
    """Return `call` in the format of config.json, without importing its library."""
    if quant_type := call.arguments.get("quant_type"):
        return {**call.arguments, "quant_method": "torchao", "quant_type": {"default": {"_type": quant_type.name}}}
    return {**call.arguments, "quant_method": "bitsandbytes"}

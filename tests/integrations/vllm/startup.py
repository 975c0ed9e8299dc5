"""Fake vLLM configs, which apply options in vLLM's order, and the startup test cases."""

from types import SimpleNamespace

import torch
from transformers import PreTrainedConfig

from tests import tiny

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
}


class ModelConfig:
    def __init__(self, family, saved, hf_overrides, max_model_len=None, runner_type="generate", images=0):
        self.hf_config, self.architecture = tiny.config(family, rope_scaling=saved), ARCHITECTURES[family]
        self.hf_overrides, self.runner_type = hf_overrides, runner_type
        self.dtype, self.enforce_eager = torch.float32, False
        self.multimodal_config = MultiModalConfig(images) if family in tiny.VISION else None
        for key, value in sorted(hf_overrides.items(), key=lambda item: isinstance(item[1], dict)):
            if isinstance(nested := getattr(self.hf_config, key, None), PreTrainedConfig):
                self._update_nested(nested, value)
            else:
                setattr(self.hf_config, key, value)
        self.max_model_len = self.get_and_verify_max_len(max_model_len)

    @classmethod
    def _update_nested(cls, target, updates):
        for key, value in updates.items():
            if isinstance(value, dict):
                getattr(target, key).update(value)
            else:
                setattr(target, key, value)

    def get_and_verify_max_len(self, max_model_len):
        return "vLLM's"


class MultiModalConfig:
    enable_mm_embeds = language_model_only = False

    def __init__(self, count):
        self.limit_per_prompt = {"image": count}
        self.get_limit_per_prompt, self.is_multimodal_pruning_enabled = self.limit_per_prompt.get, lambda: False


class VllmConfig:
    def __init__(self, model_config, speculative_config=None, pipeline_parallel_size=1, cache_dtype="auto"):
        self.model_config, self.speculative_config, self.kv_transfer_config = model_config, speculative_config, None
        self.cache_config = SimpleNamespace(cache_dtype=cache_dtype, kv_offloading_size=None)
        self.parallel_config = SimpleNamespace(pipeline_parallel_size=pipeline_parallel_size, use_ubatching=False)
        self.parallel_config.decode_context_parallel_size = self.parallel_config.prefill_context_parallel_size = 1
        self.try_verify_and_update_config()

    def try_verify_and_update_config(self):
        self.verified = True


def start_engine(family, saved, hf_overrides, options):
    engine_options = dict(options)
    model_options = {
        key: engine_options.pop(key) for key in ("max_model_len", "runner_type", "images") if key in engine_options
    }
    try:
        model = ModelConfig(family, saved, hf_overrides, **model_options)
        assert VllmConfig(model, **engine_options).verified
    except ValueError as exception:
        return {"error": str(exception)}
    parameters, images = model.hf_config.get_text_config().rope_parameters, model.multimodal_config
    return parameters | {
        "length": model.max_model_len,
        "eager": model.enforce_eager,
        "sections": "mrope_section" in parameters,
        "text only": images and images.language_model_only,
    }


JORDAN, CHUNKED, THETA = {"rope_scaling": tiny.JORDAN}, {"rope_scaling": tiny.CHUNKED}, {"rope_theta": 50.0}
PARTIAL_FACTOR, NESTED_FACTOR_4 = {"partial_rotary_factor": 0.5}, {"text_config": {"rope_parameters": {"factor": 4}}}
MISPLACED_THETA, MISPLACED_PARTIAL_FACTOR = (
    "rope_theta outside rope_scaling",
    "partial_rotary_factor outside rope_scaling",
)
# (family, saved settings, --hf-overrides, other options, expected values or error substring)
STARTUP_CASES = {
    "upstream": ("llama", None, THETA, {"speculative_config": True}, {"length": "vLLM's", "eager": False}),
    "upstream, nested": ("qwen3_5", None, {"text_config": {"rope_parameters": THETA}}, {}, THETA),
    "yarn": ("llama", tiny.YARN, {}, {"cache_dtype": "fp8"}, {"length": 2**20, "eager": False}),
    "jordan": ("qwen3_5_text", None, JORDAN, {}, {"length": 64, "eager": True, "sections": False}),
    "images": ("qwen3_5", tiny.CHUNKED, {}, {"max_model_len": 16}, {"sections": True, "text only": False}),
    "long": ("qwen3_5", tiny.CHUNKED, {}, {}, {"eager": True, "text only": True}),
    "long with images": ("qwen3_5", tiny.CHUNKED, {}, {"images": 1}, "with images or video beyond 16"),
    "nested": ("qwen3_5", tiny.BARE_YARN, NESTED_FACTOR_4, {}, {"length": 256, "per_request": False}),
    "pooling": ("llama", tiny.YARN, {}, {"runner_type": "pooling"}, "as a pooling model"),
    "architecture": ("qwen2_5_vl", tiny.YARN, {}, {}, "in Qwen2_5_VLForConditionalGeneration"),
    "speculation": ("llama", tiny.YARN, {}, {"speculative_config": True}, "--speculative-config"),
    "pipeline": ("llama", tiny.JORDAN, {}, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
    "fp8": ("llama", tiny.JORDAN, {}, {"cache_dtype": "fp8"}, "fp8 KV cache"),
    "maximum": ("llama", tiny.YARN, {"max_position_embeddings": 99}, {}, "use --max-model-len"),
    "theta first": ("llama", None, THETA | CHUNKED, {}, MISPLACED_THETA),
    "theta last": ("llama", None, CHUNKED | THETA, {}, MISPLACED_THETA),
    "theta on saved": ("llama", tiny.YARN, THETA, {}, MISPLACED_THETA),
    "theta nested": ("qwen3_5", None, {"text_config": THETA | JORDAN}, {}, MISPLACED_THETA),
    "theta above": ("qwen3_5", None, THETA | {"text_config": JORDAN}, {}, MISPLACED_THETA),
    "theta inside": ("llama", None, {"rope_scaling": tiny.CHUNKED | THETA}, {}, THETA),
    "theta repeated": ("llama", tiny.YARN, {"rope_theta": tiny.THETA}, {}, {"rope_theta": tiny.THETA}),
    "width": ("llama", None, PARTIAL_FACTOR | CHUNKED, {}, MISPLACED_PARTIAL_FACTOR),
    "width nested on saved": ("qwen3_5", tiny.YARN, {"text_config": PARTIAL_FACTOR}, {}, MISPLACED_PARTIAL_FACTOR),
}

"""Checkpoints and requests for vLLM, and the comparison with the plugin in Transformers."""

import json

import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor, Qwen2VLImageProcessorPil, Qwen3VLProcessor, Qwen3VLVideoProcessor

from tests import tiny

NATIVE = 256
JORDAN = {"rope_type": "jordan", "gamma": 0.005, "eta": 0.01}
STABILIZED = {"rope_type": "jordan_stabilized", "gamma": 0.005, "eta": 0.03, "length_scale": 64}
CHUNKED = {"rope_type": "dual_chunk", "original_max_position_embeddings": 48, "temperature": 0.2}
YARN = {"rope_type": "yarn-1M", "factor": 4}
SECTIONED = {"rope_type": "mrope-sectioned", "mrope_section": [1, 2, 5], "mrope_interleaved": False}
# Small pages and batches force chunked prefill, mixed batches and non-consecutive pages.
SMALL_BATCH_OPTIONS = {"block_size": 32, "max_num_batched_tokens": 48, "max_num_seqs": 4, "enable_prefix_caching": True}
SMALL_BATCH_OPTIONS |= {"max_model_len": NATIVE, "num_gpu_blocks_override": 48}
NEW_TOKENS = 34
IMAGE_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def save_upstream_checkpoint(directory, family, **changes):
    """Like `tiny.checkpoint`, with sizes that vLLM's CPU kernels support and weights that are exact in bf16."""
    changes = {"max_position_embeddings": NATIVE, "hidden_size": 128} | changes
    if family in tiny.HYBRIDS:
        changes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        changes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}  # a page then holds 160 tokens
    elif family not in ("qwen2", "qwen3_vl"):
        changes["head_dim"] = 32
    if "moe" in family or family == "qwen3_next":
        changes |= {"moe_intermediate_size": 32} | (
            {"shared_expert_intermediate_size": 32} if "3_moe" not in family else {}
        )
    config = tiny.config(family, **{"initializer_range": 0.1} | changes)
    config.get_text_config().rope_parameters["rope_theta"] = 1000.0
    if family in tiny.VISION:
        config.vision_config.out_hidden_size = 128
    torch.manual_seed(1)
    model = tiny.auto_class(family).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.data += 0.5 + 0.3 * torch.randn_like(parameter)
    model.bfloat16().float().save_pretrained(directory)
    _build_processor(family).save_pretrained(directory)
    return directory


def _build_processor(family):
    tokenizer = tiny.tokenizer()
    if family not in tiny.VISION:
        return tokenizer
    core = json.loads(tokenizer.backend_tokenizer.to_str())
    text = {word: index for word, index in core["model"]["vocab"].items() if index < tiny.IMAGE}
    core["model"]["vocab"] = text | {word: tiny.IMAGE + index for index, word in enumerate(IMAGE_TOKENS)}
    core = type(tokenizer.backend_tokenizer).from_str(json.dumps(core))
    tokenizer = type(tokenizer)(tokenizer_object=core, pad_token="<pad>", additional_special_tokens=IMAGE_TOKENS)
    sizes = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 1}
    sizes["size"] = {"shortest_edge": 16, "longest_edge": 512}
    return Qwen3VLProcessor(Qwen2VLImageProcessorPil(**sizes), tokenizer, Qwen3VLVideoProcessor(**sizes))


def save_checkpoint(directory, family, rope, **changes):
    """Save a tuned plugin checkpoint as `plugin` in `directory`, and its base as `upstream`."""
    upstream = save_upstream_checkpoint(directory / "upstream", family, **changes)
    model = tiny.tune(tiny.auto_class(family).from_pretrained(upstream, rope_scaling=rope))
    model.save_pretrained(directory / "plugin")
    _build_processor(family).save_pretrained(directory / "plugin")
    return directory / "plugin"


def load_model(directory, **options):
    family = AutoConfig.from_pretrained(directory).model_type
    return tiny.auto_class(family).from_pretrained(directory, **{"dtype": torch.float32} | options)


def build_prompts():
    """A batch, and a second one that begins with the first one's longest prompt."""
    generator = torch.Generator().manual_seed(0)
    first = [torch.randint(2, tiny.IMAGE, (length,), generator=generator).tolist() for length in (170, 1, 70, 33, 97)]
    return first, [first[0] + tail[:20] for tail in first[1:3]]


def save_image(path):
    """12 × 20 pixels, which are 3 × 5 tokens."""
    pixels = torch.randint(256, (12, 20, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(pixels.byte().numpy()).save(path)
    return str(path)


def compute_scores(model, completions, directory=None):
    """Return the model's log-probabilities for the tokens that vLLM scored: the last of each completion's `ids`."""
    log_probabilities = []
    for completion in completions:
        ids, inputs = torch.tensor([completion["ids"]]), {}
        if "image" in completion:
            inputs = AutoProcessor.from_pretrained(directory).image_processor(
                Image.open(completion["image"]), return_tensors="pt"
            )
            inputs["mm_token_type_ids"] = (ids == tiny.IMAGE).long()
        logits = tiny.logits(model, ids, **inputs)[0, :-1].float()
        log_probabilities.append(logits.log_softmax(-1).gather(1, ids[0, 1:, None])[-len(completion["scores"]) :, 0])
    return torch.cat(log_probabilities)


def get_served_scores(completions):
    return torch.tensor([score for completion in completions for score in completion["scores"]])


def assert_parity(completions, reference, control_model, directory=None):
    """Within 1e-4 of `reference`, and at least 100 times as far from the same weights under a wrong encoding."""
    served_scores = get_served_scores(completions)
    error, control = (
        (served_scores - compute_scores(each, completions, directory)).abs().max().item()
        for each in (reference, control_model)
    )
    print(f"largest difference {error:.1e}, from the control {control:.1e}, over {len(served_scores)} tokens")
    assert error < 1e-4 and control > 1e-2


def assert_parity_in_16_bits(completions, directory, control_model, dtype="bfloat16", **options):
    """The error against fp32 is under twice that of Transformers in `dtype`; the control's is over six times."""
    models = load_model(directory, **options), load_model(directory, dtype=dtype, **options), control_model
    exact, *others = (compute_scores(each, completions, directory) for each in models)
    others = get_served_scores(completions), *others
    error, rounding, control = ((each - exact).square().mean().sqrt().item() for each in others)
    print(f"RMS difference {error:.1e}, of Transformers in {dtype} {rounding:.1e}, of the control {control:.1e}")
    assert error < 2 * rounding < control / 3

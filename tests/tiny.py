"""Tiny random models of every family, with weights large enough for a wrong position to show."""

import atexit
import copy
import functools
import shutil
import tempfile

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import hf_rope_ext

VOCAB, NATIVE, THETA = 96, 64, 1e7
IMAGE, VIDEO, VISION_START, VISION_END = 92, 93, 94, 95

HYBRIDS = ["qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe", "qwen3_next"]
VISION = ["qwen3_5", "qwen3_5_moe", "qwen2_5_vl", "qwen3_vl"]
# The ones that tests of other things run on. The conformance test runs on every row of the table.
FAMILIES = [*HYBRIDS, "llama", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl"]
HYBRID = "qwen3_5_text"

JORDAN = {"rope_type": "jordan", "gamma": 0.02, "eta": 0.1}
STABILIZED = {"rope_type": "jordan_stabilized", "gamma": 0.02, "eta": 0.2, "length_scale": 16}
SECTIONED = {"rope_type": "mrope-sectioned", "mrope_section": [0, 1, 7], "mrope_interleaved": False}
BARE_YARN = {"rope_type": "yarn-1M"}
YARN = BARE_YARN | {"factor": 2**20 // NATIVE}
CHUNKED = {"rope_type": "dual_chunk", "original_max_position_embeddings": 16, "temperature": 0.2}
GROUPED = {"rope_type": "self_extend", "original_max_position_embeddings": 16, "neighbor_window": 3}
GROUPED |= {"max_relative_distance": 12, "contrast_start": 24, "contrast": 0.7, "sinks": 2}
ALL_TYPES = [JORDAN, STABILIZED, SECTIONED, YARN, CHUNKED, GROUPED]


def name_of(value):
    return value.get("rope_type") if isinstance(value, dict) else None


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


_FULL = "full_attention"
_DELTANET = _layers("linear_attention", _FULL, _FULL) | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTANET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_SLIDING = _layers("sliding_attention", _FULL, "sliding_attention") | {"sliding_window": 6}
_HEAD, _QUARTER = {"head_dim": 16}, {"head_dim": 64, "rope": {"partial_rotary_factor": 0.25}}
_INTERLEAVED = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN3_5 = _DELTANET | _QUARTER | {"rope": _QUARTER["rope"] | _INTERLEAVED}
_QWEN4 = _QWEN3_5 | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 2}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
_HALF = {"head_dim": 32, "rope": {"partial_rotary_factor": 0.5}}
# The published gpt-oss and Ministral 3 are YaRN checkpoints, with these keys.
_OWN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": NATIVE // 4}
_OWN_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
_MINISTRAL = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 16}
# What each family's config needs beyond the common keys. "rope" goes into `rope_parameters`.
_SHAPES = {
    "qwen2": {},
    "qwen2_moe": _SHARED_EXPERT,
    "qwen2_vl": {"rope": {"mrope_section": [2, 3, 3]}},
    "qwen2_5_vl": {"rope": {"mrope_section": [2, 3, 3]}},
    "qwen3": _HEAD,
    "qwen3_moe": _HEAD | _EXPERTS,
    "qwen3_vl": _HEAD | {"rope": _INTERLEAVED},
    "qwen3_vl_moe": _HEAD | _EXPERTS | {"rope": _INTERLEAVED},
    "qwen3_next": _DELTANET | _QUARTER | _SHARED_EXPERT,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _SHARED_EXPERT,
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4 | _SHARED_EXPERT,
    "qwen4_exp": _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"eos_token_id": 1},
    "olmo_hybrid": _DELTANET,
    "lfm2": _layers("conv", _FULL, _FULL),
    "granitemoehybrid": _layers("linear_attention", _FULL, _FULL)
    | _MAMBA
    | {"num_local_experts": 2, "position_embedding_type": "rope", "attention_multiplier": 0.4},
    "llama": _HEAD,
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 2},
    "smollm3": {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
    "phi3": {"hidden_size": 128, "original_max_position_embeddings": NATIVE, "rope": {"partial_rotary_factor": 0.5}},
    "olmo2": {},
    "olmo3": _SLIDING,
    "olmoe": {"num_experts": 2, "num_experts_per_tok": 2, "clip_qkv": 3.0},
    "glm4": _HALF,
    "glm4_moe": _HALF
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": _HALF | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "seed_oss": _HEAD,
    "gpt_oss": _SLIDING
    | _HEAD
    | {"num_local_experts": 2, "num_experts_per_tok": 2, "rope": _OWN_YARN | {"truncate": False}},
    "exaone4": _layers(_FULL, _FULL) | {"sliding_window": None},
    "granite": {"attention_multiplier": 0.4, "embedding_multiplier": 2.0, "residual_multiplier": 0.7},
    "lfm2_moe": _layers("conv", _FULL, _FULL) | _EXPERTS | {"num_dense_layers": 1},
    "ministral3": _HEAD | {"rope": _OWN_YARN | _MINISTRAL},
    "mistral3": _HEAD | {"model_type": "ministral3", "rope": _OWN_YARN | _MINISTRAL},
    "gemma3": _SLIDING | _HEAD | {"query_pre_attn_scalar": 9},
}


def is_real(family):
    """A folder or a Hub name may stand in for a family."""
    return "/" in family


def config(family, **changes):
    """Every family has 8 planes: all of a 16-dim head, or a part of a wider one."""
    if is_real(family):
        return AutoConfig.from_pretrained(family, **changes)
    shape = dict(_SHAPES[family.removesuffix("_text")])
    rope = {"rope_type": "default", "rope_theta": THETA} | shape.pop("rope", {})
    if family.startswith(("olmo3", "gemma3")):
        rope = {_FULL: rope, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    text = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": NATIVE,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": rope,
    }
    text |= copy.deepcopy(shape) | changes
    if not has_vision(family):
        return AutoConfig.for_model(family, **text)
    return AutoConfig.for_model(family, text_config=text, **_vision(family))


def _vision(family):
    if family == "mistral3":
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        vision |= {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2, "initializer_range": 0.2}
        return {"vision_config": vision, "image_token_index": IMAGE, "tie_word_embeddings": False}
    if family == "gemma3":
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        vision |= {"image_size": 4, "patch_size": 2}
        return {"vision_config": vision, "mm_tokens_per_image": 4, "image_token_index": IMAGE, "initializer_range": 0.2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 1, "initializer_range": 0.2}
    vision |= {"embed_dim": 16, "hidden_size": 64} if family == "qwen2_vl" else {}
    vision |= {"fullatt_block_indexes": [0], "window_size": 8} if family == "qwen2_5_vl" else {}
    vision |= {"deepstack_visual_indexes": [0]} if family.startswith("qwen3_vl") else {}
    vision |= {} if family.startswith("qwen2") else {"num_position_embeddings": 16}
    tokens = {"image": IMAGE, "video": VIDEO, "vision_start": VISION_START, "vision_end": VISION_END}
    return {"vision_config": vision} | {f"{name}_token_id": token for name, token in tokens.items()}


def has_vision(family):
    if is_real(family):
        return hasattr(config(family), "vision_config")
    return family == "mistral3" or f"{family}_text" in CONFIG_MAPPING


def auto_class(family):
    return AutoModelForImageTextToText if has_vision(family) else AutoModelForCausalLM


@functools.cache
def checkpoint(family):
    """The folder of a stock checkpoint. Tests must not change it."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = auto_class(family).from_config(config(family))
        for name, parameter in model.named_parameters():
            if name.endswith(("q_norm.weight", "k_norm.weight", "q_layernorm.weight", "k_layernorm.weight")):
                parameter.data += 0.5 + 0.3 * torch.randn_like(parameter)
            elif name.endswith(".sinks"):  # near the logits' own log denominator, so that they take a real share
                parameter.data = 4 + torch.randn_like(parameter)
            elif ".self_attn." in name and name.endswith("_proj.bias") and "vis" not in name:
                parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def load(family=HYBRID, rope=None, **options):
    options |= {} if rope is None else {"rope_scaling": rope}
    if is_real(family):
        return auto_class(family).from_pretrained(family, dtype=torch.float32, **options)
    return auto_class(family).from_pretrained(checkpoint(family), **options)


def tune(model, seed=0):
    """Move every trainable γ, η and adapter weight, as training would."""
    random = torch.Generator().manual_seed(seed)
    adapter = [p for name, p in model.named_parameters() if p.requires_grad and ("lora_" in name or "ia3" in name)]
    for parameter in [*hf_rope_ext.jordan_parameters(model), *adapter]:
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=random).to(parameter)
    return model


def tokens(batch=2, length=40, seed=0):
    return torch.randint(1, IMAGE, (batch, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, input_ids=None, **inputs):
    return model(input_ids=tokens() if input_ids is None else input_ids, **inputs).logits


def image_inputs(family="qwen3_5"):
    """5 text tokens, a real 8×12 image as 2×3 tokens, and 9 more. Gemma's and Mistral's are 4 tokens of noise."""
    if family in ("gemma3", "mistral3"):
        ids, side = torch.tensor([[*range(1, 6), *[IMAGE] * 4, *range(5, 14)]]), 4 if family == "gemma3" else 8
        pixels = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
        if family == "mistral3":
            return {"input_ids": ids, "pixel_values": pixels, "image_sizes": torch.tensor([[side, side]])}
        return {"input_ids": ids, "token_type_ids": (ids == IMAGE).long(), "pixel_values": pixels}
    from PIL import Image
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(patch_size=2, merge_size=2, temporal_patch_size=1, do_resize=False)
    image = Image.fromarray(torch.randint(256, (8, 12, 3), generator=torch.Generator().manual_seed(0)).byte().numpy())
    ids = torch.tensor([[1, 2, 3, 4, VISION_START, *[IMAGE] * 6, VISION_END, *range(5, 13)]])
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long(), **processor(image, return_tensors="pt")}


def tokenizer():
    """One token per printable ASCII character."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<pad>": 0, "<eos>": 1, **{chr(32 + index): 2 + index for index in range(VOCAB - 2)}}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")

"""A whole model by the formula: stock Transformers in fp64, with its rotation and attention replaced."""

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from hf_rope_ext import ops
from tests import tiny
from tests.methods.self_extend.reference import compute_reference_logits

CHUNK_DEFAULTS = {"temperature": 0, "thinning": 0, "contrast": 0.35, "sinks": 4}


def axes_by_the_formula(sections, interleaved):
    time, height, width = sections
    if not interleaved:
        return [0] * time + [1] * height + [2] * width
    planes = range(sum(sections))
    return [1 if p % 3 == 1 and p < 3 * height else 2 if p % 3 == 2 and p < 3 * width else 0 for p in planes]


def stock_config(family, base=None):
    """With `base` written over the settings of its full-attention layers."""
    config = tiny.config(family)
    text = config.get_text_config()
    text.rope_parameters.get("full_attention", text.rope_parameters).update(base or {})
    text.standardize_rope_params()
    if getattr(text, "head_dim", 0) is None:  # stock yarn fails on Mixtral's
        text.head_dim = text.hidden_size // text.num_attention_heads
    return config


def rotates(attention):
    """Whether it takes the model's settings, by what the stock layer says of itself."""
    has_own_rope = "sliding_attention" in attention.config.rope_parameters and attention.sliding_window is not None
    return getattr(attention, "use_rope", True) and not has_own_rope


def weighted(scores, v, sinks):
    """A sink is one more key, whose logit is learned and whose value is 0."""
    if sinks is None:
        return ops.reference_attention(scores, v).transpose(1, 2)
    weights = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return (weights @ v.repeat_interleave(len(sinks) // v.shape[1], 1)).transpose(1, 2)


def formula_logits(family, rope, input_ids, positions, *, mask=None, **options):
    return formula_model(family, rope, positions, mask=mask, **options)(input_ids, attention_mask=mask).logits


def formula_model(family, rope, positions, *, base=None, learned=None, mask=None):
    """`base` is the stock setting whose ω and a to use; `learned` maps a layer to its (γ, η)."""
    model = tiny.load(family, config=stock_config(family, base), experts_implementation="eager")
    text = model.get_decoder().config
    (rotary,) = (each for each in model.get_decoder().children() if type(each).__name__.endswith("RotaryEmbedding"))
    stock = text.rope_parameters.get("full_attention", text.rope_parameters)
    prefix = "" if stock is text.rope_parameters else "full_attention_"
    omega, amplitude = getattr(rotary, f"{prefix}inv_freq").double(), getattr(rotary, f"{prefix}attention_scaling")
    planes, own_rotation = len(omega), rotary.forward

    layout = {"mrope_section": [planes, 0, 0], "mrope_interleaved": False} | stock | rope
    axes = axes_by_the_formula(layout["mrope_section"], layout["mrope_interleaved"])
    phases = positions.expand(3, -1, -1)[axes].permute(1, 2, 0) * omega
    if rope.get("tie_frequencies"):
        phases = phases[..., ::2].repeat_interleave(2, -1)

    def envelope(layer):
        if not rope["rope_type"].startswith("jordan"):
            return None
        length = rope.get("length_scale", 1024)
        shape = text.num_key_value_heads, planes // 2
        starts = (torch.tensor(rope.get(key, 0.0), dtype=torch.float64).expand(shape) for key in ("gamma", "eta"))
        values = learned[layer] if learned else [start / (length if rope.get("scaled") else 1) for start in starts]
        slopes = torch.tensor([2.0**-2, 2.0**-4, 2.0**-6, 2.0**-8]) if rope.get("alibi") else None
        return ops.Envelope(*values, length if rope["rope_type"] == "jordan_stabilized" else None, slopes)

    def attend(layer, q, k, v, stock_mask, scaling, sliding_window=None, s_aux=None, **kwargs):
        if not rotates(layer):
            scores = scaling * q @ k.repeat_interleave(layer.num_key_value_groups, 1).mT
            return weighted(scores + stock_mask, v, s_aux), None
        if text.model_type == "glm4":  # its plane p is dims (2p, 2p + 1)
            order = [*range(0, 2 * planes, 2), *range(1, 2 * planes, 2), *range(2 * planes, q.shape[-1])]
            q, k = q[..., order], k[..., order]
        options = {"mask": mask, "amplitude": amplitude, "scale": scaling}
        if sliding_window:
            scores = ops.reference_logits(q, k, phases, None, **options) + stock_mask
        elif rope["rope_type"] == "self_extend":
            scores = compute_reference_logits(q, k, omega, rope, **options, sink_logits=s_aux)
        elif rope["rope_type"] == "dual_chunk":
            native = rope["original_max_position_embeddings"]
            sizes = rope.get("chunk_size", native // 2), rope.get("reach", 3 * native // 4)
            chunks = ops.Chunks(native, *sizes, *(rope.get(key, value) for key, value in CHUNK_DEFAULTS.items()))
            scores = ops.reference_chunk_logits(q, k, omega, chunks, **options, sink_logits=s_aux)
        else:
            scores = ops.reference_logits(q, k, phases, envelope(layer.layer_idx), **options)
        return weighted(scores, v, s_aux), None

    def no_rotation(hidden, position_ids, layer_type=None):
        if layer_type == "sliding_attention":
            return own_rotation(hidden, position_ids, layer_type)
        ones = hidden.new_ones(*hidden.shape[:2], planes if text.model_type == "gpt_oss" else 2 * planes)
        return ones, 0 * ones

    AttentionInterface.register("formula", attend)
    AttentionMaskInterface.register("formula", eager_mask)
    model.double().get_decoder().config._attn_implementation = "formula"
    rotary.forward = no_rotation
    return model

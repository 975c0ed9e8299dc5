"""The supported model families. CONTRIBUTING.md describes how to add one."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from hf_rope_ext.settings.records import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class OverstatedLength(NamedTuple):
    """Identifies checkpoints by maximum and θ: later ones that were trained longer changed one or both."""

    max_positions: int
    rope_theta: float
    trained_length: int


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama. Each field names one way in which a family's upstream code differs."""

    name: str
    """The `model_type`, and the package under `transformers.models`."""
    prefix: str
    """The prefix of its class names."""
    vision: bool = False
    """It has a vision-language config, with the decoder's in `text_config`."""
    is_wrapper: bool = False
    """It has no decoder class. Its `text_config` names another family, whose entry applies."""

    layout: Layout | None = None
    """Its built-in sections, if its decoder takes time, height and width positions."""
    partial_rotary: bool = False
    """It supports `partial_rotary_factor`."""
    adjacent_pairs: bool = False
    """Rotary pair p is dims (2p, 2p + 1)."""
    half_tables: bool = False
    """Its cos and sin have one entry per rotary pair, not per dim."""
    fp32_tables: bool = False
    """Its cos and sin stay in fp32 with 16-bit weights."""
    legacy_rotary_name: str | None = None
    """The name of its decoder's `rotary_emb` in older releases of Transformers."""
    rotates: Callable[[PreTrainedConfig, int], bool] | None = None
    """Whether the layer with this index rotates, if some do not."""
    rope_switch: str | None = None
    """The config's key that must be "rope" for any layer to rotate."""
    sliding_rope: bool = False
    """`rope_parameters` has an entry per layer type. Sliding layers keep their upstream RoPE."""
    uniform_window: bool = False
    """`sliding_window`, unless None, applies to every layer."""

    scales_queries: bool = False
    """Its attention scales each query by its position, with two numbers that it reads from `rope_parameters`."""
    zero_centered_norm: bool = False
    """Its key norm multiplies by 1 + `weight`."""
    indexer: bool = False
    """An indexer with its own RoPE selects each query's keys, so the user's attention backend is used."""

    supports_packing: bool = False
    """With their kernels installed, its recurrent layers isolate packed sequences."""
    mask_builder: str | None = None
    """The wrapper class that builds the attention masks instead of the decoder."""
    upstream_types_only: bool = False
    """Its config's validator accepts only upstream types, and its `generate` drops the cache for longrope."""
    overstated_length: OverstatedLength | None = None
    """Its model cards give a shorter trained length than the configs of these checkpoints."""
    unsupported_keys: tuple[str, ...] = ()
    """Config keys that enable features that the plugin does not support."""

    @property
    def model_types(self) -> tuple[str, ...]:
        return (self.name, f"{self.name}_text") if self.vision else (self.name,)

    @property
    def config_classes(self) -> list[str]:
        return [f"{self.prefix}{kind}Config" for kind in (("", "Text") if self.vision else ("",))]

    @property
    def decoder_class(self) -> str:
        return f"{self.prefix}{'Text' if self.vision else ''}Model"

    @property
    def modeling(self) -> ModuleType:
        return sys.modules.get(name := self.get_module_name("modeling")) or importlib.import_module(name)

    @property
    def decoder(self) -> type[PreTrainedModel]:
        return getattr(self.modeling, self.decoder_class)

    def get_module_name(self, kind: str) -> str:
        return f"transformers.models.{self.name}.{kind}_{self.name}"


def _is_exaone4_rotary_layer(config: PreTrainedConfig, index: int) -> bool:
    return config.sliding_window is None or config.layer_types[index] == "sliding_attention"


_qwen2_vl = partial(Family, vision=True, layout=Layout((16, 24, 24), interleaved=False))
_qwen3_vl = partial(Family, vision=True, layout=Layout((24, 20, 20), interleaved=True))
_qwen3_next = partial(Family, partial_rotary=True, zero_centered_norm=True, supports_packing=True)
_qwen3_5 = partial(_qwen3_next, vision=True, layout=Layout((11, 11, 10), interleaved=True))
_qwen4 = partial(_qwen3_5, indexer=True, supports_packing=False)
_QWEN3, _LFM2 = OverstatedLength(40_960, 1e6, 32_768), OverstatedLength(128_000, 1e6, 32_768)

FAMILIES = (
    Family("qwen2", "Qwen2"),
    Family("qwen2_moe", "Qwen2Moe"),
    _qwen2_vl("qwen2_vl", "Qwen2VL"),
    _qwen2_vl("qwen2_5_vl", "Qwen2_5_VL"),
    Family("qwen3", "Qwen3", overstated_length=_QWEN3),
    Family("qwen3_moe", "Qwen3Moe", uniform_window=True, overstated_length=_QWEN3),
    _qwen3_vl("qwen3_vl", "Qwen3VL"),
    _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe"),
    _qwen3_next("qwen3_next", "Qwen3Next"),
    _qwen3_5("qwen3_5", "Qwen3_5"),
    _qwen3_5("qwen3_5_moe", "Qwen3_5Moe"),
    _qwen4("qwen4", "Qwen4"),
    _qwen4("qwen4_moe", "Qwen4Moe"),
    _qwen4("qwen4_exp", "Qwen4Exp"),
    Family("olmo_hybrid", "OlmoHybrid", fp32_tables=True),
    Family("lfm2", "Lfm2", overstated_length=_LFM2),
    Family("lfm2_moe", "Lfm2Moe", legacy_rotary_name="pos_emb", overstated_length=_LFM2),
    Family("granite", "Granite"),
    Family("granitemoehybrid", "GraniteMoeHybrid", rope_switch="position_embedding_type"),
    Family("llama", "Llama"),
    Family("mistral", "Mistral", uniform_window=True),
    Family("mixtral", "Mixtral", uniform_window=True),
    Family("ministral3", "Ministral3", uniform_window=True, scales_queries=True),
    Family("mistral3", "Mistral3", is_wrapper=True),
    Family("smollm3", "SmolLM3", rotates=lambda config, index: config.no_rope_layers[index]),
    Family("phi3", "Phi3", partial_rotary=True, uniform_window=True, upstream_types_only=True),
    Family("olmo2", "Olmo2", fp32_tables=True),
    Family("olmo3", "Olmo3", fp32_tables=True, sliding_rope=True),
    Family("olmoe", "Olmoe"),
    Family("glm4", "Glm4", partial_rotary=True, adjacent_pairs=True),
    Family("glm4_moe", "Glm4Moe", partial_rotary=True),
    Family("minimax_m2", "MiniMaxM2", partial_rotary=True),
    Family("seed_oss", "SeedOss"),
    Family("gpt_oss", "GptOss", half_tables=True),
    Family("exaone4", "Exaone4", rotates=_is_exaone4_rotary_layer),
    Family(
        "gemma3",
        "Gemma3",
        vision=True,
        sliding_rope=True,
        zero_centered_norm=True,
        mask_builder="Gemma3Model",
        unsupported_keys=("attn_logit_softcapping", "use_bidirectional_attention"),
    ),
)
BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
# The unsupported features of families that `Family` cannot describe.
_UNSUPPORTED_REASONS = {
    "gemma2": "soft-capping of attention logits",
    "gemma4": "proportional RoPE, per-layer-type head size and keys shared between layers",
}


def find_family(config: object) -> Family | None:
    """Return the family of the decoder that `config` describes, or None if it is unsupported."""
    family = BY_MODEL_TYPE.get(getattr(config, "model_type", ""))
    return find_family(vars(config).get("text_config")) if family and family.is_wrapper else family


def get_family(config: PreTrainedConfig) -> Family:
    if family := find_family(config):
        return family
    name = getattr(config, "model_type", None) or type(config).__name__
    if name in BY_MODEL_TYPE:  # a supported wrapper around an unsupported decoder
        return get_family(config.text_config)
    features = _UNSUPPORTED_REASONS.get(name.removesuffix("_text"))
    reason = f", whose {features} it does not implement" if features else ""
    raise ValueError(
        f"hf-rope-ext does not support the {name!r} family{reason}. Use a stock rope type, or a model of one of these: "
        f"{', '.join(family.name for family in FAMILIES)}."
    )

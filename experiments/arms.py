"""The experiment arms (the positional encodings that the paper compares), and a small Llama for each."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed

import hf_rope_ext
from benchmarks.measure import DEVICE
from experiments.other_encodings import Form, install_encoding
from hf_rope_ext import ops
from hf_rope_ext.utils.device_constant import DeviceConstant

THETA = 1e4
STABILIZED, EXACT = "jordan_stabilized", "jordan"
UNBOUNDED: dict[str, Any] = {"drift": None}


@dataclass(frozen=True)
class Arm:
    """One experimental condition. The field names are keys in the result files."""

    rope: dict[str, Any] | None = None
    """None selects upstream RoPE."""
    form: Form | Literal["product"] = "product"
    jordan_rate: float = 1.0
    slopes: float = 1.0
    """Multiplies ALiBi's slopes, which the package's settings do not offer."""

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "slopes" or (self.rope or {}).get("alibi")}

    def with_rope(self, **settings: Any) -> "Arm":
        return replace(self, rope=(self.rope or {}) | settings)


@dataclass(frozen=True)
class ModelShape:
    width: int
    heads: int
    layers: int


def get_paper_arms(length: int) -> dict[str, Arm]:
    """Returns the paper's arms with L = `length`, the training length. Per-token γ and ALiBi slopes scale to match.

    γ is frozen at its initial value: the authors' code learns it through a softplus, where it barely changes.
    """
    length_ratio = 1024 / length
    default = Arm({"rope_type": STABILIZED, "length_scale": length}, slopes=length_ratio)
    alibi = default.with_rope(alibi=True, learn=[])
    # Tied blocks under √θ have the paper's frequencies, θ^(−2b/head_dim).
    tied = default.with_rope(rope_theta=THETA**0.5, tie_frequencies=True, **UNBOUNDED)
    stabilized = tied.with_rope(gamma=0.1024 / length, learn=["eta"])
    exact = stabilized.with_rope(rope_type=EXACT)
    return {
        "RoPE": Arm(),
        "ALiBi": replace(alibi, form="no rotation"),
        "RoPE + ALiBi": alibi,
        "tied RoPE": exact.with_rope(gamma=0, learn=[]),  # a control: the blocks' frequencies and nothing else
        "damped RoPE": exact.with_rope(learn=[]),
        "direct sum": replace(exact, form="direct sum"),
        "exact": exact,
        "scaled-exact": exact.with_rope(scaled=True, gamma=1.0),
        "stabilized": stabilized,
        "stabilized, τ(i) − τ(j)": replace(stabilized, form="absolute"),
        "defaults": default,
    }


def get_trained_arms(length: int) -> dict[str, Arm]:
    """Returns the paper's arms, plus two in which γ is trained without a bound."""
    arms = get_paper_arms(length)
    return arms | {
        "stabilized, γ free": arms["stabilized"].with_rope(learn=["gamma", "eta"]),
        "defaults, γ free": arms["defaults"].with_rope(**UNBOUNDED),
    }


def build_model(arm: Arm, shape: ModelShape, vocab_size: int, seed: int) -> Any:
    """Builds a Llama whose initial weights depend on `seed` but not on `arm`."""
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=shape.width,
        intermediate_size=2 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        rope_parameters={"rope_type": "default", "rope_theta": THETA},
        initializer_range=(3 * shape.width) ** -0.5,  # nn.Linear's default std; 0.02 suits much wider models
        use_cache=False,
        bos_token_id=None,
        eos_token_id=None,
    )
    set_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if arm.rope is not None and arm.form == "product":
        hf_rope_ext.apply(model, arm.rope)
    elif arm.form != "product":
        resolved = build_model(replace(arm, form="product"), shape, vocab_size, seed).model.rotary_emb
        install_encoding(model, arm.form, resolved.settings.method, resolved.frequencies[0].inv_freq)
    for module in model.modules():
        if getattr(module, "slopes", None) is not None:
            module.slopes = DeviceConstant(arm.slopes * ops.alibi_slopes(shape.heads))
    return model.to(DEVICE)

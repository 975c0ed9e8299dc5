"""Base frequencies. Transformers' own functions compute them, so that they equal those used in training."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_rope_ext.config.fields import get_settings
from hf_rope_ext.modeling.encoding import Frequencies
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY, YARN_1M
from hf_rope_ext.settings.records import Schedule
from hf_rope_ext.settings.resolved import Settings


def _compute_schedule_frequencies(rope_theta: float, pair_count: int, schedule: Schedule) -> Frequencies:
    upstream = compute_upstream_frequencies(rope_theta, pair_count, schedule)
    if schedule.checkpoint_scaling is None:
        return upstream
    # YaRN's ramp, by the number of cycles of each checkpoint frequency within the native length.
    checkpoint_inv_freq, options = (
        compute_upstream_frequencies(rope_theta, pair_count, schedule.checkpoint_scaling).inv_freq,
        schedule.options,
    )
    beta_fast, beta_slow = options.get("beta_fast", 32), options.get("beta_slow", 1)
    ramp = (math.tau * beta_fast / (options[NATIVE_LENGTH_KEY] * checkpoint_inv_freq)).log() / max(
        math.log(beta_fast / beta_slow), 1e-3
    )
    return Frequencies(
        torch.lerp(checkpoint_inv_freq, checkpoint_inv_freq / options["factor"], ramp.clamp(0, 1)),
        upstream.attention_factor,
    )


def compute_upstream_frequencies(rope_theta: float, pair_count: int, schedule: Schedule) -> Frequencies:
    # The default type is not in the registry; linear scaling by 1 gives the same bits.
    rope_type, options = {YARN_1M: "yarn", "default": "linear"}.get(schedule.name, schedule.name), schedule.options
    config = _build_stub_config(
        {"rope_type": rope_type, "rope_theta": rope_theta, "factor": 1.0, **options}, pair_count
    )
    with torch.device("cpu"):
        inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
    return Frequencies(inv_freq, float(attention_factor))


def compute_dynamic_frequencies(parameters: Mapping[str, Any], pair_count: int, length: int) -> Frequencies:
    """Return the frequencies of a length-dependent upstream rope type at sequence length `length`."""
    config = _build_stub_config(dict(parameters, partial_rotary_factor=1.0), pair_count)
    config.max_position_embeddings = length
    with torch.device("cpu"):
        inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
    return Frequencies(inv_freq, float(attention_factor))


def _build_stub_config(parameters: dict[str, Any], pair_count: int) -> SimpleNamespace:
    """Return an object with the config attributes that `ROPE_INIT_FUNCTIONS` read."""
    sizes = {"head_dim": 2 * pair_count, "hidden_size": 2 * pair_count, "num_attention_heads": 1}
    return SimpleNamespace(rope_parameters=parameters, standardize_rope_params=lambda: None, **sizes)


def compute_frequencies(settings: Settings) -> list[Frequencies]:
    """Return one set of frequencies, or under `per_request` one for each YaRN factor."""
    schedule = settings.schedule
    schedules = [schedule]
    if schedule.per_request:
        # An explicit attention_factor applies only to the checkpoint's own factor, at index 0.
        derived_options = {key: value for key, value in schedule.options.items() if key != "attention_factor"}
        schedules = [
            replace(schedule, options=(derived_options if index else schedule.options) | {"factor": factor})
            if factor > 1
            else schedule.checkpoint_scaling or Schedule("default")
            for index, factor in enumerate(schedule.request_factors)
        ]
    result = [
        _compute_schedule_frequencies(settings.rope_theta, settings.rotary_pair_count, factor_schedule)
        for factor_schedule in schedules
    ]
    return [Frequencies(inv_freq[settings.source_pairs], attention_factor) for inv_freq, attention_factor in result]


def init_rope_parameters(
    config: PreTrainedConfig, device: torch.device | None = None, **_: Any
) -> tuple[torch.Tensor, float]:
    """The entry in `ROPE_INIT_FUNCTIONS`. A model gets the rest of its encoding in `post_init`."""
    settings = get_settings(config)
    if settings is None:
        raise ValueError(f"rope_parameters={config.rope_parameters} do not specify an hf-rope-ext rope_type.")
    inv_freq, attention_factor = compute_frequencies(settings)[-1]
    return inv_freq.to(device), attention_factor

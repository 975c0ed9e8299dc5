"""Jordan decay and shear by relative distance and layer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from matplotlib.figure import FigureBase
from torch.func import functional_call

from hf_rope_ext.config.fields import get_settings
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES, JordanParameters
from hf_rope_ext.methods.jordan.settings import JORDAN, get_jordan_settings
from hf_rope_ext.methods.jordan.state_dict import has_learned_offsets, match_offsets

_DISTANCE_COUNT = 200


class DecayCurves(NamedTuple):
    """Means over KV heads and blocks, each of shape (layers, distances). ALiBi slopes are not included."""

    layers: Sequence[int]
    distances: torch.Tensor
    damping: torch.Tensor
    """e^(−γd)"""
    shear: torch.Tensor
    """|η| s(d) e^(−γd)"""
    learned: bool


def compute_decay_curves(config: Any, layers: Sequence[int], saved_offsets: Mapping[str, torch.Tensor]) -> DecayCurves:
    """Compute the curves from a Jordan config and its saved offsets, or from the initial values if there are none."""
    settings, text_config = get_settings(config), get_text_config(config)
    jordan = get_jordan_settings(settings)
    assert settings is not None and jordan is not None
    module = JordanParameters(jordan, text_config.num_key_value_heads, settings.rotary_pair_count // 2).requires_grad_(
        False
    )
    keys_by_layer = [{name: f"{layer}.self_attn.{JORDAN}.{name}" for name in OFFSET_NAMES} for layer in layers]
    offsets = {key: getattr(module, name) for layer_keys in keys_by_layer for name, key in layer_keys.items()}
    if saved_offsets:
        offsets = match_offsets("The model", saved_offsets, offsets, jordan)
    values = [
        functional_call(module, {name: offsets[key] for name, key in layer_keys.items()})
        for layer_keys in keys_by_layer
    ]
    gamma, eta = (torch.stack(tensors).flatten(1)[..., None].double() for tensors in zip(*values, strict=True))
    distances = text_config.max_position_embeddings ** torch.linspace(0, 1, _DISTANCE_COUNT, dtype=torch.float64)
    shear_distances = distances / (1 + distances / jordan.length_scale) if jordan.stabilized else distances
    damping = torch.exp(-gamma * distances)
    learned = has_learned_offsets(saved_offsets)
    return DecayCurves(layers, distances, damping.mean(1), (eta.abs() * shear_distances * damping).mean(1), learned)


def draw_decay_curves(figure: FigureBase, curves: DecayCurves) -> None:
    figure.suptitle(f"{'Learned' if curves.learned else 'Initial'} damping and shear, mean over KV heads and blocks")
    panels = ("damping  exp(−γd)", curves.damping, 1.0), ("shear  |η| s(d) exp(−γd)", curves.shear, None)
    rows = range(len(curves.layers))
    tick_step = -(-len(rows) // 16)
    axes_pair = figure.subplots(1, 2, sharey=True)
    for axes, (title, values, color_limit) in zip(axes_pair, panels, strict=True):
        mesh = axes.pcolormesh(
            curves.distances.numpy(), rows, values.numpy(), vmin=0, vmax=color_limit or float(values.max()) or 1
        )
        axes.set(xscale="log", xlabel="relative distance d (tokens)", title=title)
        axes.set_yticks(rows[::tick_step], [str(layer) for layer in curves.layers[::tick_step]])
        figure.colorbar(mesh, ax=axes)
    axes_pair[0].set_ylabel("layer")

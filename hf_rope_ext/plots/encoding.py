"""The figure that `inspect --plot` writes."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.conversion import Source
from hf_rope_ext.inspection.description import Description
from hf_rope_ext.methods.jordan.settings import JORDAN_TYPES
from hf_rope_ext.plots.envelope import compute_decay_curves, draw_decay_curves
from hf_rope_ext.plots.spectrum import draw_spectrum
from hf_rope_ext.settings.names import TUNED_WITH


def plot_encoding(source: Source, config: Any, description: Description, output_path: Path) -> None:
    is_jordan = description.settings["rope_type"] in JORDAN_TYPES
    figure = Figure(figsize=(10, 8.5 if is_jordan else 4.5), dpi=130, layout="constrained")
    panels = figure.subfigures(1 + is_jordan, 1, squeeze=False)[:, 0]
    draw_spectrum(panels[0], description)
    if is_jordan:
        saved_offsets = source.effective_offsets if TUNED_WITH in get_rope_parameters(config) else {}
        draw_decay_curves(panels[1], compute_decay_curves(config, description.rotating_layers, saved_offsets))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path)

"""Wavelength and position axis of each rotary pair."""

from matplotlib.figure import FigureBase

from hf_rope_ext.inspection.description import Description
from hf_rope_ext.settings.names import NATIVE_LENGTH_KEY

_STYLES = {"time": ("C0", "o"), "height": ("C1", "^"), "width": ("C2", "s")}


def draw_spectrum(figure: FigureBase, description: Description) -> None:
    axes, rotary_pairs = figure.subplots(), description.planes
    axes.plot([pair.wavelength / pair.stretch for pair in rotary_pairs], color="0.6", linewidth=1, label="plain RoPE")
    for name, (color, marker) in _STYLES.items():
        if wavelengths := {index: pair.wavelength for index, pair in enumerate(rotary_pairs) if pair.axis == name}:
            axes.scatter(
                list(wavelengths), list(wavelengths.values()), color=color, marker=marker, label=name, zorder=3
            )
    for label, length, style in (
        ("native length", description.settings.get(NATIVE_LENGTH_KEY), ":"),
        ("maximum length", description.max_positions, "--"),
    ):
        if length:
            axes.axhline(length, color="0.3", linestyle=style, linewidth=1, label=f"{label}, {length:,}")
    title = f"{description.settings['rope_type']} on {description.family}"
    axes.set(yscale="log", xlabel="rotary pair", ylabel="wavelength (tokens per cycle)", title=title)
    axes.legend(loc="lower right")

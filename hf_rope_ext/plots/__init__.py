"""Plots of a position encoding. Requires the `plot` extra."""

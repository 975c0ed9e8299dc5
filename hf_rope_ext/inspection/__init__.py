"""Describes a model's positional encoding and estimates its memory from its config."""

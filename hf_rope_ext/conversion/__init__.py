"""Rewrites a saved model's positional encoding. Weights are loaded only to merge an adapter."""

from hf_rope_ext.conversion.rewrite import Written, convert, export
from hf_rope_ext.conversion.source import Source

__all__ = ["Source", "Written", "convert", "export"]

"""Rope types for Transformers: self_extend, dual_chunk, yarn-1M, mrope-sectioned, jordan and jordan_stabilized.

Importing the package registers them. It imports neither torch nor Transformers until they are needed.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hf_rope_ext import import_hooks, methods  # noqa: F401
from hf_rope_ext.cache.pickle_modules import register_pickle_modules

if TYPE_CHECKING:
    from hf_rope_ext import ops
    from hf_rope_ext.apply_encoding import apply
    from hf_rope_ext.cache.compact import CompactCache
    from hf_rope_ext.inspection.description import Description, describe
    from hf_rope_ext.methods.jordan.callback import JordanCallback
    from hf_rope_ext.methods.jordan.values import jordan_parameters, jordan_values
    from hf_rope_ext.ops import grid_positions
    from hf_rope_ext.prefix_cache.reader import Reader

__all__ = [
    "CompactCache",
    "Description",
    "JordanCallback",
    "Reader",
    "apply",
    "describe",
    "grid_positions",
    "jordan_parameters",
    "jordan_values",
    "ops",
]

_LAZY_EXPORTS = {
    "CompactCache": ".cache.compact",
    "Description": ".inspection.description",
    "JordanCallback": ".methods.jordan.callback",
    "Reader": ".prefix_cache.reader",
    "apply": ".apply_encoding",
    "describe": ".inspection.description",
    "grid_positions": ".ops",
    "jordan_parameters": ".methods.jordan.values",
    "jordan_values": ".methods.jordan.values",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name in _LAZY_EXPORTS:
        return getattr(importlib.import_module(_LAZY_EXPORTS[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


import_hooks.register_import_hooks()
register_pickle_modules()

"""The rope types that act inside attention. Each has one directory, and one line here."""

from hf_rope_ext.methods.dual_chunk.settings import DualChunkSettings
from hf_rope_ext.methods.jordan.settings import JordanSettings
from hf_rope_ext.methods.self_extend.settings import SelfExtendSettings
from hf_rope_ext.settings.registry import register_method

register_method(SelfExtendSettings)
register_method(DualChunkSettings)
register_method(JordanSettings)

"""Names of config keys and of the rope types that only change the rotation."""

FORMAT_VERSION = 3
LENGTH_1M = 1 << 20

YARN_1M = "yarn-1M"
SECTIONED = "mrope-sectioned"
STOCK = "stock"  # the CLI's name for a checkpoint's upstream encoding


LAYOUT_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
NATIVE_LENGTH_KEY = "original_max_position_embeddings"
# The key for a method's native length if the base rope type already uses NATIVE_LENGTH_KEY.
ALTERNATE_NATIVE_LENGTH_KEY = "native_length"
# The key under which Qwen's checkpoints publish their dual_chunk settings.
DUAL_CHUNK_CONFIG_KEY = "dual_chunk_attention_config"
# Ministral 3 scales a query by 1 + this · ln(1 + ⌊position / original_max_position_embeddings⌋).
QUERY_SCALE = "llama_4_scaling_beta"
# The keys that a change of rope_type preserves.
MODEL_KEYS = (*LAYOUT_KEYS, QUERY_SCALE)
# The `linear` or `llama3` settings whose frequencies yarn-1M scales instead of the unscaled ones.
CHECKPOINT_SCALING_KEY = "checkpoint_scaling"
_YARN_KEYS = (
    "factor",
    NATIVE_LENGTH_KEY,
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
)
SCHEDULE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "yarn": _YARN_KEYS,
    "llama3": ("factor", NATIVE_LENGTH_KEY, "low_freq_factor", "high_freq_factor"),
    YARN_1M: (*_YARN_KEYS, "per_request", "min_factor", CHECKPOINT_SCALING_KEY),
}
# The upstream types whose frequencies depend on the current sequence length.
LENGTH_DEPENDENT_TYPES = ("dynamic", "longrope")

# Saved with a method's learned parameters: the settings that define their values.
TUNED_WITH = "tuned_with"

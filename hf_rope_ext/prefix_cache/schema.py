"""The schema of reader.json, and the migration from its format 1. docs/internals/formats.md describes both."""

from typing import Any, TypedDict

FORMAT = 2
# A layer's state tensors are named "<kind>" or "<kind>.<index or name>", after the upstream attribute that holds them.
STATE_KINDS = (
    "keys",
    "values",
    "conv_states",
    "recurrent_states",
    "compressed_states",
    "compression_tails",
    "indexer_keys",
)


class LayerIndex(TypedDict):
    kv_files: list[str]
    """Consecutive token ranges of a full-attention layer's "keys" and "values"."""
    state_file: str | None
    states: dict[str, str]
    """From each state's name to its key in `state_file`."""


class ReaderIndex(TypedDict):
    format: int
    model: dict[str, Any]
    """The fingerprint of the model that computed the cache."""
    reserved_tokens: int
    bits: list[int] | None
    """For keys and for values, if they are quantized."""
    max_cache_len: int | None
    metadata: Any
    """The cache's `CacheMetadata`."""
    token_ids_file: str
    cache_tensors_file: str | None
    """Tensors on the cache itself: in Transformers 5.17, Qwen4's position ids."""
    layers: list[LayerIndex]
    files: dict[str, dict[str, str]]
    """For each file, the dtype, shape and checksum of each tensor."""


def migrate_format_1(index: dict[str, Any]) -> ReaderIndex:
    return ReaderIndex(
        format=FORMAT,
        model=index["about"]["model"],
        reserved_tokens=index["about"]["reserved"],
        bits=index["bits"],
        max_cache_len=None,
        metadata=index["notes"],
        token_ids_file=index["ids"],
        cache_tensors_file=index["tensors"],
        layers=[_migrate_layer(layer) for layer in index["layers"]],
        files=index["files"],
    )


def _migrate_layer(layer: dict[str, Any]) -> LayerIndex:
    """Format 1 stored `vars(layer)`, with each dict as {"pairs": ...} and each tensor as {"tensor": key}."""
    states: dict[str, str] = {}
    for kind, value in layer["state"]["pairs"]:
        if kind in STATE_KINDS and value is not None:
            named = {f"{kind}.{name}": item for name, item in value["pairs"]} if "pairs" in value else {kind: value}
            states |= {name: item["tensor"] for name, item in named.items() if item is not None}
    return LayerIndex(kv_files=layer["spans"], state_file=layer["tensors"], states=states)

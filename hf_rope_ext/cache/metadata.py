"""What later forward passes need to know about how a cache was filled."""

import gc
from typing import Any, TypedDict

import torch
from transformers.cache_utils import Cache

_ATTRIBUTE = "rope_ext_notes"
UPSTREAM_SETTINGS = "the stock ones"


class WeightsVersion(TypedDict, total=False):
    adapters: list[str]  # the active ones
    sample_hash: str  # a hash of the adapters' scales and of a sample of each weight
    model_id: str  # the model instance within which `counter_hash` can be compared
    counter_hash: int  # a hash of the parameters' ids, version counters and optimizer step counts


class CacheMetadata(TypedDict, total=False):
    """A plain dict, so that `torch.load` accepts it. Its keys and its attribute's name are part of saved caches."""

    settings: str
    weights: WeightsVersion
    change_key: str | None  # set by a single-token forward call; the next one compares `weights` only if it differs
    # Under per_request, keys have the YaRN factor of their sequence's length unless the cache has been cropped.
    choice: int  # the index of the factor, if all sequences have the same
    mixed_from: int  # otherwise, the cache length at which they got theirs
    packed: bool  # whether it holds packed documents
    reserve: int  # the capacity to allocate


def get_metadata(cache: Cache | None, past_length: int | torch.Tensor) -> CacheMetadata:
    """Return the metadata for a forward pass to update. That of an empty cache describes discarded tokens."""
    metadata: Any = getattr(cache, _ATTRIBUTE, {})
    if torch.is_tensor(past_length):  # in a compiled step, where a copy would add a guard on each value
        return metadata  # type: ignore[no-any-return]
    return metadata.copy() if past_length else {"reserve": metadata.get("reserve", 0)}


def set_metadata(cache: Cache, metadata: CacheMetadata) -> None:
    setattr(cache, _ATTRIBUTE, metadata)


def reserve_capacity(cache: Cache, capacity: int) -> None:
    """Set the capacity of the next allocation, also for layers that the cache has yet to create."""
    setattr(cache, _ATTRIBUTE, {**getattr(cache, _ATTRIBUTE, {}), "reserve": capacity})


def check_cache_settings(metadata: CacheMetadata, settings: str) -> None:
    if metadata.get("settings", settings) != settings:
        raise ValueError(
            f"The KV cache was computed with other rope settings, {metadata['settings']}. Create a new cache, or "
            "if it holds this model's saved keys, build it after the model has its settings."
        )


def has_plugin_settings(cache: Cache | None) -> bool:
    """Whether a plugin type filled it. It may have been emptied since."""
    return bool(getattr(cache, _ATTRIBUTE, {}).get("settings", UPSTREAM_SETTINGS) != UPSTREAM_SETTINGS)


def mark_upstream_cache(cache: Cache | None) -> None:
    if cache is not None and not torch.compiler.is_compiling():
        set_metadata(cache, CacheMetadata(settings=UPSTREAM_SETTINGS))


def mark_all_upstream_caches() -> None:
    """When a loaded model gets a plugin type, the caches that it filled earlier must not pass for rebuilt ones."""
    cache_classes = [Cache]
    for cache_class in cache_classes:
        cache_classes += cache_class.__subclasses__()
    for cache in gc.get_referrers(*cache_classes):
        if type(cache) in cache_classes and "settings" not in vars(cache).get(_ATTRIBUTE, ()):
            mark_upstream_cache(cache)

"""Detects that a model's weights or adapters are not those that filled a cache, without reading all the weights.

Version counters, optimizer step counts and object ids detect any in-place operation and any replaced parameter. They
miss writes through `.data`, as in LoRA's merge, and they mean nothing in another process. A strided sample of each
tensor covers those cases.
"""

import collections
import hashlib
import itertools
import secrets
import weakref
from collections.abc import Iterable

import torch
from accelerate.utils import has_offloaded_params
from peft.tuners.lora.variants import ALoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch._subclasses import FakeTensor

from hf_rope_ext.cache.metadata import CacheMetadata, WeightsVersion
from hf_rope_ext.modeling.change_counters import get_change_count, get_step_count, install_change_counters
from hf_rope_ext.modeling.weights import (
    get_active_adapters,
    get_adapter_scales,
    get_tuner_layers,
    iter_inner_tensors,
    iter_weights,
)

WEIGHTS_MISMATCH_MESSAGE = "with other weights than this model or its adapter has"
_SAMPLE_COUNT, _MAX_UNSAMPLED_SIZE = 256, 2048
# Not an attribute, which a copy of the model would inherit.
_MODEL_IDS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def _get_model_id(decoder: nn.Module) -> str:
    return _MODEL_IDS.get(decoder) or _MODEL_IDS.setdefault(decoder, secrets.token_hex(8))


def can_read_weights() -> bool:
    """Tensors have no accessible data under `torch.compile`, a `torch.func` transform or `FakeTensorMode`."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def get_change_key(decoder: nn.Module) -> str:
    """Return, in O(1), a key that differs for another model and after any adapter switch or optimizer step."""
    return f"{_get_model_id(decoder)}:{get_change_count()}"


def compute_adapter_version(decoder: nn.Module) -> WeightsVersion:
    """Return a version that has only the active adapters, and so remains valid across weight updates."""
    install_change_counters()
    return WeightsVersion(adapters=_get_cache_adapters(get_tuner_layers(decoder)))


@torch.no_grad()
def compute_weights_version(decoder: nn.Module, has_run: bool = True) -> WeightsVersion:
    """Unless the decoder `has_run`, quantized weights get no version, since a library may repack them at first use."""
    install_change_counters()
    tuner_layers = get_tuner_layers(decoder)
    adapters = _get_cache_adapters(tuner_layers)
    counters, tensors = [], []
    for module, name, weight in iter_weights(decoder, adapters):
        if "_is_fsdp_managed_module" in vars(module) or hasattr(weight, "ds_id"):
            continue  # its local tensor depends on whether it is gathered
        if weight.is_meta and has_offloaded_params(module):
            weight = module._hf_hook.weights_map[name]  # type: ignore[union-attr,index]
        elif name in module._parameters:  # a device move replaces buffers
            counters.append((id(weight), 0 if weight.is_inference() else weight._version, get_step_count(weight)))
        tensors += [tensor for tensor in iter_inner_tensors(weight) if _has_data(tensor)]
    version = WeightsVersion(adapters=adapters)
    if has_run or all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in tensors):
        scales = [
            (layer.merged, get_adapter_scales(layer, names))
            for layer in tuner_layers
            if (names := _get_applied_adapters(layer, adapters))
        ]
        version["sample_hash"] = _hash_samples(tensors, str(scales))
        version["model_id"], version["counter_hash"] = _get_model_id(decoder), hash(tuple(counters))
    return version


def describe_version_difference(recorded: WeightsVersion, current: WeightsVersion) -> str | None:
    """Describe the difference, to follow "The KV cache was computed"."""
    if recorded["adapters"] != current["adapters"]:
        return f"with the active adapters {recorded['adapters']}, and this model has {current['adapters']}"
    if "sample_hash" not in recorded or "sample_hash" not in current:
        return None
    if recorded["sample_hash"] != current["sample_hash"]:
        return WEIGHTS_MISMATCH_MESSAGE
    if recorded["model_id"] == current["model_id"] and recorded["counter_hash"] != current["counter_hash"]:
        return f"{WEIGHTS_MISMATCH_MESSAGE}: a parameter has since been replaced or written to"
    return None


def differs_only_in_counters(recorded: WeightsVersion, current: WeightsVersion) -> bool:
    """If so, the values may be equal, as after `load_state_dict` of the same weights."""
    return recorded != current and {**recorded, "counter_hash": 0} == {**current, "counter_hash": 0}


def check_cache_weights(metadata: CacheMetadata, current: WeightsVersion) -> None:
    if "weights" in metadata and (difference := describe_version_difference(metadata["weights"], current)):
        raise ValueError(f"The KV cache was computed {difference}. Pass the full sequence with a new cache.")


def _has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def _get_cache_adapters(tuner_layers: list[BaseTunerLayer]) -> list[str]:
    """Return the active adapters except aLoRAs, which are designed to share the base model's cache."""
    return [name for name in get_active_adapters(tuner_layers) if not _is_alora(name, tuner_layers)]


def _is_alora(adapter: str, tuner_layers: list[BaseTunerLayer]) -> bool:
    variants = (vars(layer).get("lora_variant", {}).get(adapter) for layer in tuner_layers)
    return isinstance(next(filter(None, variants), None), ALoraLinearVariant)


def _get_applied_adapters(layer: BaseTunerLayer, adapters: list[str]) -> list[str]:
    """A layer that only an inactive adapter targets must count as the base layer."""
    if layer.disable_adapters:
        return []
    containers = [getattr(layer, name) for name in layer.adapter_layer_names]
    return [name for name in layer.active_adapters if name in adapters and any(name in each for each in containers)]


def _hash_samples(tensors: Iterable[torch.Tensor], prefix: str) -> str:
    """The result does not depend on the tensors' devices."""
    samples_by_dtype = collections.defaultdict(list)
    for tensor in tensors:
        samples_by_dtype[tensor.dtype].append(_sample_tensor(tensor))
    digest = hashlib.sha256(prefix.encode())
    for samples in samples_by_dtype.values():
        for _, group in itertools.groupby(samples, lambda sample: sample.device):
            digest.update(torch.cat(list(group)).view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()


def _sample_tensor(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if not tensor.is_contiguous():  # so that flattening a transposed weight copies nothing
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.itemsize == 1:  # `cat` lacks some 8-bit dtypes
        tensor = tensor.view(torch.uint8)
    size = tensor.numel()
    # An odd step visits different columns.
    return tensor.reshape(-1)[:: 1 if size <= _MAX_UNSAMPLED_SIZE else size // _SAMPLE_COUNT | 1]

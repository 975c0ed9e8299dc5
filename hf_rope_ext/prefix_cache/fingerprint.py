"""A model fingerprint: everything that cached keys and values depend on. Its keys are part of reader.json."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from transformers import PreTrainedModel

from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.layers import SLIDING, get_text_config
from hf_rope_ext.modeling.lookup import get_active_settings, get_decoder
from hf_rope_ext.modeling.weights import (
    get_active_adapters,
    get_adapter_scales,
    get_tuner_layers,
    iter_inner_tensors,
    iter_weights,
)
from hf_rope_ext.modeling.weights_version import WEIGHTS_MISMATCH_MESSAGE

Fingerprint = dict[str, Any]

_BLOCK_WORDS = 4096
# Keys about files, generation and outputs. The rope settings are taken from the model instead.
_IGNORED_CONFIG_KEYS = re.compile(
    r"(|bos|eos|pad|output|rope)_|architectures|auto_map|dtype|id2label|label2id|quantization_config|return_dict|"
    r"transformers_version|use_cache"
)


@torch.no_grad()
def warm_up_quantized_weights(model: PreTrainedModel) -> None:
    """A library may repack quantised weights at their first use, which must not count as a change of the model."""
    if getattr(model, "is_quantized", False):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)


def compute_fingerprint(model: PreTrainedModel) -> Fingerprint:
    return describe_model(model) | {"weights": compute_weights_checksum(model)}


def compute_weights_checksum(model: PreTrainedModel) -> str:
    """It reads every weight twice on its own device."""
    adapters, weights = get_active_adapters(get_tuner_layers(model)), hashlib.sha256()
    for root in filter(None, (get_decoder(model), model.get_output_embeddings())):
        for module, name, weight in iter_weights(root, adapters):
            if weight.is_meta:
                with align_module_device(module):
                    weight = getattr(module, name).detach()
            for tensor in iter_inner_tensors(weight):
                weights.update(compute_checksum(tensor).encode())
    for layer in get_tuner_layers(model):
        weights.update(str(get_adapter_scales(layer, adapters) or "").encode())
    return weights.hexdigest()


def describe_model(model: PreTrainedModel) -> Fingerprint:
    """Return the JSON-serializable fingerprint without "weights"."""
    settings, decoder = get_active_settings(model), get_decoder(model)
    config = get_text_config(model.config).to_dict()
    fields = {
        "dtype": str(decoder.dtype).removeprefix("torch."),
        "rope settings": settings.to_dict() if settings else get_rope_parameters(model.config),
        "active adapters": get_active_adapters(get_tuner_layers(model)),
        "config": {key: value for key, value in config.items() if not _IGNORED_CONFIG_KEYS.match(key)}
        | {SLIDING: (config.get("rope_parameters") or {}).get(SLIDING)},
    }
    return dict(json.loads(json.dumps(fields, default=str)))


def describe_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """Describe the first difference, to follow "The text was read". Only config keys that both have are compared."""
    settings = {key: saved["config"][key] for key in sorted(saved["config"].keys() & current["config"].keys())}
    for key in "dtype", "rope settings", "active adapters":
        if saved[key] != current[key]:
            before, after = (
                _get_differing_items(saved[key], current[key]),
                _get_differing_items(current[key], saved[key]),
            )
            return f"with the {key} {before}, and this model has {after}"
    for key, value in settings.items():
        if value != current["config"][key]:
            return f"with {key}={value}, and this model has {current['config'][key]}"
    return None if saved.get("weights") == current.get("weights") else WEIGHTS_MISMATCH_MESSAGE


def _get_differing_items(value: Any, other: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: item for key, item in value.items() if other.get(key) != item} or value


def compute_checksum(tensor: torch.Tensor) -> str:
    """Hash its bytes. Blocks are summed on the tensor's device, so that little is transferred and hashed."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    aligned_size = len(data) - len(data) % (8 * _BLOCK_WORDS)
    digest = hashlib.sha256(data[aligned_size:].cpu().numpy().tobytes())
    if aligned_size:
        blocks = data[:aligned_size].view(torch.int64).view(-1, _BLOCK_WORDS)
        # A block's sum does not see a change of order within it, so each offset is summed over the blocks too.
        digest.update(torch.cat([blocks.sum(1), blocks.sum(0)]).cpu().numpy().tobytes())
    return digest.hexdigest()

"""LoRA adapter validation. vLLM's loader ignores an adapter's rope settings and would run it with any encoding."""

import json
from typing import Any

from hf_rope_ext.adapters import record
from hf_rope_ext.adapters.base_config import get_missing_edits
from hf_rope_ext.config.fields import drop_tuned_with, get_rope_parameters
from hf_rope_ext.integrations.vllm.options import SECTION_KEYS, get_served_settings
from hf_rope_ext.utils.patching import Call


def load_adapter(call: Call, manager: Any, request: Any, /) -> Any:
    from vllm.lora.utils import get_adapter_absolute_path

    saved = record.read_adapter_config(get_adapter_absolute_path(request.lora_path), {})
    if record.get_record(saved):
        check_adapter(request.lora_name, saved, manager._adapter_manager.model.config)
    return call()


def check_adapter(name: str, saved: Any, config: Any) -> None:
    remedy = "Merge it with `hf-rope-ext convert ADAPTER OUT --merge`, and serve OUT"
    if record.has_offsets(saved):
        raise ValueError(f"The adapter {name!r} has its own Jordan γ and η, which vLLM cannot switch. {remedy}.")
    if edits := get_missing_edits(config, record.get_record(saved) or {}):
        raise ValueError(
            f"The adapter {name!r} was trained with another config than this server runs. {remedy}; or serve its base "
            f"with --hf-overrides '{json.dumps(edits)}'."
        )
    required, settings = drop_tuned_with(record.get_adapter_rope_parameters(saved) or {}), get_served_settings(config)
    ignored_keys = (
        () if settings and "mrope_section" in get_rope_parameters(config) else SECTION_KEYS
    )  # text-only serving drops them
    served = settings.to_dict() if settings else {}
    if any(required.get(key) != served.get(key) for key in (*required, *served) if key not in ignored_keys):
        raise ValueError(
            f"The adapter {name!r} was trained under other rope settings than this server runs, "
            f"{settings or 'the stock ones'}. {remedy}; or serve its base with --hf-overrides "
            f"'{json.dumps({'rope_scaling': required})}'."
        )

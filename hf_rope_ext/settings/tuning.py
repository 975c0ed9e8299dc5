"""The `tuned_with` record, which ties learned parameters to the settings that they were learned with."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.names import SCHEDULE_KEYS, TUNED_WITH
from hf_rope_ext.settings.registry import get_method
from hf_rope_ext.settings.values import create_setting_error


def check_tuned_with(tuned_with: Any, requested: Mapping[str, Any]) -> None:
    """Raise ValueError if the `requested` settings would drop or reinterpret the learned parameters."""
    method = get_method(tuned_with.get("rope_type")) if isinstance(tuned_with, Mapping) else None
    if method is None or not method.learned_parameters:
        raise create_setting_error(
            TUNED_WITH, tuned_with, "this record is invalid. Restore config.json as it was saved."
        )
    if (rope_type := requested.get("rope_type")) not in method.rope_types:
        base_type = rope_type if isinstance(rope_type, str) and rope_type in SCHEDULE_KEYS else "default"
        raise create_setting_error(
            "rope_type",
            rope_type,
            f"that would drop this model's learned {method.learned_parameters}. To change the base frequencies, use "
            f'{{"rope_type": "{tuned_with["rope_type"]}", "base_rope_type": "{base_type}"}}.',
        )
    for key, value in tuned_with.items():
        if requested.get(key) != value:
            raise create_setting_error(
                key,
                requested.get(key),
                f"this model's {method.learned_parameters} were learned with {key}={value!r}, and would be "
                "reinterpreted. Keep that value, or start from the checkpoint that it was tuned from.",
            )

"""The rope settings record in adapter_config.json. Imports neither torch nor PEFT.

The record is in that file, not a separate one, so that every copy, upload or download of the adapter includes it.
`peft_type` gets a suffix, so PEFT fails to load the adapter unless this package is imported to remove it.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from hf_rope_ext.config.overrides import MAX_LENGTH_KEY
from hf_rope_ext.config.tokenizer_limit import extend_saved_limit
from hf_rope_ext.methods.jordan.settings import JORDAN
from hf_rope_ext.settings.formats import upgrade_settings
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call, Hook

if TYPE_CHECKING:
    from peft import PeftConfig

# A model's PeftConfig, a saved config as returned by `read_adapter_config`, or None.
AdapterConfig: TypeAlias = "PeftConfig | SimpleNamespace | None"

FILE = "adapter_config.json"
RECORD = "hf_rope_ext"  # the JSON key, and an attribute of a model's PeftConfig
BASE = "base_config"  # the record's key for other required config fields; added in format 3
# An attribute of the user's PeftConfig that lists the models' copies, since the user may save the original.
COPIES = "_rope_ext_copies"
_PEFT_TYPE_SUFFIX = " (needs `import hf_rope_ext`)"
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")


def get_hooks() -> Iterator[Hook]:
    from peft.config import PeftConfigMixin

    yield Hook(PeftConfigMixin, PeftConfigMixin.save_pretrained, _save_config)


class _VersionWithRecord(str):
    """A `peft_version` with the record attached, since `replace` and `to_dict` preserve only dataclass fields."""

    record: dict[str, Any]


def _attach_record(version: str, record: dict[str, Any]) -> _VersionWithRecord:
    tagged_version = _VersionWithRecord(version)
    tagged_version.record = record
    return tagged_version


def set_record(peft_config: "PeftConfig | SimpleNamespace", record: dict[str, Any] | None) -> None:
    version = str(peft_config.peft_version)
    vars(peft_config).update({RECORD: record, "peft_version": _attach_record(version, record) if record else version})


def get_record(peft_config: AdapterConfig) -> dict[str, Any] | None:
    """Return the record: the adapter's "rope_parameters" and its base checkpoint's "base_rope_parameters"."""
    return getattr(peft_config, RECORD, None) or getattr(getattr(peft_config, "peft_version", None), "record", None)


def get_adapter_rope_parameters(peft_config: AdapterConfig) -> dict[str, Any] | None:
    return (get_record(peft_config) or {}).get("rope_parameters")


def has_offsets(peft_config: AdapterConfig) -> bool:
    return JORDAN in (getattr(peft_config, "modules_to_save", None) or ())


def create_conflict_error(
    adapter: Mapping[str, Any] | None, other_name: str, other: Mapping[str, Any] | None
) -> ValueError:
    descriptions = [json.dumps(rope) if rope else "the stock encoding" for rope in (adapter, other)]
    return ValueError(
        f"The adapter's rope settings conflict with those of {other_name}.\n  adapter: {descriptions[0]}\n  other:   "
        f"{descriptions[1]}\nThe adapter applies its saved settings, so load it on a new instance of its base model, "
        "without rope_scaling or adapters trained with other settings. To change them afterwards, use "
        "hf_rope_ext.apply."
    )


def read_adapter_config(path: Any, options: Mapping[str, Any]) -> SimpleNamespace | None:
    """Return the fields of a saved adapter's config, or None if it cannot be read."""
    from transformers.utils import find_adapter_config_file

    saved = None
    with contextlib.suppress(OSError, ValueError):  # the upstream loader reports these errors
        file = path and find_adapter_config_file(str(path), **{k: options[k] for k in _HUB_OPTIONS if options.get(k)})
        saved = file and json.loads(Path(file).read_bytes())
    return SimpleNamespace(**_parse_saved_config(saved, str(file))) if isinstance(saved, dict) else None


def load_config_json(call: Call, _: type, file: str, /) -> dict[str, Any]:
    return _parse_saved_config(call(), file)


def _parse_saved_config(saved: dict[str, Any], file: str) -> dict[str, Any]:
    if RECORD not in saved and not str(saved.get("peft_type")).endswith(_PEFT_TYPE_SUFFIX):
        return saved
    record = saved.get(RECORD)
    parameters = record.get("rope_parameters") if isinstance(record, Mapping) else None
    is_complete = isinstance(parameters, Mapping) and "format_version" in parameters and is_plugin_rope(parameters)
    if not (record and is_complete and isinstance(record.get(BASE, {}), Mapping)):
        raise ValueError(
            f"{file} belongs to an adapter trained with hf-rope-ext, but the settings under {RECORD!r} are missing or "
            "corrupt. Restore the original file."
        )
    if not isinstance(saved.get("peft_type"), str):
        raise ValueError(f"{file} has peft_type={saved.get('peft_type')!r}. Restore the original file.")
    patching.activate_hooks()
    record = {key: upgrade_settings(value) if isinstance(value, Mapping) else value for key, value in record.items()}
    version = _attach_record(saved.get("peft_version") or "0", record)
    del saved[RECORD]
    return saved | {"peft_type": saved["peft_type"].removesuffix(_PEFT_TYPE_SUFFIX), "peft_version": version}


def _save_config(call: Call, peft_config: "PeftConfig", save_directory: str, /) -> None:
    *earlier_copies, latest_copy = getattr(peft_config, COPIES, [peft_config])
    if any(
        (get_record(other), has_offsets(other)) != (get_record(latest_copy), has_offsets(latest_copy))
        for other in earlier_copies
    ):
        raise ValueError(
            "This PeftConfig was passed to models with different rope settings, so its settings are ambiguous. Call "
            "the model's save_pretrained, or save model.peft_config[name]."
        )
    call()
    if record := get_record(latest_copy):
        file = Path(save_directory, FILE)
        saved = json.loads(file.read_bytes())
        saved |= {"peft_type": saved["peft_type"] + _PEFT_TYPE_SUFFIX, RECORD: record}
        saved |= {"modules_to_save": latest_copy.modules_to_save} if has_offsets(latest_copy) else {}
        file.write_text(json.dumps(saved, indent=2), encoding="utf-8")
        max_length = record.get(BASE, {}).get(MAX_LENGTH_KEY)
        extend_saved_limit(save_directory, saved.get("base_model_name_or_path"), record["rope_parameters"], max_length)

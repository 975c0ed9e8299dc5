"""`convert` and `export`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hf_rope_ext.adapters.base_config import create_record
from hf_rope_ext.adapters.record import set_record
from hf_rope_ext.checkpoints.model_cards import write_card_section
from hf_rope_ext.config.ambiguous_length import allow_ambiguous_native_length
from hf_rope_ext.config.families import get_family
from hf_rope_ext.config.fields import drop_tuned_with, get_rope_parameters, get_settings
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.conversion import config_file, engines, tokenizer
from hf_rope_ext.conversion.copying import copy_files
from hf_rope_ext.conversion.jordan import build_jordan_tensors
from hf_rope_ext.conversion.remote_code import add_shim, has_shim, remove_shim
from hf_rope_ext.conversion.source import CONFIG_NAME, Source, write_json
from hf_rope_ext.conversion.staging import (
    check_disk_space,
    check_no_overlap,
    check_output_available,
    create_scratch_directory,
    remove_stale_scratch_directories,
    stage_output,
)
from hf_rope_ext.conversion.upstream import (
    check_upstream_matches,
    create_export_error,
    get_upstream_parameters,
    remove_method,
    select_static_factor,
)
from hf_rope_ext.inspection.sources import apply_override, reload_config
from hf_rope_ext.methods.jordan.settings import JORDAN, LEARNED_NOTE, get_envelope_export_blocker, get_jordan_settings
from hf_rope_ext.methods.jordan.state_dict import has_learned_offsets
from hf_rope_ext.settings.merge import get_original_max_length
from hf_rope_ext.settings.names import DUAL_CHUNK_CONFIG_KEY, STOCK, TUNED_WITH, YARN_1M
from hf_rope_ext.settings.registry import ROPE_TYPES, suggest_name
from hf_rope_ext.settings.resolved import Settings

ADAPTER_DIRECTORY = "adapter"


@dataclass(frozen=True)
class Written:
    """The report of `convert` or `export`. The field names are JSON keys."""

    folder: str
    rope_parameters: dict[str, Any]
    max_position_embeddings: int
    adapter: str | None
    """The adapter's output directory, if the source is an adapter and was not merged."""
    left_out: list[str]
    """Entries of the source directory that were not copied."""
    notes: list[str]
    """Caveats, such as settings that another engine interprets differently."""


def convert(
    model: str | Path,
    output_directory: str | Path,
    rope_scaling: Mapping[str, Any] | None,
    *,
    remote_code: bool = False,
    merge: bool = False,
    overwrite: bool = False,
) -> Written:
    """Copy a checkpoint or an adapter with new rope settings.

    Args:
        model: The directory or Hub name of the checkpoint or adapter.
        output_directory: The directory to write.
        rope_scaling: The override to merge into the saved settings.
        remote_code: Add a file through which `trust_remote_code=True` imports the plugin.
        merge: Merge the adapter into its base model.
        overwrite: Replace a saved model in `output_directory`.
    """
    original_source, output_directory = Source(model), Path(output_directory)
    remove_stale_scratch_directories(output_directory)
    check_output_available(output_directory, overwrite)
    settings = _require_settings(
        original_source.load_config(rope_scaling), "convert"
    )  # before any weights are downloaded
    if original_source.adapter is not None and not merge:
        _check_adapter(original_source, settings, remote_code)
    with (
        allow_ambiguous_native_length(),  # validated above, with `rope_scaling`
        _prepare_source(original_source, output_directory, merge) as (source, scratch_directory, notes),
        stage_output(output_directory, scratch_directory, {"": source}, overwrite) as staging_directory,
    ):
        # Check the tensors, so that learned values are not discarded if the config lost its `tuned_with`.
        config = source.load_config(rope_scaling, tuned=has_learned_offsets(source.offsets))
        copy_files(source, staging_directory, build_jordan_tensors(source, config))
        if source.adapter is not None:
            base_parameters = drop_tuned_with(get_rope_parameters(source.base.load_config()))
            _write_adapter(source, staging_directory, create_record(settings, base_parameters, config))
        else:
            if remote_code or has_shim(vars(config)):
                add_shim(config, staging_directory)
            config.save_pretrained(staging_directory)
            if unknown_rope_keys := config_file.get_unknown_keys(original_source.base.read_config_file()):
                notes.append(
                    f"Transformers does not read {', '.join(unknown_rope_keys)}, so the copy's settings omit it."
                )
        _update_tokenizer_length(staging_directory, original_source, settings, _get_max_length(config))
        write_card_section(staging_directory, settings, adapter=source.adapter is not None)
    notes += [LEARNED_NOTE] * (TUNED_WITH in get_rope_parameters(config))
    adapter = None if source.adapter is None else str(output_directory)
    return Written(
        str(output_directory),
        get_rope_parameters(config),
        _get_max_length(config),
        adapter,
        _list_skipped_files(original_source),
        notes,
    )


def export(
    model: str | Path,
    output_directory: str | Path,
    rope_scaling: Mapping[str, Any] | str | None = None,
    *,
    length: int | None = None,
    drop_jordan: bool = False,
    merge: bool = False,
    overwrite: bool = False,
) -> Written:
    """Copy a checkpoint with equivalent upstream settings. Raises ValueError if there are none.

    An upstream adapter cannot store rope settings, so its base model is written to `output_directory` and the adapter
    to the `adapter` subdirectory.

    Args:
        model: The directory or Hub name of the checkpoint or adapter.
        output_directory: The directory to write.
        rope_scaling: An override, or "stock" to export a `self_extend` or `dual_chunk` model's native length.
        length: With `per_request`, the maximum sequence length to serve, which selects the factor.
        drop_jordan: Export with γ = η = 0, which changes the outputs unless both were already 0.
        merge: Merge the adapter into its base model.
        overwrite: Replace a saved model in `output_directory`.
    """
    original_source, output_directory = Source(model), Path(output_directory)
    remove_stale_scratch_directories(output_directory)
    check_output_available(output_directory, overwrite)
    plugin_config, settings = _resolve_export_settings(original_source, rope_scaling, length, drop_jordan)
    original_json, length = original_source.read_base_config_file(), settings.max_positions
    parameters = engines.add_attn_factor(
        get_upstream_parameters(plugin_config, settings) | config_file.get_unknown_keys(original_json), settings
    )
    check_upstream_matches(
        reload_config(
            plugin_config, config_file.apply_upstream_settings(original_json, parameters, length, plugin_config)
        ),
        settings,
    )
    # Checked last because it downloads the weights.
    if not drop_jordan and has_learned_offsets(original_source.effective_offsets):
        raise create_export_error(*get_envelope_export_blocker("learned"))

    with _prepare_source(original_source, output_directory, merge) as (source, scratch_directory, notes):
        sources = {"": source.base} | ({} if source.adapter is None else {ADAPTER_DIRECTORY: source})
        with stage_output(output_directory, scratch_directory, sources, overwrite) as staging_directory:
            for subdirectory, entry in sources.items():
                copy_files(entry, staging_directory / subdirectory, jordan_tensors={})  # upstream loaders reject them
                _update_tokenizer_length(staging_directory / subdirectory, original_source, settings, length)
                tokenizer.convert_to_transformers_4_format(staging_directory / subdirectory)
                write_card_section(staging_directory / subdirectory, None)
            saved = config_file.apply_upstream_settings(
                source.read_base_config_file(), parameters, length, plugin_config
            )
            remove_shim(saved, staging_directory)
            write_json(staging_directory / CONFIG_NAME, saved)
            if source.adapter is not None:
                _write_adapter(source, staging_directory / ADAPTER_DIRECTORY, None, base=output_directory.resolve())
    if config_file.get_text_section(original_json).get(DUAL_CHUNK_CONFIG_KEY):
        notes.append(f"{DUAL_CHUNK_CONFIG_KEY} was removed, because it makes vLLM ignore these settings.")
    if get_family(plugin_config).sliding_rope:
        notes.append(
            "These settings are for the full-attention layers. Check that your engine applies them to no other."
        )
    if (
        original_source.adapter_settings
        and rope_scaling not in (None, STOCK)
        and get_settings(original_source.load_config()) != get_settings(plugin_config)
    ):
        notes.append(
            "The adapter was tuned under other settings and may perform worse with these. Compare them with `eval`."
        )
    notes += engines.get_engine_warnings(parameters, settings, get_family(plugin_config).name)
    adapter = None if source.adapter is None else str(output_directory / ADAPTER_DIRECTORY)
    return Written(str(output_directory), parameters, length, adapter, _list_skipped_files(original_source), notes)


def _resolve_export_settings(
    source: Source, rope_scaling: Any, length: int | None, drop_jordan: bool
) -> tuple[PreTrainedConfig, Settings]:
    """Return the config with the override applied, and the part of its settings that upstream code must compute."""
    config = source.load_config()
    saved = get_settings(config)
    get_rope_parameters(config).pop(TUNED_WITH, None)  # `export` checks the tensors instead
    settings = _require_settings(apply_override(config, None if rope_scaling == STOCK else rope_scaling), "export")
    if rope_scaling == STOCK and settings.method_native_length:
        vars(get_text_config(config))["max_position_embeddings"] = settings.method_native_length
        settings = replace(settings, method=None)
    elif rope_scaling == STOCK and settings.schedule.name == YARN_1M:
        raise ValueError(f"{source.name} uses YaRN, which can be exported directly. Omit --rope {STOCK}.")
    if drop_jordan and not (get_jordan_settings(settings) or get_jordan_settings(saved)):
        raise ValueError(f"{source.name} has no Jordan type, so --drop-jordan has nothing to drop.")
    return config, select_static_factor(
        remove_method(replace(settings, max_positions=_get_max_length(config)), drop_jordan), length
    )


@contextlib.contextmanager
def _prepare_source(source: Source, output_directory: Path, merge: bool) -> Iterator[tuple[Source, Path, list[str]]]:
    """Yield the source to copy (merged if `merge`), a scratch directory, and notes for the report."""
    if merge and source.adapter is None:
        raise ValueError(f"{source.name} is not an adapter, so --merge does not apply. Omit it.")
    for entry in source, source.base:
        if entry is source or Path(entry.name).exists():  # do not download a base model for this check
            check_no_overlap(output_directory, entry)
    with create_scratch_directory(output_directory) as scratch_directory:
        notes = []
        if merge:
            from hf_rope_ext.conversion.loading import merge_adapter  # PEFT and the models take seconds to import

            check_disk_space(scratch_directory, [source.base] * 2)
            source, base = merge_adapter(source, scratch_directory / "merged"), source.base
            if source.load_config().model_type != base.load_config().model_type:
                notes.append("The adapter was trained on the text class, so the merged model has no vision tower.")
        yield source, scratch_directory, notes


def _require_settings(config: PreTrainedConfig, command: str) -> Settings:
    if settings := get_settings(config):
        return settings
    name = get_rope_parameters(config).get("rope_type")
    raise ValueError(
        f"The rope type {name!r} is not one of this package's, so there is nothing to {command}."
        f"{suggest_name(name, ROPE_TYPES)} Set --rope to one of {', '.join(ROPE_TYPES)}."
    )


def _check_adapter(source: Source, settings: Settings, remote_code: bool) -> None:
    if remote_code:
        raise ValueError(
            "--remote-code does not apply to an adapter: PEFT runs no code from it. Add --merge, or use `run`."
        )
    if (jordan_settings := get_jordan_settings(settings)) and jordan_settings.learn and not source.adapter_has_offsets:
        raise ValueError(
            f'The adapter {source.name} stores no γ and η. Add "learn": [] to keep them at their initial '
            "values, or add --merge."
        )


def _write_adapter(source: Source, directory: Path, record: dict[str, Any] | None, base: Path | None = None) -> None:
    saved = copy.copy(source.adapter)
    set_record(saved, record)
    if record is None and source.adapter_has_offsets:
        saved.modules_to_save = [name for name in saved.modules_to_save if name != JORDAN] or None
    if base is not None:
        saved.base_model_name_or_path, saved.revision = str(base), None
    saved.save_pretrained(str(directory), auto_mapping_dict=saved.auto_mapping)


def _get_max_length(config: PreTrainedConfig) -> int:
    return int(get_text_config(config).max_position_embeddings)


def _update_tokenizer_length(directory: Path, source: Source, settings: Settings, length: int) -> None:
    old_length = _get_max_length(source.load_config())
    native_length = min(
        old_length,
        _get_max_length(source.base.load_config()),
        get_original_max_length(settings.to_dict()) or old_length,
    )
    tokenizer.update_max_length(directory, native_length, old_length, length)


def _list_skipped_files(source: Source) -> list[str]:
    copied = {file.relative_to(source.directory).parts[0] for file in source.files}
    return sorted(path.name for path in source.directory.glob("[!.]*") if path.name not in copied)

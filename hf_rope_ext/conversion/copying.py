"""Copies a model's files, streaming safetensors shards in blocks."""

import json
import shutil
from collections.abc import Collection, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import save

from hf_rope_ext.conversion.source import WEIGHTS_INDEX_NAME, Source, read_json, write_json
from hf_rope_ext.utils.progress import create_progress_bar

Tensors = Mapping[str, torch.Tensor]

_BLOCK_BYTES = 1 << 24
_LENGTH_PREFIX_BYTES = 8  # also the alignment of the data that follows the header
_METADATA = "__metadata__"


def copy_files(source: Source, output_directory: Path, jordan_tensors: Tensors, exclude: Collection[Path] = ()) -> None:
    """Copy `source`'s files except `exclude`. `jordan_tensors` replaces any stored γ and η."""
    files = [file for file in source.files if file not in exclude]
    files_with_offsets = {file for key, file in source.get_weight_map().items() if key in source.offsets}
    total = sum(file.stat().st_size for file in files)
    with create_progress_bar("Copying", total, unit="B") as progress:
        for file in files:
            target = output_directory / file.relative_to(source.directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            added = jordan_tensors if file == source.weight_files[-1] else {}
            if added or file in files_with_offsets:
                _rewrite_shard(file, target, source.offsets, added)
            else:
                shutil.copyfile(file, target)
            progress.update(file.stat().st_size)
    _update_index(output_directory, source.offsets, jordan_tensors, source.weight_files[-1])


def add_tensors(checkpoint: Source, added: Tensors) -> None:
    """Add tensors to the checkpoint's last shard in place."""
    if added:
        last_shard = checkpoint.weight_files[-1]
        temporary_file = last_shard.with_suffix(".longer")
        _rewrite_shard(last_shard, temporary_file, (), added)
        temporary_file.replace(last_shard)
        _update_index(checkpoint.directory, {}, added, last_shard)


def _update_index(output_directory: Path, dropped: Tensors, added: Tensors, shard: Path) -> None:
    if (dropped or added) and (output_directory / WEIGHTS_INDEX_NAME).exists():
        index = read_json(output_directory / WEIGHTS_INDEX_NAME)
        weight_map = {key: name for key, name in index["weight_map"].items() if key not in dropped}
        index["weight_map"] = weight_map | dict.fromkeys(added, shard.name)
        if "total_size" in index.get("metadata", {}):
            added_bytes, dropped_bytes = (
                sum(value.nbytes for value in tensors.values()) for tensors in (added, dropped)
            )
            index["metadata"]["total_size"] += added_bytes - dropped_bytes
        write_json(output_directory / WEIGHTS_INDEX_NAME, index)


def _rewrite_shard(file: Path, target: Path, dropped: Collection[str], added: Tensors) -> None:
    # safetensors' writer would need all of a shard's tensors in memory.
    with file.open("rb") as reader, target.open("wb") as writer:
        header: dict[str, Any] = {}
        byte_ranges, size = [], 0
        # Added tensors go first: fp32 data would be misaligned after an odd number of 16-bit elements.
        for stream, skipped in (BytesIO(save(dict(added))), ()), (reader, dropped):
            entries, data_start = _read_header(stream), stream.tell()
            header |= {_METADATA: entries.pop(_METADATA)} if _METADATA in entries else {}
            for key in sorted(entries.keys() - skipped, key=lambda key: entries[key]["data_offsets"]):
                start, stop = entries[key]["data_offsets"]
                header[key] = entries[key] | {"data_offsets": [size, size := size + stop - start]}
                byte_ranges.append((stream, data_start + start, data_start + stop))
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % _LENGTH_PREFIX_BYTES)
        writer.write(len(encoded).to_bytes(_LENGTH_PREFIX_BYTES, "little") + encoded)
        for stream, start, stop in byte_ranges:
            stream.seek(start)
            for offset in range(start, stop, _BLOCK_BYTES):
                writer.write(stream.read(min(_BLOCK_BYTES, stop - offset)))


def _read_header(stream: BinaryIO) -> dict[str, Any]:
    return dict(json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_PREFIX_BYTES), "little"))))

"""A `PrefixCache` on disk: safetensors files, and an index that lists them with their checksums."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import Cache, PreTrainedConfig, StaticCache

from hf_rope_ext.cache.access import get_static_capacity
from hf_rope_ext.cache.compact import CompactCache
from hf_rope_ext.cache.layer import PreallocatedLayer
from hf_rope_ext.cache.metadata import get_metadata, set_metadata
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.prefix_cache.cache import PrefixCache, get_execution_device
from hf_rope_ext.prefix_cache.fingerprint import Fingerprint, compute_checksum
from hf_rope_ext.prefix_cache.layer_state import export_states, import_states
from hf_rope_ext.prefix_cache.schema import FORMAT, LayerIndex, ReaderIndex, migrate_format_1

INDEX_FILE = "reader.json"
_LOCK_FILE = ".reader.lock"
# safetensors writes through a temporary file, whose name a later save could not recognize.
_STAGING_DIRECTORY = ".reader.partial"
_SAVED_FILE_PATTERN = re.compile(r"reader-[0-9a-f]{8}(-\d{5,}\.safetensors|\.json)")
# Keys and values pass through host memory one file at a time.
_FILE_BYTES = 1 << 26

Tensors = dict[str, torch.Tensor]


def save_prefix(directory: Path, prefix: PrefixCache, fingerprint: Fingerprint, reserved_tokens: int) -> None:
    """The new files get unique names, so replacing the index switches to them atomically."""
    _read_indexed_files(directory)  # rejects another program's reader.json before anything is written
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / _LOCK_FILE):
        _remove_unindexed_files(directory)  # first, since a killed save may have filled the disk
        try:
            (directory / _STAGING_DIRECTORY).mkdir()
            _write_prefix(directory, prefix, fingerprint, reserved_tokens)
        finally:
            _remove_unindexed_files(directory)


def _read_indexed_files(directory: Path) -> set[str]:
    return set(SavedPrefix(directory).index["files"]) if (directory / INDEX_FILE).exists() else set()


def _remove_unindexed_files(directory: Path) -> None:
    indexed_files = _read_indexed_files(directory)
    for path in directory.iterdir():
        if path.name == _STAGING_DIRECTORY:
            shutil.rmtree(path)
        elif _SAVED_FILE_PATTERN.fullmatch(path.name) and path.name not in indexed_files:
            path.unlink()


def _write_prefix(directory: Path, prefix: PrefixCache, fingerprint: Fingerprint, reserved_tokens: int) -> None:
    cache, writer = prefix.cache, _FileWriter(directory)
    metadata = get_metadata(cache, prefix.length)
    metadata.pop("weights", None)  # the fingerprint supersedes it
    metadata.pop("change_key", None)
    index = ReaderIndex(
        format=FORMAT,
        model=fingerprint,
        reserved_tokens=reserved_tokens,
        bits=[cache.key_bits, cache.value_bits] if isinstance(cache, CompactCache) else None,
        max_cache_len=get_static_capacity(cache) or None,
        metadata=metadata,
        token_ids_file=writer.write({"ids": prefix.token_ids}),
        cache_tensors_file=writer.write_if_any({name: x for name, x in vars(cache).items() if torch.is_tensor(x)}),
        layers=[_save_layer(layer, prefix.length, writer) for layer in cache.layers if prefix.length],
        files=writer.checksums,
    )
    path = directory / _STAGING_DIRECTORY / INDEX_FILE
    path.write_text(json.dumps({**index, "checksum": _compute_index_checksum(index)}), encoding="utf-8")
    _sync_file(path)
    path.replace(directory / INDEX_FILE)


class _FileWriter:
    def __init__(self, directory: Path) -> None:
        self.directory, self.stem = directory, f"reader-{secrets.token_hex(4)}"
        self.checksums: dict[str, dict[str, str]] = {}

    def write(self, tensors: Tensors) -> str:
        """Return the file's name."""
        path = self.directory / _STAGING_DIRECTORY / f"{self.stem}-{len(self.checksums):05}.safetensors"
        tensors = {key: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in tensors.items()}
        try:
            save_file(tensors, path)
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error
        _sync_file(path)
        path.replace(self.directory / path.name)
        self.checksums[path.name] = _compute_checksums(tensors)
        return path.name

    def write_if_any(self, tensors: Tensors) -> str | None:
        return self.write(tensors) if tensors else None


def _save_layer(layer: Any, length: int, writer: _FileWriter) -> LayerIndex:
    kv_files = []
    if isinstance(layer, PreallocatedLayer):
        keys, values = layer.keys[:, :, :length], layer.values[:, :, :length]
        tokens_per_file = max(1, _FILE_BYTES * length // (keys.nbytes + values.nbytes))
        ranges = zip(keys.split(tokens_per_file, 2), values.split(tokens_per_file, 2), strict=True)
        kv_files = [writer.write({"keys": k, "values": v}) for k, v in ranges]
    states = export_states(layer, length)
    return LayerIndex(kv_files=kv_files, state_file=writer.write_if_any(states), states={name: name for name in states})


class SavedPrefix:
    """A saved reader's validated index, in the current format, and access to its files."""

    def __init__(self, directory: Path) -> None:
        self.directory, path = directory, directory / INDEX_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{directory} holds no saved reader: there is no {INDEX_FILE}.")
        try:
            index = json.loads(path.read_bytes())
            is_intact = index.pop("checksum") == _compute_index_checksum(index)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_intact = False
        if not is_intact:
            raise ValueError(f"{path} is damaged, or is not a reader's. Restore it, or use another directory.")
        if index["format"] not in (1, FORMAT):
            raise ValueError(f"{path} has format={index['format']}, from a later release of hf-rope-ext. Upgrade it.")
        self.index: ReaderIndex = migrate_format_1(index) if index["format"] == 1 else index
        if any(Path(name).name != name for name in self.index["files"]):
            raise ValueError(f"{path} names files outside its directory. Restore it, or use another directory.")

    def read_token_ids(self) -> torch.Tensor:
        return self._read_file(self.index["token_ids_file"])["ids"].clone()

    def create_cache(self, config: PreTrainedConfig) -> Cache | None:
        bits, max_cache_len = self.index["bits"], self.index["max_cache_len"]
        if bits:
            return CompactCache(config, bits[0], bits[1], max_cache_len)
        return StaticCache(get_text_config(config), max_cache_len) if max_cache_len else None

    def load_into(self, prefix: PrefixCache, token_ids: torch.Tensor, capacity: int) -> None:
        """`prefix` is empty, and has the model that computed the saved cache."""
        if not (length := len(token_ids)):
            return
        prefix.select_yarn_factor(length)
        prefix.reserve(capacity)
        for layer, module, saved in zip(prefix.cache.layers, prefix.decoder.layers, self.index["layers"], strict=False):
            self._load_layer(layer, saved, get_execution_device(module), length)
        for name, tensor in self._read_file(self.index["cache_tensors_file"]).items():
            setattr(prefix.cache, name, tensor.to(prefix.device, copy=True))
        set_metadata(prefix.cache, self.index["metadata"])
        prefix.length, prefix.token_ids = length, token_ids

    def _load_layer(self, layer: Any, saved: LayerIndex, device: torch.device, length: int) -> None:
        for name in saved["kv_files"]:
            tensors = self._read_file(name)
            keys, values = tensors["keys"].to(device), tensors["values"].to(device)
            layer.lazy_initialization(keys, values)
            layer.append(keys, values)
        tensors = self._read_file(saved["state_file"])
        import_states(
            layer, {name: tensors[key].to(device, copy=True) for name, key in saved["states"].items()}, length
        )

    def _read_file(self, name: str | None) -> Tensors:
        if name is None:
            return {}
        path, remedy = self.directory / name, "Restore it, or read the text again."
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. {remedy}")
        try:
            tensors = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). {remedy}") from None
        if _compute_checksums(tensors) != self.index["files"][name]:
            raise ValueError(f"{path} is damaged: it does not match its checksum. {remedy}")
        return tensors


def _compute_checksums(tensors: Tensors) -> dict[str, str]:
    return {name: f"{x.dtype} {list(x.shape)} {compute_checksum(x)}" for name, x in tensors.items()}


def _compute_index_checksum(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

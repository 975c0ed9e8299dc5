"""A saved checkpoint or adapter, by directory or Hub name: its files and its learned γ and η."""

import fnmatch
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.inspection.sources import SavedModel
from hf_rope_ext.methods.jordan.state_dict import read_jordan_tensors
from hf_rope_ext.settings.names import TUNED_WITH

CONFIG_NAME, WEIGHTS_INDEX_NAME = "config.json", "model.safetensors.index.json"
# All other files are copied, since a model may need them: pooling layers, extra heads, templates, code.
_IGNORE_PATTERNS = [
    # Other formats of the weights, which may have the old encoding built in.
    *("pytorch_model*.bin*", "adapter_model.bin", "tf_model*", "flax_model*", "rust_model.ot", "consolidated*"),
    *("*.gguf", "*.onnx", "*.onnx_data", "onnx/*", "openvino/*", "original/*"),
    # Training state, which is specific to the old encoding.
    *("optimizer*.pt", "optimizer*.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin"),
    *("trainer_state.json", "checkpoint-*/*", "global_step*/*", "runs/*", "wandb/*"),
    *(".*", "__pycache__/*"),
]
_WEIGHT_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors", WEIGHTS_INDEX_NAME)


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Restore the original file.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} does not contain a JSON object. Restore the original file.")
    return value


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


class Source(SavedModel):
    """A saved model with file access. Only configs are downloaded until a weight or file property is accessed."""

    def read_config_file(self) -> dict[str, Any]:
        """Return the checkpoint's raw config.json."""
        is_file = Path(self.name).is_file()
        return read_json(
            Path(self.name if is_file else str(cached_file(self.name, CONFIG_NAME, revision=self.revision)))
        )

    def read_base_config_file(self) -> dict[str, Any]:
        """Return the raw config.json of the checkpoint or base model, with `config_overrides` applied."""
        saved = self.base.read_config_file()
        (saved.get("text_config") or saved).update(self.config_overrides)
        return saved

    @functools.cached_property
    def directory(self) -> Path:
        path = Path(self.name)
        if path.exists():
            return (path if path.is_dir() else path.parent).resolve()
        return Path(snapshot_download(self.name, revision=self.revision, ignore_patterns=_IGNORE_PATTERNS)).resolve()

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        unsharded_file = self.directory / ("model.safetensors" if self.adapter is None else "adapter_model.safetensors")
        files = [unsharded_file]
        if self.adapter is None and not unsharded_file.exists() and (self.directory / WEIGHTS_INDEX_NAME).exists():
            shards = set(read_json(self.directory / WEIGHTS_INDEX_NAME).get("weight_map", {}).values())
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise ValueError(
                    f"{self.directory / WEIGHTS_INDEX_NAME} must list shards in its directory. Restore it."
                )
            files = [self.directory / shard for shard in sorted(shards)]
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"{self.name} has no {file.name}. Safetensors weights are required.")
        return files

    @functools.cached_property
    def files(self) -> list[Path]:
        """The files to copy, with the weights last."""
        index = (
            [self.directory / WEIGHTS_INDEX_NAME]
            if self.adapter is None and self.weight_files[0].name != _WEIGHT_PATTERNS[0]
            else []
        )
        weight_files = [*index, *self.weight_files]
        return [*sorted(set(self._iter_auxiliary_files(self.directory)).difference(weight_files)), *weight_files]

    def _iter_auxiliary_files(self, directory: Path) -> Iterator[Path]:
        for path in directory.iterdir():
            name = path.relative_to(self.directory).as_posix() + "/" * path.is_dir()
            if any(fnmatch.fnmatch(name, pattern) for pattern in (*_IGNORE_PATTERNS, *_WEIGHT_PATTERNS)):
                continue
            if path.is_file():
                yield path
            # Skip nested adapters, which would keep the old encoding, and symlink cycles.
            elif path.is_dir() and not (path / "adapter_config.json").exists():
                ancestors = {parent.resolve() for parent in path.parents}
                yield from () if path.resolve() in ancestors else self._iter_auxiliary_files(path)

    @functools.cached_property
    def offsets(self) -> dict[str, torch.Tensor]:
        """The stored γ, η and Jordan config metadata. Raises ValueError for a truncated file."""
        entries: dict[str, torch.Tensor] = {}
        for file in self.weight_files:
            try:
                entries |= read_jordan_tensors([file])
            except SafetensorError as error:
                raise ValueError(f"{file} is corrupt or truncated ({error}). Download or save it again.") from None
        return entries

    def get_weight_map(self) -> dict[str, Path]:
        """Map each tensor name to its file."""
        entries: dict[str, Path] = {}
        for file in self.weight_files:
            with safe_open(file, "pt") as tensors:
                entries |= dict.fromkeys(tensors.keys(), file)
        return entries

    @property
    def effective_offsets(self) -> dict[str, torch.Tensor]:
        """The stored γ and η in effect: the adapter's if it has any, and otherwise the base model's."""
        stored = (self if self.adapter_has_offsets else self.base).offsets
        if not stored and TUNED_WITH in get_rope_parameters(self.load_config()):
            raise ValueError(f"{self.name} was saved with learned γ and η, but its weights contain none.")
        return stored

"""TRL's trainers, whose reference models, teachers and samplers must have the policy's encoding."""

from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from hf_rope_ext.methods.jordan.values import has_unsaved_offsets
from hf_rope_ext.modeling.encoding import PositionEncoding
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils import patching
from hf_rope_ext.utils.patching import Call, Hook


class _PolicyPath(str):
    """A policy's `_name_or_path` plus its settings, which the files lack. TRL loads references and teachers from it."""

    settings: Settings
    has_unsaved_offsets: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def prepare_trl(trainer: Any, settings: Settings) -> None:
    model, args = trainer.model, trainer.args
    if getattr(args, "use_vllm", hasattr(args, "vllm_server_base_url")):  # asynchronous trainers always use vLLM
        raise ValueError(
            f"vLLM would sample from the checkpoint without {settings.rope_type}. Set use_vllm=False, or train a stock "
            "copy made by `hf-rope-ext export`."
        )
    patching.activate_hooks(_get_hooks)
    path = _PolicyPath(model.config._name_or_path)
    path.settings, path.has_unsaved_offsets = settings, has_unsaved_offsets(get_decoder(model))
    vars(model.config)["_name_or_path"] = path
    if settings.schedule.per_request and (hasattr(args, "max_completion_length") or hasattr(args, "max_new_tokens")):
        trainer.add_callback(_OnPolicyCallback(get_decoder(model).rotary_emb))


class _OnPolicyCallback(TrainerCallback):
    """Sets `on_policy`, so that `generate` samples with the YaRN factor that the trainer will score with."""

    def __init__(self, encoding: PositionEncoding) -> None:
        self.encoding = encoding

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.encoding.on_policy = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.encoding.on_policy = False


def _get_hooks() -> Iterator[Hook]:
    from trl.trainer.utils import create_model_from_path

    yield Hook(None, create_model_from_path, _load_with_policy_settings)


def _load_with_policy_settings(call: Call, path: str, /) -> Any:
    if not isinstance(path, _PolicyPath) or call.kwargs.keys() & {"rope_scaling", "rope_parameters"}:
        return call()
    if path.has_unsaved_offsets:
        raise ValueError(
            f"TRL loads its reference or teacher model from {path}, which lacks the policy's current γ and η. Save "
            "the policy and load it again, or pass a copy of it as ref_model."
        )
    return call(rope_parameters=path.settings.to_dict())

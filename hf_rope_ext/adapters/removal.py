"""Hooks for merging, unloading and deleting adapters."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, _delete_auxiliary_adapter
from torch import nn

from hf_rope_ext.adapters.adoption import get_pre_adapter_state, keep_current_settings, release_adapter_settings
from hf_rope_ext.methods.jordan.peft_wrapper import check_merged_adapters_kept, unwrap_offsets
from hf_rope_ext.utils.mixins import mix_in
from hf_rope_ext.utils.patching import Call, Hook


def get_hooks() -> Iterator[Hook]:
    yield Hook(BaseTuner, BaseTuner._unload_and_optionally_merge, _unload_adapters)
    # Every deletion path in PEFT and Transformers calls this function.
    yield Hook(None, _delete_auxiliary_adapter, _delete_adapter)


def patch_tuner_unload(tuner: BaseTuner) -> None:
    if type(tuner)._unload_and_optionally_merge is not BaseTuner._unload_and_optionally_merge:
        mix_in(tuner, _UnloadMixin)


class _UnloadMixin:
    """Mixed into a tuner that overrides the hooked method."""

    def _unload_and_optionally_merge(self: Any, merge: bool = True, **options: Any) -> nn.Module:
        upstream_unload = functools.partial(super()._unload_and_optionally_merge, merge=merge, **options)  # type: ignore[misc]
        return _unload_adapters(upstream_unload, self, merge, options.get("adapter_names"))


def _unload_adapters(
    call: Callable[[], Any], tuner: BaseTuner, /, merge: bool, adapter_names: list[str] | None
) -> nn.Module:
    merged_names = list(adapter_names or tuner.active_adapters) if merge else []
    check_merged_adapters_kept(tuner, merged_names)
    has_merged_weights = merge or any(module.merged for module in tuner.modules() if isinstance(module, BaseTunerLayer))
    model = call()
    unwrap_offsets(model, merged_names)
    if (pre_adapter_state := get_pre_adapter_state(model)) and has_merged_weights:
        keep_current_settings(model)  # the merged weights require these settings
    elif pre_adapter_state:
        release_adapter_settings(model, set(pre_adapter_state.adapters))
    return model


def _delete_adapter(call: Call, model: nn.Module, adapter_name: str) -> None:
    call()
    release_adapter_settings(model, {adapter_name})

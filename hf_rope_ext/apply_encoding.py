"""`apply`: changes the position encoding of a loaded model."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from hf_rope_ext.utils import patching

Model = TypeVar("Model", bound=nn.Module)


def apply(model: Model, rope_scaling: Mapping[str, Any]) -> Model:
    """Change a loaded model's encoding in place, as `from_pretrained(..., rope_scaling=...)` would.

    The config is updated too. Learned γ and η are kept. Call it before creating an optimizer or sharding, since the
    Jordan types add parameters.

    Args:
        model: a model with exactly one decoder of a supported family, or a wrapper of one, such as a `PeftModel`.
        rope_scaling: the settings to merge into the model's. The result must have an hf-rope-ext `rope_type`.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
        ValueError: the model or the settings are unsupported, or learned γ and η would be dropped or reinterpreted.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply takes a loaded model, not {type(model).__name__}. On a config, set rope_scaling.")
    patching.activate_hooks()  # before the imports, so that an incompatible library gets a specific error
    from hf_rope_ext.adapters.adoption import keep_current_settings
    from hf_rope_ext.adapters.configs import sync_adapter_configs
    from hf_rope_ext.modeling.install import change_encoding, get_config_fields, restore_encoding
    from hf_rope_ext.modeling.lookup import find_decoder, get_active_settings

    previous_settings, decoder = get_active_settings(model), find_decoder(model)
    previous_fields = {} if decoder is None else get_config_fields(decoder.config)
    change_encoding(model, rope_scaling)
    try:
        sync_adapter_configs(model)
    except ValueError:  # an adapter is incompatible with the new settings
        restore_encoding(model, previous_settings, previous_fields)
        sync_adapter_configs(model)
        raise
    keep_current_settings(model)  # removing an adapter must not revert these settings
    return model

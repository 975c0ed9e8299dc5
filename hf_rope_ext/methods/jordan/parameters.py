"""One layer's γ and η."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import torch
from torch import nn

from hf_rope_ext.methods.jordan.metadata import (
    METADATA_NAME,
    check_metadata,
    create_missing_metadata_error,
    encode_metadata,
    has_nonzero_offset,
)
from hf_rope_ext.methods.jordan.settings import JordanSettings
from hf_rope_ext.utils.device_constant import DeviceConstant

# The scale of a stored offset, times the smaller of 1/length_scale and the drift bound. Adam at 2e-4 then needs about
# 150 steps to change γ by that smaller value, at any context length. Part of the saved format.
OFFSET_UNIT = 32.0
OFFSET_NAMES = ("gamma_offset", "eta_offset")
TENSOR_NAMES = (*OFFSET_NAMES, METADATA_NAME)


class JordanParameters(nn.Module):
    """γ = |initial + offset| and η = initial + offset, each of shape (kv_heads, blocks), per token, in fp32.

    Only the offset is stored, so weight decay pulls towards the initial values. It is reflected at the `drift` bound,
    as γ is at 0. Reflection keeps the derivative at ±1, so no optimizer can exceed the bound and the gradient never
    vanishes. An offset that is not learned is a buffer, so it cannot be unfrozen.

    The `meaning` buffer holds the offsets' settings metadata. It is loaded with them and must match `settings`.
    """

    gamma_offset: torch.Tensor
    eta_offset: torch.Tensor
    meaning: torch.Tensor
    allows_missing_metadata = False
    """Set once a config has confirmed the settings of a checkpoint that may predate `meaning`."""
    _loaded_part: Literal["metadata", "offsets"] | None = None
    """What `load_state_dict` has loaded without the other, as when it is called for each key."""

    def __init__(
        self, settings: JordanSettings, kv_head_count: int, block_count: int, device: torch.device | None = None
    ) -> None:
        super().__init__()
        for name in OFFSET_NAMES:
            self.register_buffer(name, torch.zeros(kv_head_count, block_count, dtype=torch.float32, device=device))
        self.configure(settings)
        self.register_load_state_dict_pre_hook(_validate_state_dict)

    def configure(self, settings: JordanSettings) -> None:
        """Adopt `settings`, keeping the offsets."""
        if METADATA_NAME in self._buffers:
            self.validate_metadata()
            self.allows_missing_metadata &= settings.get_tuning_metadata() == self.settings.get_tuning_metadata()
        self.settings: JordanSettings = settings
        bound = settings.drift / settings.drift_length if settings.drift and settings.drift_length else None
        self._bounds = bound, None if settings.stabilized else bound  # the stabilized shear is bounded by L
        divisor = settings.length_scale if settings.scaled else 1
        self._initial_values = [
            DeviceConstant(torch.tensor(initial, dtype=torch.float64, device="cpu").div(divisor).float())
            for initial in (settings.gamma, settings.eta)
        ]
        for name in OFFSET_NAMES:
            offset, is_learned = getattr(self, name), name.removesuffix("_offset") in settings.learn
            if is_learned != (name in self._parameters):
                delattr(self, name)
                if is_learned:
                    self.register_parameter(name, nn.Parameter(offset))
                else:
                    self.register_buffer(name, offset.detach())
        self._write_metadata()

    def _write_metadata(self, metadata: torch.Tensor | None = None) -> None:
        """Set the metadata buffer. It is never on the meta device, since formats 1 and 2 have no tensor to load into
        it.
        """
        device = "cpu" if self.eta_offset.is_meta else self.eta_offset.device
        with torch.inference_mode(False):
            metadata = encode_metadata(self.settings, self.eta_offset.shape[1]) if metadata is None else metadata
            self._buffers[METADATA_NAME] = metadata.to(device)

    def validate_metadata(self) -> None:
        """Validate the metadata after loading, since accelerate and distributed checkpoints bypass the load hook."""
        offsets = self.gamma_offset, self.eta_offset
        if self._loaded_part == "offsets" and has_nonzero_offset(offsets):
            raise create_missing_metadata_error("The loaded state")
        check_metadata("The loaded state", self.meaning, offsets, self.settings)

    def _refresh_metadata(self, compare_values: bool) -> None:
        """Validate and rewrite changed metadata before the offsets are used, and therefore before they are trained.

        `compare_values` also detects an edit through `.data`, at the cost of a device-to-host sync.
        """
        metadata = self.meaning
        validated, version, values = vars(self).get("_validated_metadata", (None, 0, None))
        if (
            self._loaded_part
            or metadata is not validated
            or metadata.is_inference()
            or metadata._version != version
            or (compare_values and not torch.equal(metadata.float().cpu(), values))
        ):
            self.validate_metadata()
            self._write_metadata()
            self._loaded_part = None
            self._validated_metadata = self.meaning, self.meaning._version, self.meaning.to("cpu", copy=True)

    def forward(self, hidden_states: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (γ, η). PEFT's and accelerate's wrappers need `hidden_states` for its batch size and device."""
        if not torch.compiler.is_compiling():
            self._refresh_metadata(compare_values=self.meaning.is_cpu)
        offsets = _gather_full_tensor(self.gamma_offset), _gather_full_tensor(self.eta_offset)
        if not offsets[0].dtype == offsets[1].dtype == torch.float32:
            raise ValueError(
                f"Jordan's γ and η must be float32, but were cast to {offsets[0].dtype} and {offsets[1].dtype}, which "
                "rounds them and stalls their training. Exclude hf_rope_ext.jordan_parameters(model) from the cast, "
                "and pass dtype to from_pretrained."
            )
        gamma, eta = map(self._compute_value, self._initial_values, offsets, self._bounds)
        # Avoid `abs` in training: its gradient at 0 is 0.
        return torch.where(gamma < 0, -gamma, gamma) if gamma.requires_grad else gamma.abs(), eta

    def train(self, mode: bool = True) -> Self:
        if not torch.compiler.is_compiling():
            self._refresh_metadata(compare_values=True)  # a compiled forward pass skips this
        return super().train(mode)

    def get_active_module(self) -> "JordanParameters":
        """Return `self`. PEFT's wrapper, `AdapterOffsets`, returns the active adapter's copy instead."""
        return self

    def _compute_value(self, initial: DeviceConstant, offset: torch.Tensor, bound: float | None) -> torch.Tensor:
        unit = OFFSET_UNIT / self.settings.length_scale
        if bound is None:
            return torch.add(initial.get_on_device(offset.device), offset, alpha=unit)
        return torch.add(
            initial.get_on_device(offset.device),
            _reflect_into_unit_range(offset * min(OFFSET_UNIT, unit / bound)),
            alpha=bound,
        )

    def reset_parameters(self) -> None:
        for name in OFFSET_NAMES:
            nn.init.zeros_(getattr(self, name))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def move_without_casting(tensor: torch.Tensor) -> torch.Tensor:
            moved = fn(tensor)
            if tensor.is_meta and not moved.is_meta:  # `to_empty`; Transformers initializes only its own modules
                return torch.zeros_like(moved, dtype=tensor.dtype)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        self.validate_metadata()
        metadata = self.meaning
        self._buffers[METADATA_NAME] = None  # `to_empty` would erase it
        try:
            return super()._apply(move_without_casting, recurse)
        finally:
            self._write_metadata(None if metadata.is_meta else metadata)

    def extra_repr(self) -> str:
        return f"{tuple(self.gamma_offset.shape)}, learn={list(self.settings.learn)}"


def _validate_state_dict(module: JordanParameters, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Validate the loaded metadata. If it is missing and not required, it defaults to this module's."""
    offsets = [state_dict[prefix + name] for name in OFFSET_NAMES if prefix + name in state_dict]
    is_required = not module.allows_missing_metadata and module._loaded_part != "metadata"
    loaded_part = module._loaded_part
    if prefix + METADATA_NAME in state_dict:
        loaded_part = None if offsets or loaded_part == "offsets" else "metadata"
    elif is_required and has_nonzero_offset(offsets):
        if len(offsets) == len(OFFSET_NAMES):
            raise create_missing_metadata_error("The state dict")
        loaded_part = "offsets"
    if METADATA_NAME not in module._non_persistent_buffers_set:
        state_dict.setdefault(prefix + METADATA_NAME, module.meaning)
    check_metadata("The state dict", state_dict.get(prefix + METADATA_NAME), offsets, module.settings)
    module._loaded_part = loaded_part


def iter_jordan_modules(model: nn.Module) -> Iterator[JordanParameters]:
    """Yield every `JordanParameters` module, including each adapter's copies."""
    return (module for module in model.modules() if isinstance(module, JordanParameters))


def allow_missing_metadata(model: nn.Module) -> None:
    for module in iter_jordan_modules(model):
        module.allows_missing_metadata = True


def has_learned(model: nn.Module) -> bool:
    """Return whether any offset is nonzero. A sharded tensor counts as nonzero."""
    return has_nonzero_offset(getattr(module, name) for module in iter_jordan_modules(model) for name in OFFSET_NAMES)


def _reflect_into_unit_range(x: torch.Tensor) -> torch.Tensor:
    """Return `x` within [−1, 1], and reflect it into that range otherwise."""
    reflection_count = (x.detach() / 2).round()
    return torch.sub(x, reflection_count, alpha=2) * torch.rsub(reflection_count % 2, 1, alpha=2)


def _gather_full_tensor(offset: Any) -> torch.Tensor:
    return offset.full_tensor() if hasattr(offset, "full_tensor") else offset

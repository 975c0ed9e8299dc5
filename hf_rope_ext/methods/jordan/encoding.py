"""Jordan's metadata for a forward pass, its attention, and the γ and η that each layer passes to it."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from hf_rope_ext.attention.lag_attention import Envelope, MemoizedEnvelope, alibi_slopes, lag_attention
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.config.fields import get_rope_parameters
from hf_rope_ext.config.history import get_history
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES, JordanParameters, has_learned, iter_jordan_modules
from hf_rope_ext.methods.jordan.settings import JORDAN, JordanSettings
from hf_rope_ext.methods.jordan.state_dict import create_zero_offsets, has_learned_offsets, is_jordan_key, match_offsets
from hf_rope_ext.methods.jordan.tensor_parallel import select_local_heads
from hf_rope_ext.modeling.encoding import AttentionMetadata, Frequencies, PositionEncoding, YarnFactorIndex
from hf_rope_ext.rotary import angles
from hf_rope_ext.rotary.angles import MemoizedRotation, Rotation
from hf_rope_ext.settings.names import TUNED_WITH
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils.device_constant import DeviceConstant
from hf_rope_ext.utils.memoization import MemoizationScope, memoize

_PLAIN_TENSOR_TYPES = (torch.Tensor, nn.Parameter)


class JordanMetadata(AttentionMetadata):
    def __init__(self, rotation: Rotation, order: TokenOrder | None, twist: Rotation | None) -> None:
        super().__init__(rotation, order)
        self.twist = twist

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
        layer_inputs: Envelope | None = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        envelope = layer_inputs
        assert envelope is not None
        if envelope.gamma.ndim == 2:
            return lag_attention(
                q, k, v, envelope, twist=self.twist, order=self.order, scale=scale, sink_logits=sink_logits, scope=self
            )
        outputs = []
        for index, (gamma, eta) in enumerate(zip(envelope.gamma, envelope.eta, strict=True)):  # per-sequence adapters
            sequence = slice(index, index + 1)
            twist = self.twist and Rotation(*(x.expand(len(q), -1, -1)[sequence] for x in self.twist))
            order = self.order and TokenOrder(*(x[sequence] for x in self.order))
            inputs = q[sequence], k[sequence], v[sequence], scale, envelope._replace(gamma=gamma, eta=eta), sink_logits
            outputs.append(JordanMetadata(self.rotation, order, twist).attend(*inputs))
        return torch.cat(outputs)


class _DecodeScope(MemoizationScope):
    """Consecutive single-token forward passes on one cache, during which γ and η do not change."""

    def __init__(self, cache: Any = None) -> None:
        self.cache, self.key_count = None if cache is None else weakref.ref(cache), 0
        # By device, the memoized offsets and copies of them. The references also keep other tensors from being
        # allocated at the addresses in the memoization keys.
        self.offsets: dict[torch.device, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        self.addresses: set[tuple[torch.device, int, int]] = set()

    def track_offsets(self, gamma: torch.Tensor, eta: torch.Tensor) -> None:
        if (address := (gamma.device, gamma.data_ptr(), eta.data_ptr())) not in self.addresses:
            self.addresses.add(address)
            offsets, copies = self.offsets.setdefault(gamma.device, ([], []))
            offsets += gamma.detach(), eta.detach()
            copies += gamma.detach().clone(), eta.detach().clone()

    def has_edited_offsets(self) -> bool:
        """Compare values, since an edit through `.data` changes no version counter. It syncs each device once."""
        return not all(torch.equal(torch.cat(offsets), torch.cat(copies)) for offsets, copies in self.offsets.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _DecodeScope, ()  # a copy of the model starts with nothing memoized


class JordanEncoding(PositionEncoding):
    fp32_parameter_names = OFFSET_NAMES

    def __init__(self, settings: Settings, frequencies: Sequence[Frequencies], head_count: int) -> None:
        super().__init__(settings, frequencies, head_count)
        assert isinstance(settings.method, JordanSettings)
        self.method = settings.method
        with torch.device("cpu"):
            self.slopes = DeviceConstant(alibi_slopes(head_count)) if self.method.alibi else None

    def build_metadata(
        self,
        positions: torch.Tensor,
        key_count: int,
        order: TokenOrder | None = None,
        factor_index: YarnFactorIndex = 0,
    ) -> AttentionMetadata:
        phases = self.compute_phases(positions, factor_index)
        twist = None if self.method.tie_frequencies else angles.twist(phases)
        if twist and positions.shape[-1] == 1 and not torch.compiler.is_compiling():
            twist = MemoizedRotation(*twist)
        return JordanMetadata(self.to_rotation(phases, factor_index), order, twist)

    def add_layer_parameters(self, layer: nn.Module, kv_head_count: int, device: torch.device) -> None:
        if hasattr(layer, JORDAN):
            for module in iter_jordan_modules(layer):
                module.configure(self.method)
        else:
            block_count = self.settings.rotary_pair_count // 2
            layer.jordan = module = JordanParameters(self.method, kv_head_count, block_count, device)
            module.train(layer.training)
            module.allows_missing_metadata = _is_tuned_before_format_3(cast(Any, layer).config.model_config)

    def remove_layer_parameters(self, layer: nn.Module) -> None:
        layer._modules.pop(JORDAN, None)

    def has_learned_parameters(self, model: nn.Module) -> bool:
        return has_learned(model)

    def get_decode_scope(self, cache: Any, token_count: int, key_count: int | None) -> MemoizationScope | None:
        if torch.compiler.is_compiling():
            return None
        scope = vars(self).pop("_decode_scope", None)
        if token_count > 1 or cache is None or key_count is None or torch.is_grad_enabled():
            return None
        if (
            scope is None
            or scope.key_count + 1 != key_count
            or scope.cache() is not cache
            or scope.has_edited_offsets()
        ):
            scope = _DecodeScope(cache)
        vars(self)["_decode_scope"], scope.key_count = scope, key_count
        return scope  # type: ignore[no-any-return]

    def get_layer_inputs(
        self, layer: nn.Module, q: torch.Tensor, k: torch.Tensor, decode_scope: MemoizationScope | None
    ) -> Envelope:
        module: Any = layer._modules[JORDAN]
        if isinstance(decode_scope, _DecodeScope) and q.shape[1] == self.head_count and not _has_hooks(module):
            active = module.get_active_module()
            gamma, eta = active.gamma_offset, active.eta_offset
            is_plain = type(gamma) in _PLAIN_TENSOR_TYPES and type(eta) in _PLAIN_TENSOR_TYPES
            if is_plain and not (gamma.is_inference() or eta.is_inference()):
                versions = gamma.data_ptr(), gamma._version, eta.data_ptr(), eta._version
                decode_scope.track_offsets(gamma, eta)
                return memoize(decode_scope, self._build_memoized_envelope, active, *versions)
        envelope = self._build_envelope(*module(q))
        return envelope if k.shape[1] == envelope.gamma.shape[-2] else select_local_heads(envelope, layer)

    def select_heads(
        self, layer_inputs: Envelope, heads: slice | torch.Tensor, kv_heads: slice | torch.Tensor
    ) -> Envelope:
        gamma, eta, _, slopes = layer_inputs
        slopes = None if slopes is None else slopes[heads]
        return layer_inputs._replace(gamma=gamma[..., kv_heads, :], eta=eta[..., kv_heads, :], slopes=slopes)

    def is_checkpoint_key(self, key: str) -> bool:
        return is_jordan_key(key)

    def load_layer_inputs(
        self, source: str, tensors: Mapping[str, torch.Tensor], layer_name: str, config: Any, device: torch.device
    ) -> Envelope:
        shape = get_text_config(config).num_key_value_heads, self.settings.rotary_pair_count // 2
        offsets = create_zero_offsets([layer_name], *shape)
        if TUNED_WITH in get_rope_parameters(config) or has_learned_offsets(tensors):
            offsets = match_offsets(source, tensors, offsets, self.method)
        module = JordanParameters(replace(self.method, learn=()), *shape, torch.device("cpu"))
        module.load_state_dict(module.state_dict() | dict(zip(OFFSET_NAMES, offsets.values(), strict=True)))
        return MemoizedEnvelope(*self._build_envelope(*(values.to(device) for values in module())))

    def _build_envelope(self, gamma: torch.Tensor, eta: torch.Tensor) -> Envelope:
        length_scale = self.method.length_scale if self.method.stabilized else None
        return Envelope(
            gamma, eta, length_scale, None if self.slopes is None else self.slopes.get_on_device(gamma.device)
        )

    def _build_memoized_envelope(self, module: JordanParameters, *_versions: int) -> Envelope:
        return MemoizedEnvelope(*self._build_envelope(*module()))


def _is_tuned_before_format_3(config: Any) -> bool:
    """Whether `config` was saved with learned γ and η that have no metadata."""
    return TUNED_WITH in get_rope_parameters(config) and get_history(config).saved_format_version in (1, 2)


def _has_hooks(module: nn.Module) -> bool:
    return "forward" in vars(module) or bool(module._forward_hooks or module._forward_pre_hooks)

"""`PositionEncoding` and `AttentionMetadata`: the torch side of the method interface.

These base classes serve the rope types that only rotate. Transformers' models and vLLM's both call them.
"""

import copy
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from hf_rope_ext.attention.autograd import attend
from hf_rope_ext.attention.inputs import AttentionInputs
from hf_rope_ext.attention.lag_attention import check_inputs
from hf_rope_ext.attention.segments import KVSegments
from hf_rope_ext.attention.token_order import TokenOrder
from hf_rope_ext.rotary.angles import Rotation, compute_phases, to_turns
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils.device_constant import DeviceConstant
from hf_rope_ext.utils.memoization import MemoizationScope

# An index into `PositionEncoding.frequencies`: one for all tokens, or (batch, tokens or 1).
YarnFactorIndex = int | torch.Tensor
# What a method's attention needs of one layer, such as its learned parameters. Only that method reads it.
LayerInputs = Any


class Frequencies(NamedTuple):
    inv_freq: torch.Tensor
    """(rotary pairs,) in fp32, as upstream Transformers computes it."""
    attention_factor: float


class AttentionMetadata(MemoizationScope):
    """How the tokens of one forward pass are rotated, and how they then attend.

    It is not a tuple or a dataclass, whose tensors FSDP would cast. Each attribute is None or has a `to` method.
    """

    def __init__(self, rotation: Rotation, order: TokenOrder | None, segments: KVSegments | None = None) -> None:
        self.rotation, self.order, self.segments = rotation, order, segments

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
        layer_inputs: LayerInputs = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return (batch, heads, tokens, dim), given q and k that `rotation` has rotated."""
        check_inputs(q, k, v, None, self.order)
        return attend(AttentionInputs.from_qkv(q, k, v, self.order, scale), self.segments, sink_logits, self)

    def to(self, device: torch.device) -> Self:
        if self.rotation.cos.device == device:
            return self
        moved = copy.copy(self)
        moved.__dict__ = {name: value and value.to(device) for name, value in vars(self).items() if name != "_memo"}
        return moved


class PositionEncoding(nn.Module):
    """Replaces a decoder's `rotary_emb`. A method overrides `build_metadata`; other overrides are optional.

    Args:
        settings: the model's resolved rope settings.
        frequencies: one set, or under `per_request` one for each YaRN factor.
        head_count: the number of query heads.
    """

    sliding: nn.Module | None
    """The upstream module, if sliding layers have their own RoPE."""
    half_tables = fp32_tables = False
    """The form in which the family's layers take cos and sin."""
    fp32_parameter_names: tuple[str, ...] = ()
    """The learned parameters that `from_pretrained` must not cast."""

    def __init__(self, settings: Settings, frequencies: Sequence[Frequencies], head_count: int) -> None:
        super().__init__()
        self.settings, self.frequencies, self.head_count, self.sliding = settings, tuple(frequencies), head_count, None
        self.settings_json = str(settings)  # recorded in the caches that it fills
        self.has_run = False  # from then on, a failed load leaves an adapter and its settings in place
        self.on_policy = False  # a trainer is scoring what the model samples
        limits = settings.schedule.request_limits if settings.schedule.per_request else [0]
        self.max_request_length = limits[-1]
        axes = get_pair_axes(settings)
        with torch.device("cpu"):
            self._cycles = DeviceConstant(to_turns(torch.stack([entry.inv_freq for entry in frequencies])))
            attention_factors = [[entry.attention_factor] for entry in frequencies]
            self._attention_factors = DeviceConstant(torch.tensor(attention_factors, dtype=torch.float32))
            self._limits = DeviceConstant(torch.tensor(limits[:-1]))
            self._axes = None if axes is None else DeviceConstant(torch.tensor(axes))

    def forward(
        self, hidden_states: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return exact (cos, sin). Layers use `build_metadata` instead, which accounts for padding and caches."""
        if layer_type == "sliding_attention" and self.sliding is not None:
            return self.sliding(hidden_states, position_ids, layer_type)  # type: ignore[no-any-return]
        positions = position_ids.expand(3, -1, -1) if position_ids.ndim == 3 else position_ids
        factor_index = self.get_factor_index(positions.max().view(1, 1) + 1) if len(self.frequencies) > 1 else 0
        dtype = torch.promote_types(hidden_states.dtype, torch.float32) if self.fp32_tables else hidden_states.dtype
        return self.to_position_embeddings(self.compute_rotation(positions, factor_index), hidden_states.device, dtype)

    def build_metadata(
        self,
        positions: torch.Tensor,
        key_count: int,
        order: TokenOrder | None = None,
        factor_index: YarnFactorIndex = 0,
    ) -> AttentionMetadata:
        """For the tokens at `positions`, which attend to `key_count` cache slots. It must read no tensor's values."""
        return AttentionMetadata(self.compute_rotation(positions, factor_index), order)

    def build_segments(self, query_count: int, key_count: int) -> KVSegments | None:
        """For sparse prefill: on the CPU, the KV segments of the last queries of one unpadded sequence."""
        return None

    def get_segment_boundaries(self, key_count: int) -> list[int]:
        """For sparse prefill: the indices of the queries whose KV segments are not those of the query before."""
        return []

    def add_layer_parameters(self, layer: nn.Module, kv_head_count: int, device: torch.device) -> None:
        """Add the method's learned parameters to an attention layer, or reconfigure the existing ones."""

    def remove_layer_parameters(self, layer: nn.Module) -> None:
        pass

    def has_learned_parameters(self, model: nn.Module) -> bool:
        """Whether any has changed from its initial value."""
        return False

    def get_decode_scope(self, cache: Any, token_count: int, key_count: int | None) -> MemoizationScope | None:
        """Called once for each forward pass. Its result is passed to `get_layer_inputs`."""
        return None

    def get_layer_inputs(
        self, layer: nn.Module, q: torch.Tensor, k: torch.Tensor, decode_scope: MemoizationScope | None
    ) -> LayerInputs:
        return None

    def select_heads(
        self, layer_inputs: LayerInputs, heads: slice | torch.Tensor, kv_heads: slice | torch.Tensor
    ) -> LayerInputs:
        """Return the inputs of a rank that has only these heads."""
        return layer_inputs

    def is_checkpoint_key(self, key: str) -> bool:
        """For vLLM: whether this checkpoint tensor belongs to the method."""
        return False

    def load_layer_inputs(
        self, source: str, tensors: Mapping[str, torch.Tensor], layer_name: str, config: Any, device: torch.device
    ) -> LayerInputs:
        """For vLLM: build one layer's inputs from the method's checkpoint `tensors`. Errors name `source`."""
        return None

    def compute_rotation(self, positions: torch.Tensor, factor_index: YarnFactorIndex = 0) -> Rotation:
        return self.to_rotation(self.compute_phases(positions, factor_index), factor_index)

    def compute_phases(self, positions: torch.Tensor, factor_index: YarnFactorIndex) -> torch.Tensor:
        axes = None if self._axes is None else self._axes.get_on_device(positions.device)
        return compute_phases(positions, self.get_cycles_per_token(positions.device, factor_index), axes)

    def get_cycles_per_token(self, device: torch.device, factor_index: YarnFactorIndex = 0) -> torch.Tensor:
        return self._cycles.get_on_device(device)[:, factor_index]

    def to_rotation(self, phases: torch.Tensor, factor_index: YarnFactorIndex) -> Rotation:
        if isinstance(factor_index, int):
            return Rotation.of(phases, self.frequencies[factor_index].attention_factor)
        return Rotation.of(phases, self._attention_factors.get_on_device(phases.device)[factor_index])

    def get_factor_index(self, lengths: torch.Tensor) -> torch.Tensor:
        """Under `per_request`, the first YaRN factor that covers each length, or the last if none does."""
        return (lengths.unsqueeze(-1) > self._limits.get_on_device(lengths.device)).sum(-1)

    def to_position_embeddings(
        self, rotation: Rotation, device: torch.device, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cos, sin = (table.to(device, dtype) for table in rotation)
        return (cos, sin) if self.half_tables else (torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))

    def extra_repr(self) -> str:
        return f"{self.settings.rope_type}, rotary_pair_count={self.settings.rotary_pair_count}"


def create_encoding(settings: Settings, frequencies: Sequence[Frequencies], head_count: int) -> PositionEncoding:
    encoding_class = pkgutil.resolve_name(settings.method.encoding_class) if settings.method else PositionEncoding
    return encoding_class(settings, frequencies, head_count)


def get_pair_axes(settings: Settings) -> list[int] | None:
    """Return 0, 1 or 2 (time, height or width) for each rotary pair, or None if the settings have no sections."""
    if settings.layout is None:
        return None
    axes = settings.layout.get_axes(settings.rotary_pair_count)
    return [axes[pair] for pair in settings.source_pairs]

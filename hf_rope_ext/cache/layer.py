"""The cache layer for attention layers that keep every token."""

import contextlib
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from hf_rope_ext.cache.buffer import TokenBuffer, add_growth_margin
from hf_rope_ext.quantization.kv import dequantize_kv, infer_quantization_spec, quantize_kv
from hf_rope_ext.quantization.spec import QuantizationSpec
from hf_rope_ext.rotary.layout import deinterleave_rotary_dims
from hf_rope_ext.utils.memory import ScratchBuffers, needs_grad
from hf_rope_ext.utils.mixins import mix_in

NO_GRADIENT_MESSAGE = (
    "A CompactCache quantizes keys and values, so no gradient passes through it. Call the model under "
    "torch.no_grad(), or train without it."
)
# The attributes that `set_length` and `reserve` maintain. A snapshot copies all the others.
BUFFER_ATTRIBUTES = ("_keys", "_values", "cumulative_length", "min_capacity")
# The names under which 0.2.0 pickled them.
_RENAMED_ATTRIBUTES = {"reserve": "min_capacity", "regrouped_planes": "deinterleaved_pair_count"}


class PreallocatedLayer(DynamicLayer):
    """Appends keys and values in place, optionally quantized. Its buffers move only when its capacity grows.

    It behaves as a `DynamicLayer`: `keys` and `values` are views of the filled slots, and may be assigned. With a
    `max_cache_len` it behaves as a `StaticLayer`: the capacity is fixed, `update` returns the whole buffers, and only
    the tensor `cumulative_length` holds the length, so that a decode step reads nothing on the host.
    """

    key_bits: int | None = None
    """For keys that are yet to be allocated. Stored keys, such as a loaded reader's, keep their own bit width."""
    value_bits: int | None = None
    max_cache_len: int | None = None
    min_capacity = 0
    deinterleaved_pair_count = 0
    """Rotary pairs to deinterleave before quantization, after which attention cannot."""
    dequantizes = False
    """Whether `update` returns dequantized states, for an upstream attention backend."""
    cumulative_length: torch.Tensor  # type: ignore[assignment]
    _keys: TokenBuffer | None = None
    _values: TokenBuffer | None = None

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.max_cache_len is not None

    @property
    def capacity(self) -> int:
        """0 until the buffers are allocated."""
        return min(0 if buffer is None else buffer.capacity for buffer in (self._keys, self._values))

    @property
    def keys(self) -> Any:
        return self._get_view(self._keys)

    @keys.setter
    def keys(self, states: torch.Tensor | None) -> None:
        self._keys = _wrap_states(states)
        if self.max_cache_len is None:
            self._create_length_tensor()

    @property
    def values(self) -> Any:
        return self._get_view(self._values)

    @values.setter
    def values(self, states: torch.Tensor | None) -> None:
        self._values = _wrap_states(states)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        if self._keys is None:
            self._keys, self._values = (
                TokenBuffer(states.new_zeros(*states.shape[:2], self.max_cache_len or 0, width, dtype=dtype), 0)
                for states, (width, dtype) in zip(
                    (key_states, value_states), self._get_storage_layouts(key_states, value_states), strict=True
                )
            )
            self._create_length_tensor()
            if self.max_cache_len is not None and not torch.compiler.is_compiling():
                for tensor in self._keys.storage, self._values.storage, self.cumulative_length:
                    torch._dynamo.mark_static_address(tensor)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        has_key_dtype = self._keys is not None and self._keys.storage.dtype == key_states.dtype
        if key_states.dtype != value_states.dtype and self.key_bits is None and not has_key_dtype:
            key_states = key_states.to(value_states.dtype)  # under autocast, fp32 tables or norms have upcast them
        if not self.is_initialized or self._keys is None:
            self.lazy_initialization(key_states, value_states)
        if self.key_bits is None:
            return self.append(key_states, value_states)
        if needs_grad(key_states, value_states):
            raise ValueError(NO_GRADIENT_MESSAGE)
        if self.deinterleaved_pair_count:
            key_states = deinterleave_rotary_dims(key_states, self.deinterleaved_pair_count)
        key_spec, value_spec = self._get_specs(key_states, value_states)
        keys, values = self.append(quantize_kv(key_states, key_spec), quantize_kv(value_states, value_spec))
        if self.dequantizes:
            return _dequantize(keys, key_spec, key_states), _dequantize(values, value_spec, value_states)
        return keys, values

    def append(self, key_states: torch.Tensor, value_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Append states that are in the stored format already, and return what attention reads."""
        assert self._keys is not None and self._values is not None
        if self.max_cache_len is not None:
            slots = torch.arange(key_states.shape[2], device=key_states.device) + self.cumulative_length
            self._keys.storage.index_copy_(2, slots, key_states)
            self._values.storage.index_copy_(2, slots, value_states)
            self.cumulative_length.add_(key_states.shape[2])
        else:
            self._keys = self._append_to(self._keys, key_states)
            self._values = self._append_to(self._values, value_states)
            if torch.compiler.is_compiling() or self.cumulative_length.is_inference():
                self._create_length_tensor()
            else:
                self.cumulative_length.fill_(self._keys.length)
        return self.keys, self.values

    def set_key_bits(self, key_bits: int, head_dim: int) -> None:
        """Call it on an empty layer. Buffers that were allocated for another bit width are released."""
        self.key_bits = key_bits
        if self._get_key_spec(head_dim).bits != key_bits:
            self._keys, self._values, self.is_initialized = None, None, False

    def reserve(self, capacity: int) -> None:
        """Grow the buffers to `capacity` slots, one at a time, so that only one is ever held twice."""
        self.min_capacity = capacity
        if self._keys is not None and self._keys.capacity < capacity:
            self._keys = self._keys.reallocate(capacity)
        if self._values is not None and self._values.capacity < capacity:
            self._values = self._values.reallocate(capacity)

    def set_length(self, length: int) -> None:
        """Discard the tokens from index `length` on. Later updates overwrite their slots."""
        if self._keys is not None and self._values is not None:
            self._keys.length = self._values.length = length
            self.cumulative_length.fill_(length)

    def get_seq_length(self) -> Any:
        if self._keys is None:
            return 0
        return self._keys.length if self.max_cache_len is None else self.cumulative_length

    def get_max_length(self) -> int:
        return -1 if self.max_cache_len is None else self.max_cache_len

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len or self.get_seq_length() + query_length, 0

    def crop(self, tokens_to_remove: int) -> None:
        if self._keys is None or self._values is None:
            return
        if self.max_cache_len is not None:
            if tokens_to_remove > 0:
                raise ValueError(f"tokens_to_remove={tokens_to_remove} must be negative to crop a static cache.")
            self.cumulative_length.add_(tokens_to_remove).clamp_min_(0)
            return
        keys, values, length_tensor = self._keys, self._values, self.cumulative_length
        is_reusable = all(buffer.is_writable() and not buffer.is_shared() for buffer in (keys, values))
        super().crop(tokens_to_remove)  # assigns shorter views, which have no spare capacity to overwrite
        if is_reusable:
            length, self._keys, self._values, self.cumulative_length = self._keys.length, keys, values, length_tensor
            self.set_length(length)

    def reset(self) -> None:
        if self.is_compileable:
            self.set_length(0)
        else:
            self.keys, self.values, self.is_initialized = None, None, False  # Transformers 5.17 would only zero them
            super().reset()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        if self.key_bits is None and self.max_cache_len is None:
            return DynamicLayer, (), state  # so that it loads without the plugin
        return PreallocatedLayer, (), state

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in BUFFER_ATTRIBUTES}
        if self.max_cache_len is not None and self._keys is not None:
            state["cumulative_length"] = self.cumulative_length
        return state | {"keys": self.keys, "values": self.values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()}
        keys, values = attributes.pop("keys"), attributes.pop("values")
        if type(self) is not PreallocatedLayer:  # mixed into an indexer's layer; 0.2.0 did not pickle this flag
            attributes["dequantizes"] = True
        self.__dict__ = attributes
        self.keys, self.values = keys, values
        self.is_initialized = self._keys is not None

    def _append_to(self, buffer: TokenBuffer, states: torch.Tensor) -> TokenBuffer:
        """Return `buffer`, or its replacement."""
        matches = buffer.matches(states)
        # A mismatch promotes or fails as upstream.
        if needs_grad(states, buffer.storage) or torch.compiler.is_compiling() or (buffer.length and not matches):
            return TokenBuffer(torch.cat([buffer.filled, states] if buffer.length else [states], 2))
        length = buffer.length + states.shape[2]
        if matches and length <= buffer.capacity and buffer.is_writable():
            buffer.append(states)
            return buffer
        is_growing = buffer.length > 0 and length > self.min_capacity  # a first fill stays contiguous
        return buffer.reallocate(add_growth_margin(length) if is_growing else max(length, self.min_capacity), states)

    def _get_view(self, buffer: TokenBuffer | None) -> torch.Tensor | None:
        if buffer is None:
            return None
        return buffer.filled if self.max_cache_len is None else buffer.storage

    def _create_length_tensor(self) -> None:
        length, device = (
            (0, torch.device("cpu")) if self._keys is None else (self._keys.length, self._keys.storage.device)
        )
        with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
            self.cumulative_length = torch.full((), length, dtype=torch.long, device=device)

    def _get_key_spec(self, head_dim: int) -> QuantizationSpec:
        if self._keys is not None:
            return infer_quantization_spec(self._keys.storage, head_dim, is_key=True)
        assert self.key_bits is not None
        return QuantizationSpec.of(head_dim, self.key_bits, is_key=True)

    def _get_specs(self, key_states: torch.Tensor, value_states: torch.Tensor) -> tuple[QuantizationSpec, ...]:
        assert self.value_bits is not None
        return (
            self._get_key_spec(key_states.shape[3]),
            QuantizationSpec.of(value_states.shape[3], self.value_bits, is_key=False),
        )

    def _get_storage_layouts(self, *states: torch.Tensor) -> list[tuple[int, torch.dtype]]:
        if self.key_bits is None or states[0].dtype == torch.uint8:
            return [(each.shape[3], each.dtype) for each in states]
        return [(spec.bytes, torch.uint8) for spec in self._get_specs(*states)]


def preallocate(layer: Any) -> PreallocatedLayer:
    """Convert an upstream `DynamicLayer`, or a subclass that also holds an indexer's keys, in place."""
    if not isinstance(layer, PreallocatedLayer):
        state = vars(layer)
        if type(layer) is DynamicLayer:
            layer.__class__ = PreallocatedLayer
        else:
            mix_in(layer, PreallocatedLayer)
        layer.__setstate__(state)
    return layer


def _wrap_states(states: torch.Tensor | None) -> TokenBuffer | None:
    """Transformers marks an empty layer with a 1D tensor. The alias lets `is_shared` count the caller's reference."""
    if states is None or states.ndim != 4:
        return None
    return TokenBuffer(states if states.requires_grad else states.detach())


def _dequantize(quantized: torch.Tensor, spec: QuantizationSpec, template: torch.Tensor) -> torch.Tensor:
    return dequantize_kv(
        quantized, spec, template.new_empty((*quantized.shape[:3], spec.dim)), ScratchBuffers(template)
    )

"""The memory behind one layer's keys, or its values."""

import torch

from hf_rope_ext.utils.memory import allocate_empty

_MIN_GROWTH, _MAX_GROWTH = 32, 4096
_get_use_count = getattr(torch._C, "_storage_Use_Count", None)


def add_growth_margin(token_count: int) -> int:
    """Return the capacity to allocate for a cache that may keep growing."""
    return token_count + min(max(token_count // 8, _MIN_GROWTH), _MAX_GROWTH)


class TokenBuffer:
    """`storage` is (batch, heads, capacity, width). Its first `length` slots are filled, by default all."""

    def __init__(self, storage: torch.Tensor, length: int | None = None) -> None:
        self.storage, self.length = storage, storage.shape[2] if length is None else length
        self._may_be_in_autograd_graph = False

    @property
    def capacity(self) -> int:
        return self.storage.shape[2]

    @property
    def filled(self) -> torch.Tensor:
        return self.storage[:, :, : self.length]

    def matches(self, states: torch.Tensor) -> bool:
        """Whether `states` can be appended without a cast, a transfer or a broadcast."""
        storage = self.storage
        same_shape = storage.shape[:2] == states.shape[:2] and storage.shape[3] == states.shape[3]
        return same_shape and storage.dtype == states.dtype and storage.device == states.device

    def is_writable(self) -> bool:
        storage = self.storage
        return not storage.requires_grad and (not storage.is_inference() or torch.is_inference_mode_enabled())

    def is_shared(self) -> bool:
        """Whether another tensor, such as a view that a user holds, may see the filled slots."""
        if _get_use_count is None:
            return True
        unshared = torch.empty(1, device="cpu")
        storages = self.storage.untyped_storage(), unshared.untyped_storage()
        return _get_use_count(storages[0]._cdata) > _get_use_count(storages[1]._cdata)

    def reallocate(self, capacity: int, states: torch.Tensor | None = None) -> "TokenBuffer":
        """Return a copy with this capacity, and with `states` appended. An empty buffer takes their layout."""
        template = self.storage if states is None else states
        copy = TokenBuffer(allocate_empty((*template.shape[:2], capacity, template.shape[3]), template), 0)
        if self.length:
            copy.append(self.filled.detach())
        if states is not None:
            copy.append(states)
        # A compiled step multiplies these slots by zero weights, and torch.save writes them out.
        copy.storage[:, :, copy.length :] = 0
        return copy

    def append(self, states: torch.Tensor) -> None:
        self._may_be_in_autograd_graph |= torch.is_grad_enabled()
        # `data` has its own version counter: autograd may have saved the filled slots, which do not change.
        storage = self.storage.data if self._may_be_in_autograd_graph else self.storage
        storage.narrow(2, self.length, states.shape[2]).copy_(states)
        self.length += states.shape[2]

"""A vLLM attention backend that calls `PagedAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.kv_cache_layout import KVCacheLayout

from hf_rope_ext.integrations.vllm.paged import Batch, PagedAttention


class PagedMetadataBuilder(AttentionMetadataBuilder):
    reorder_batch_threshold = 1  # decoding requests come first, so that they are adjacent

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        metadata = common_attn_metadata
        starts = metadata.query_start_loc_cpu.tolist()
        return Batch(
            starts, metadata.seq_lens, metadata.block_table_tensor, metadata.slot_mapping, self.kv_cache_spec.block_size
        )


class PagedAttentionImpl(AttentionImpl):
    def __init__(self, upstream: Any, attention: PagedAttention, on_weights_loaded: Callable[[], None]) -> None:
        self.attention, self.on_weights_loaded = attention, on_weights_loaded
        for name in "num_heads", "num_kv_heads", "head_size", "scale", "kv_cache_dtype":
            setattr(self, name, getattr(upstream, name))

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self.on_weights_loaded()

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        **_: None,  # scales for output quantization, which only compilation fuses in
    ) -> torch.Tensor:
        if attn_metadata is None or not attn_metadata.token_count:  # a warm-up run
            return output.zero_()
        self.attention.attend(query, key, value, kv_cache.transpose(1, 2), attn_metadata, output)
        return output


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes = (torch.float32, torch.bfloat16, torch.float16)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return PagedMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBNHC,)  # tokens before heads, so that consecutive pages are one strided tensor

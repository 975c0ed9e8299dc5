"""Paged attention under arbitrary batch schedules, against the fp64 reference."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_rope_ext import ops
from hf_rope_ext.attention.backends.paged import Workspace
from hf_rope_ext.config.fields import resolve_config
from hf_rope_ext.integrations.vllm.paged import Batch, PagedAttention
from hf_rope_ext.methods.jordan.parameters import JordanParameters
from hf_rope_ext.methods.jordan.settings import get_jordan_settings
from hf_rope_ext.modeling.encoding import create_encoding
from hf_rope_ext.modeling.frequencies import compute_frequencies
from tests import tiny
from tests.measures import error
from tests.methods.self_extend.reference import compute_reference_logits

PAGE_SIZE, PAGES_PER_REQUEST, HEADS, KV_HEADS, DIM = 4, 20, 4, 2, 64
ALL_KV_HEADS = slice(0, KV_HEADS)
ROPES = [tiny.JORDAN, tiny.STABILIZED | {"alibi": True, "tie_frequencies": True}, tiny.CHUNKED, tiny.GROUPED]


def compute_reference(rope, offsets, q, k, v, positions):
    (inv_freq, _), jordan = compute_frequencies(rope)[0], get_jordan_settings(rope)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if rope.rope_type == "dual_chunk":
        logits = ops.reference_chunk_logits(q, k, inv_freq, ops.Chunks(**vars(rope.method)))
    elif rope.rope_type == "self_extend":
        logits = compute_reference_logits(q, k, inv_freq, rope.method.to_dict("default"))
    else:
        parameters = JordanParameters(jordan, KV_HEADS, 4)
        if offsets:
            parameters.load_state_dict(parameters.state_dict() | offsets)
        length, slopes = jordan.length_scale if jordan.stabilized else None, ops.alibi_slopes(HEADS)
        envelope = ops.Envelope(*parameters(), length, slopes if jordan.alibi else None)
        axes = [0, 0, 2, 2, 1, 1, 0, 0] if jordan.tie_frequencies else [0, 1, 2, 0, 1, 2, 0, 1]
        logits = ops.reference_logits(q, k, (positions[axes].T * inv_freq.double())[None], envelope)
    return ops.reference_attention(logits, v)[0].transpose(0, 1).detach()


def build_layer(rope, split_size, kv_shard=ALL_KV_HEADS):
    """Return a layer and its reference function for one request."""
    rope = resolve_config(tiny.config(tiny.HYBRID), rope)[1]
    offsets = {name: 0.02 * torch.randn(KV_HEADS, 4) for name in ("gamma_offset", "eta_offset")}
    heads, workspace = (
        slice(2 * kv_shard.start, 2 * kv_shard.stop),
        Workspace(torch.empty(0), kv_shard.stop - kv_shard.start, DIM, split_size),
    )
    layer = PagedAttention(
        create_encoding(rope, compute_frequencies(rope), HEADS), DIM**-0.5, heads, kv_shard, workspace
    )
    stored = {f"layers.0.self_attn.jordan.{name}": offset for name, offset in offsets.items()}
    config = tiny.config(tiny.HYBRID, num_key_value_heads=KV_HEADS)
    layer.set_layer_inputs(
        layer.encoding.load_layer_inputs("", stored, "layers.0.self_attn", config, torch.device("cpu"))
    )
    return layer, functools.partial(compute_reference, rope, offsets)


@torch.no_grad()
def measure_max_error(rope, passes, pages, split_size, kv_shard=ALL_KV_HEADS, shared=(0, 0), page_padding=0):
    """Run three requests. The last two share `shared` already computed pages with the first."""
    torch.manual_seed(0)
    (layer, expected), table = (
        build_layer(rope, split_size, kv_shard),
        torch.tensor(pages, dtype=torch.int32).view(3, PAGES_PER_REQUEST),
    )
    q, k, v = (torch.randn(3, PAGE_SIZE * PAGES_PER_REQUEST, count, DIM) for count in (HEADS, KV_HEADS, KV_HEADS))
    shifts = torch.randint(9, (3, PAGE_SIZE * PAGES_PER_REQUEST)) if layer.layer_inputs else torch.zeros(3, 1).long()
    positions, lengths = torch.arange(PAGE_SIZE * PAGES_PER_REQUEST) + shifts, torch.tensor([0, *shared]) * PAGE_SIZE
    for row, count in enumerate(shared, 1):
        table[row, :count] = table[0, :count]
        k[row, : count * PAGE_SIZE], v[row, : count * PAGE_SIZE] = k[0, : count * PAGE_SIZE], v[0, : count * PAGE_SIZE]
    expected = torch.stack([expected(*inputs, positions) for inputs in zip(q, k, v, strict=True)])
    cache = torch.full(
        (3 * PAGES_PER_REQUEST, PAGE_SIZE + page_padding, kv_shard.stop - kv_shard.start, 2 * DIM), torch.nan
    )[:, :PAGE_SIZE]

    errors = []
    for counts in map(torch.tensor, filter(any, [(max(shared) * PAGE_SIZE, 0, 0), *passes])):
        rows = torch.arange(3).repeat_interleave(counts)
        index = torch.cat([torch.arange(start, start + count) for start, count in zip(lengths, counts, strict=True)])
        lengths += counts
        slots = table[rows, index // PAGE_SIZE].long() * PAGE_SIZE + index % PAGE_SIZE
        batch = Batch([0, *counts.cumsum(0).tolist()], lengths, table, slots, PAGE_SIZE)
        out = torch.empty_like(q[rows, index, layer.heads])
        rotated = layer(positions[:, index], q[rows, index, layer.heads], k[rows, index, kv_shard])
        layer.attend(*rotated, v[rows, index, kv_shard], cache, batch, out)
        errors.append(error(out, expected[rows, index, layer.heads]))
    return torch.tensor(errors).max().item()  # unlike the builtin max, propagates NaN


@pytest.mark.parametrize("rope", ROPES, ids=tiny.name_of)
@settings(max_examples=40)
@given(
    passes=st.lists(st.tuples(*[st.sampled_from([0, 1, 1, 5, 12])] * 3), min_size=2, max_size=4),
    pages=st.permutations(range(3 * PAGES_PER_REQUEST)) | st.just(list(range(3 * PAGES_PER_REQUEST))),
    split_size=st.sampled_from([3, 10, 64, 256]),
    kv_shard=st.sampled_from([slice(0, 2), slice(1, 2)]),
    shared=st.tuples(*[st.sampled_from([0, 1, 6, 7])] * 2),
    page_padding=st.sampled_from([0, 0, 1]),
)
def test_each_request_matches_reference(rope, passes, pages, split_size, kv_shard, shared, page_padding):
    assert measure_max_error(rope, [*passes, (1, 1, 1)], pages, split_size, kv_shard, shared, page_padding) < 1e-5


class AllocationRecorder(TorchDispatchMode):
    """Records the largest allocation in bytes, the tokens copied from `cache`, and the number of copies."""

    def __init__(self, cache, *others):
        super().__init__()
        self.known_pointers = [x.untyped_storage().data_ptr() for x in (cache, *others)]
        self.max_bytes = self.copied_tokens = self.copy_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in filter(torch.is_tensor, tree_leaves(result)):
            if x.untyped_storage().data_ptr() not in self.known_pointers:
                self.max_bytes = max(self.max_bytes, x.untyped_storage().nbytes())
        if (
            function is torch.ops.aten.index_select.out
            and args[0].untyped_storage().data_ptr() == self.known_pointers[0]
        ):
            self.copied_tokens, self.copy_count = self.copied_tokens + len(result), self.copy_count + 1
        return result


@torch.no_grad()
def record_allocations(rope, table, lengths, queries=1, split_size=256):
    layer, tokens, lengths = build_layer(rope, split_size)[0], len(table) * queries, torch.tensor(lengths)
    cache = torch.randn(int(table.max()) + 1, 16, KV_HEADS, 2 * DIM)
    q, k, v, out = (torch.randn(tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    positions = lengths[:, None] + torch.arange(-queries, 0)
    slots = table.gather(1, positions // 16) * 16 + positions % 16
    batch = Batch(list(range(0, tokens + 1, queries)), lengths, table, slots.flatten(), 16)
    with AllocationRecorder(cache, layer.workspace.buffer) as recorder:
        layer.attend(*layer(positions.flatten(), q, k), v, cache, batch, out)
    return recorder


@pytest.mark.parametrize("queries", [1, 16])
@pytest.mark.parametrize("rope", [tiny.JORDAN, tiny.CHUNKED], ids=tiny.name_of)
def test_allocations_are_bounded_by_one_kv_split(rope, queries):
    recorder = record_allocations(rope, torch.arange(512).flip(0)[None], [8192], queries)
    assert recorder.max_bytes <= 256 * KV_HEADS * 2 * DIM * 4  # of 32 such KV splits
    assert (
        8192 <= recorder.copied_tokens <= 8192 + 4 * queries
    )  # queries that straddle a chunk's end read a few keys twice


@pytest.mark.parametrize(
    ("rope", "queries", "copied_tokens"),
    [(tiny.CHUNKED, 1, 0), (tiny.JORDAN, 16, 0), (tiny.JORDAN, 1, 512)],
    ids=tiny.name_of,
)
def test_consecutive_pages_are_read_in_place_unless_a_copy_is_faster(rope, queries, copied_tokens):
    assert record_allocations(rope, torch.arange(32)[None], [512], queries).copied_tokens == copied_tokens


def test_batched_decode_uses_few_copies_and_little_padding():
    table = torch.arange(16 * 16).flip(0).view(16, 16)
    assert record_allocations(tiny.JORDAN, table, [15, 16] * 8).copy_count == 1
    mixed = record_allocations(tiny.JORDAN, table, [4] * 7 + [250] + [4] * 8)
    assert (mixed.copy_count, mixed.copied_tokens) == (2, 250 + 15 * 4)


def test_shared_prefix_is_read_once():
    table = torch.cat([torch.arange(8).flip(0).expand(8, -1), torch.arange(8, 16)[:, None]], 1)
    recorder = record_allocations(tiny.JORDAN, table, [130] * 8)
    assert (recorder.copy_count, recorder.copied_tokens) == (2, 128 + 8 * 2)


def test_padding_is_not_cached():
    batch = Batch([0, 1, 2], torch.tensor([9, 9]), torch.arange(8).view(2, 4), torch.tensor([20, -1, -1]), PAGE_SIZE)
    assert [indices.tolist() for indices in batch.cache_indices] == [[5], [0]]

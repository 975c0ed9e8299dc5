"""`dual_chunk`'s KV segments without a model."""

from hf_rope_ext.methods.dual_chunk.encoding import DualChunkEncoding


class _Encoding(DualChunkEncoding):
    def __init__(self, chunks, cycles_per_token):
        vars(self).update(chunks=chunks, get_cycles_per_token=lambda device: cycles_per_token)


def create_segment_source(chunks, cycles_per_token):
    return None if chunks is None else _Encoding(chunks, cycles_per_token)

"""The preallocated KV cache layer, its metadata, and snapshots of a cache."""

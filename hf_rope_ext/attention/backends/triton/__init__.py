"""The Triton attention kernels."""

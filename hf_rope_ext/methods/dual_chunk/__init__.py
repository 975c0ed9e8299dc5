"""`dual_chunk`: Dual Chunk Attention (An et al., arXiv 2402.17463)."""

"""`self_extend`: Self-Extend (Jin et al., ICML 2024), with a group size that grows with the query's position."""

"""Attention over a range of keys that returns `(output, softmax_lse)`, and what is built from it."""

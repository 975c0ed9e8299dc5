"""Block-sparse attention for the chunks of a long prompt."""

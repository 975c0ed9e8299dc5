"""Hooks into `generate`, which knows the final length and needs only the last logits."""

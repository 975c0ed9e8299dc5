"""The implementations among which `attention.dispatch` selects."""

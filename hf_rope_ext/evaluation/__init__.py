"""Long-range evaluation: perplexity by position, copying by distance, and retrieval over length and depth.

The entry point is `run.evaluate`. This module imports nothing, so invalid input fails before torch is imported.
"""

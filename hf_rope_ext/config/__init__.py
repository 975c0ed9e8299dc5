"""Transformers configs: the supported families, and every way to override their settings. Imports no torch."""

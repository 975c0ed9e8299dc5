"""Other programs that load Transformers models."""

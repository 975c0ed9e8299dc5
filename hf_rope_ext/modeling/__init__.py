"""Installing the encoding in a model, and running its forward pass."""

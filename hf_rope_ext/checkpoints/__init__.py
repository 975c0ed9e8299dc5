"""Loading checkpoints, and the plugin's section of a model card."""

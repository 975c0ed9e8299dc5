"""`jordan` and `jordan_stabilized`, with their learned γ and η in checkpoints, adapters and training runs."""

"""Trainer, TRL and distributed training."""

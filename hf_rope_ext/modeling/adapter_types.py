"""Predicates on a `PeftConfig`."""

from typing import Any


def is_alora(peft_config: Any) -> bool:
    """An aLoRA is active only from its invocation tokens on, and searches the full prompt for them."""
    return bool(getattr(peft_config, "alora_invocation_tokens", None))


def needs_full_input(peft_config: Any) -> bool:
    """Whether the adapter depends on the prompt, and does not only change the weights."""
    return bool(peft_config.is_prompt_learning or is_alora(peft_config))

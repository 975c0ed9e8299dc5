"""The progress bar of a long job. Transformers' `disable_progress_bar` disables it."""

from typing import Any

from transformers.utils.logging import tqdm

_DELAY_SECONDS = 2


def create_progress_bar(label: str, total: int, unit: str = "token") -> Any:
    return tqdm(total=total, desc=label, unit=unit, unit_scale=unit == "B", leave=False, delay=_DELAY_SECONDS)

"""Validation of single values. Each error names the key, the value and the accepted values."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

# Phases are exact up to this position.
MAX_POSITION = 1 << 31


def create_setting_error(key: str, value: Any, remedy: str) -> ValueError:
    return ValueError(f"rope_scaling has {key}={value!r}: {remedy}")


def parse_number(
    key: str, value: Any, *, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> float:
    # The bounds keep the value finite in fp32.
    if isinstance(value, bool) or not isinstance(value, Real) or not -1e38 <= cast(float, value) <= 1e38:
        raise create_setting_error(
            key, value, "use a finite number" + (", without quotes." if isinstance(value, str) else ".")
        )
    if at_least is not None and float(value) < at_least:
        raise create_setting_error(key, value, f"use a number that is at least {at_least:g}.")
    if above is not None and float(value) <= above:
        raise create_setting_error(key, value, f"use a number above {above:g}.")
    if at_most is not None and float(value) > at_most:
        raise create_setting_error(key, value, f"use a number that is at most {at_most:,}.")
    return float(value)


def parse_int(key: str, value: Any, *, at_least: int) -> int:
    if not parse_number(key, value, at_least=at_least, at_most=MAX_POSITION).is_integer():
        raise create_setting_error(key, value, "use a whole number.")
    return int(value)


def parse_bool(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise create_setting_error(key, value, "use true or false, without quotes.")
    return value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def parse_per_block(
    key: str, value: Any, block_count: int, *, at_least: float | None = None
) -> float | tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not is_list(value):
        return parse_number(key, value, at_least=at_least)
    if len(value) != block_count:
        raise create_setting_error(key, value, f"give one number, or a list of {block_count}, one per block.")
    return tuple(parse_number(key, item, at_least=at_least) for item in value)

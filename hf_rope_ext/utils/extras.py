"""Imports of optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Add the install command for the extra `name` to a ModuleNotFoundError raised in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with the `{name}` extra: in a clone of hf-rope-ext, run "
            f"pip install '.[{name}]'",
            name=error.name,
        ) from None

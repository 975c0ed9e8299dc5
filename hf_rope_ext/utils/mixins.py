"""Adding a mixin to one instance without modifying its class."""

import functools
from typing import Any


def mix_in(instance: Any, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _create_mixed_class(mixin, instance.__class__)


@functools.cache
def _create_mixed_class(mixin: type, base_class: type) -> type:
    def reduce_instance(instance: Any, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot import a class that was created at run time, so saved caches name this function.
        return _create_empty_instance, (mixin, base_class), instance.__getstate__()

    return type(
        f"RopeExt{base_class.__name__}",
        (mixin, base_class),
        {"upstream_class": base_class, "__reduce_ex__": reduce_instance},
    )


def _create_empty_instance(mixin: type, base_class: type) -> Any:
    return object.__new__(_create_mixed_class(mixin, base_class))

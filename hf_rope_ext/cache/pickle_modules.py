"""The module paths under which 0.2.0 pickled caches, so that `torch.load` still opens them. Imports no torch."""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "hf_rope_ext.integration"
_LAYER = "hf_rope_ext.cache.layer:PreallocatedLayer"
_MOVED = {
    _PACKAGE: {},
    f"{_PACKAGE}.runtime": {},
    f"{_PACKAGE}.runtime.cache": {
        "GrowingLayer": _LAYER,
        "_Offloaded": "hf_rope_ext.cache.access:_SynchronousOffloading",
    },
    f"{_PACKAGE}.runtime.compact": {
        "CompactCache": "hf_rope_ext.cache.compact:CompactCache",
        "CompactLayer": _LAYER,
        "_UnderIndexer": _LAYER,
    },
    f"{_PACKAGE}.runtime.mixins": {"_blank": "hf_rope_ext.utils.mixins:_create_empty_instance"},
}


def register_pickle_modules() -> None:
    for path, names in _MOVED.items():
        module = sys.modules[path] = ModuleType(path)
        vars(module).update(__path__=[], __getattr__=functools.partial(_resolve_name, names))


def _resolve_name(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(names[name])

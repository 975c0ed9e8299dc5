"""Formats values and constructor calls as Python source."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ConstructorCall:
    """A call that can be printed or evaluated, so that both give the same object. Printing imports nothing."""

    module: str
    name: str
    arguments: Mapping[str, Any]

    def create_instance(self) -> Any:
        arguments = {
            key: value.create_instance() if isinstance(value, ConstructorCall) else value
            for key, value in self.arguments.items()
        }
        return getattr(importlib.import_module(self.module), self.name)(**arguments)

    def list_imports(self) -> list[tuple[str, str]]:
        """Return the (module, name) of this call and of the calls among its arguments."""
        calls = [value for value in self.arguments.values() if isinstance(value, ConstructorCall)]
        return [(self.module, self.name), *(entry for call in calls for entry in call.list_imports())]

    def format_arguments(self) -> list[str]:
        return [f"{key}={format_value(value)}" for key, value in self.arguments.items()]


def format_value(value: Any) -> str:
    """Return a one-line expression for `value`. Strings are escaped and double-quoted."""
    match value:
        case str():
            return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
        case ConstructorCall():
            return f"{value.name}({', '.join(value.format_arguments())})"
        case Mapping():
            return "{" + ", ".join(f"{format_value(key)}: {format_value(item)}" for key, item in value.items()) + "}"
        case list():
            return f"[{', '.join(map(format_value, value))}]"
    return repr(value)

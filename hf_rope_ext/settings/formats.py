"""Versions of the saved format."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.settings.names import FORMAT_VERSION
from hf_rope_ext.settings.registry import get_method
from hf_rope_ext.settings.values import create_setting_error, parse_int


def check_version(raw: Mapping[str, Any]) -> None:
    version = raw.get("format_version", FORMAT_VERSION)
    if parse_int("format_version", version, at_least=1) > FORMAT_VERSION:
        raise create_setting_error(
            "format_version", version, f"this release supports versions up to {FORMAT_VERSION}. Upgrade hf-rope-ext."
        )


def upgrade_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `rope_parameters` of any format version in the current one."""
    check_version(saved)
    if (version := saved.get("format_version")) is None:
        return dict(saved)
    method = get_method(saved.get("rope_type"))
    return (method.upgrade(dict(saved), version) if method else dict(saved)) | {"format_version": FORMAT_VERSION}

"""The model card section that lists the plugin requirement and the rope settings."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils.hub import PushToHubMixin

from hf_rope_ext.modeling.lookup import get_active_settings
from hf_rope_ext.settings.resolved import Settings
from hf_rope_ext.utils.patching import Call, Hook

_START, _END = "<!-- hf-rope-ext: start -->", "<!-- hf-rope-ext: end -->"
# Never matches across a second start marker, so that an unpaired marker cannot delete the author's text.
_SECTION_PATTERN = re.compile(f"^{_START}\n(?:(?!{_START}).)*?^{_END}\n{{0,2}}", re.DOTALL | re.MULTILINE)
_METADATA_PATTERN = re.compile(r"\s*---[ \t]*\n.*?^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)

_CHECKPOINT_WARNING = "Without the import, loading fails on the unknown `rope_type`."
_ADAPTER_WARNING = (
    "Without the import, PEFT and Transformers fail on this adapter's `peft_type`. **Loaders that never read "
    "`peft_type`, such as vLLM's LoRA loader, cannot be made to fail loudly** where the plugin is not installed: they "
    "may run the adapter under the base model's own encoding, and give wrong results without a warning."
)


def _format_section(settings: Settings, adapter: bool) -> str:
    serving_note = (
        "Of the engines with their own modelling code, only vLLM can compute this encoding, through the plugin."
        if settings.replaces_attention
        else "For vLLM, SGLang or stock Transformers, try `hf-rope-ext export`, which writes stock settings."
    )
    json_lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.to_dict().items())
    return f"""{_START}
## Needs the hf-rope-ext plugin

This {"adapter" if adapter else "model"} uses the `{settings.rope_type}` positional encoding. Install `hf-rope-ext`, run
`import hf_rope_ext`, then load it as usual. Start other programs with `hf-rope-ext run`.
These `rope_parameters` are saved with it and need not be passed:

```json
{{
{json_lines}
}}
```

{_ADAPTER_WARNING if adapter else _CHECKPOINT_WARNING}
{serving_note}
{_END}

"""


def write_card_section(
    output_directory: str | os.PathLike[str], settings: Settings | None, adapter: bool = False
) -> None:
    """Insert or replace the section at the top of README.md in `output_directory`. Remove it if `settings` is None.

    The rest of the file is not parsed or rendered, so braces, backslashes and YAML comments are preserved.
    """
    file = Path(output_directory, "README.md")
    original_text = file.read_text(encoding="utf-8-sig", errors="surrogateescape") if file.is_file() else ""
    text = _SECTION_PATTERN.sub("", original_text)
    if settings is not None:
        metadata = _METADATA_PATTERN.match(text)
        default = f"---\nlibrary_name: {'peft' if adapter else 'transformers'}\n---"
        head, body = (metadata[0], text[metadata.end() :]) if metadata else (default, text)
        text = head.removesuffix("\n") + "\n" + _format_section(settings, adapter) + body
    if text != original_text:
        file.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")


def write_model_card_section(model: nn.Module | None, output_directory: str | os.PathLike[str]) -> None:
    settings = get_active_settings(model)
    write_card_section(
        output_directory, settings, adapter=settings is not None and bool(getattr(model, "peft_config", None))
    )


def get_hooks() -> Iterator[Hook]:
    yield Hook(PushToHubMixin, PushToHubMixin._upload_modified_files, _update_card_before_upload)


def _update_card_before_upload(call: Call, owner: nn.Module, working_dir: str, /) -> Any:
    """Rewrite the section, since `push_to_hub` replaces the saved card with the Hub's copy or an empty one."""
    if get_active_settings(owner) is not None:  # uploading a tokenizer or config must not remove the section
        write_model_card_section(owner, working_dir)
    return call()

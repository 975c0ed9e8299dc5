"""Helpers that invoke the CLI and create saved models for it."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from hf_rope_ext.cli import main
from tests import tiny

QWEN_27B = Path(__file__).with_name("qwen3.8-27b")  # config only, no weights


def _invoke_main(arguments):
    argv = [json.dumps(entry) if isinstance(entry, dict) else str(entry) for entry in arguments]
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main(argv)
    return exit_info.value.code, stdout.getvalue(), stderr.getvalue()


def run_cli(*arguments):
    status, stdout, stderr = _invoke_main(arguments)
    assert not status, stderr
    return stdout


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json"))


def run_cli_error(*arguments):
    status, stdout, stderr = _invoke_main(arguments)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1), stderr
    return stderr


def run_python(*arguments, environment=None, **options):
    """Run `python *arguments` in a subprocess with the Hub offline."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | (environment or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, **options)


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")
    }


def create_lora_model(rope, family="llama"):
    config = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return tiny.tune(get_peft_model(tiny.load(family, rope), config)).eval()


def save_model(model, directory, **options):
    model.save_pretrained(directory, **options)
    return directory


def edit_config(directory, **changes):
    """Update config.json and return its contents. A value of None removes the key."""
    file = Path(directory, "config.json")
    config = {k: v for k, v in (json.loads(file.read_text()) | changes).items() if k not in changes or v is not None}
    file.write_text(json.dumps(config))
    return config

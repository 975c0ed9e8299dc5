"""The plugin's option validation, without vLLM. tests/engines runs the same cases on the real vLLM."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from hf_rope_ext.adapters import record
from hf_rope_ext.config.fields import resolve_config
from hf_rope_ext.integrations.vllm import adapters, options
from tests import tiny
from tests.cli.commands import run_python
from tests.integrations.vllm.startup import STARTUP_CASES

FORMAT1 = Path(__file__).parents[2] / "format1"


def resolve_settings(rope):
    return resolve_config(tiny.config("llama"), rope)[1]


def test_registering_imports_no_large_library():
    program = (
        "import sys, hf_rope_ext.integrations.vllm.plugin as plugin; plugin.register(); "
        "print({'torch', 'transformers', 'vllm'} & {*sys.modules})"
    )
    assert run_python("-c", program).stdout == "set()\n"


@pytest.fixture(scope="module")
def fake_vllm_results():
    result = run_python("-m", "tests.integrations.vllm.fake_vllm", cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_plugin_installs_encoding_or_rejects_model(fake_vllm_results):
    errors, (*structure_errors, partial_rotary_error) = fake_vllm_results["errors"], fake_vllm_results["rejections"]
    assert [error < 1e-5 for error in errors] == [True] * 7
    assert ["not built as the plugin expects. Install 'vllm==0.36.*'" in message for message in structure_errors] == [
        True,
        True,
    ]
    assert "partial_rotary_factor on vLLM's Transformers backend" in partial_rotary_error


@pytest.mark.parametrize("case", STARTUP_CASES)
def test_startup_options_are_configured_or_rejected(fake_vllm_results, case):
    actual, expected = fake_vllm_results["startups"][case], STARTUP_CASES[case][-1]
    if isinstance(expected, str):
        assert expected in actual["error"]
    else:
        assert actual.items() >= expected.items()


@pytest.mark.parametrize(
    ("rope", "requested", "expected"),
    [
        (tiny.YARN, None, 2**20),
        (tiny.YARN, -1, 2**20),
        (tiny.YARN, 100, 100),
        (tiny.BARE_YARN, None, 64),
        (tiny.BARE_YARN, 64, 64),
        (tiny.BARE_YARN | {"min_factor": 2}, None, 128),
        (tiny.JORDAN | {"base_rope_type": "yarn-1M"}, -1, 64),
    ],
)
def test_max_model_len_follows_settings(rope, requested, expected):
    assert (
        options.get_max_model_len(resolve_settings(rope), resolve_settings(rope).max_positions, requested) == expected
    )


def test_only_fixed_factor_allows_long_max_model_len(monkeypatch):
    with pytest.raises(ValueError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"):
        options.get_max_model_len(resolve_settings(tiny.JORDAN), 64, 65)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert options.get_max_model_len(resolve_settings(tiny.JORDAN), 64, 65) == 65
    with pytest.raises(ValueError, match="per_request beyond 64 tokens"):
        options.get_max_model_len(resolve_settings(tiny.BARE_YARN), 2**20, 65)


@pytest.mark.parametrize("rope", [tiny.BARE_YARN, {"rope_type": "jordan", "base_rope_type": "yarn-1M"}], ids=str)
@pytest.mark.parametrize(("requested", "factor"), [(65, 2), (256, 4), (257, 8), (2**20 + 1, 16385)])
def test_per_request_remedy_works_on_upstream_and_saved_checkpoints(rope, requested, factor):
    with pytest.raises(ValueError, match=f"up to {64 * factor:,} tokens") as exception:
        options.get_max_model_len(resolve_settings(rope), 2**20, requested)
    override = json.loads(re.search(r"--hf-overrides '(.*)'", str(exception.value))[1])["rope_scaling"]
    for config in tiny.config("llama"), tiny.config("llama", rope_scaling=rope):
        parameters, corrected, max_positions = resolve_config(config, override)
        assert parameters.items() >= (rope | {"factor": factor}).items()
        assert options.get_max_model_len(corrected, max_positions, requested) == requested


def test_untested_release_requires_opt_in(monkeypatch):
    options.check_release(resolve_settings(tiny.JORDAN), "0.32.1+cpu")
    options.check_release(resolve_settings(tiny.JORDAN), "0.36.0")
    for version in "0.320.0", "0.34.0", "0.37.0":
        with pytest.raises(ValueError, match=rf"vLLM {version}.*only been run on 0.32 and 0.36.*ROPE_EXT_ANY_VLLM=1"):
            options.check_release(resolve_settings(tiny.JORDAN), version)
    monkeypatch.setenv("HF_ROPE_EXT_ANY_VLLM", "1")
    options.check_release(resolve_settings(tiny.JORDAN), "0.37.0")


def test_adapter_requires_its_training_settings():
    saved = record.read_adapter_config(FORMAT1 / "yarn-adapter", {})
    adapters.check_adapter("mine", saved, AutoConfig.from_pretrained(FORMAT1 / "yarn-checkpoint"))
    corrected = AutoConfig.from_pretrained(FORMAT1 / "base", rope_scaling=record.get_adapter_rope_parameters(saved))
    adapters.check_adapter("mine", saved, corrected)
    for other in "base", "per_request-checkpoint", "jordan-checkpoint":
        with pytest.raises(ValueError, match=r"'mine' was trained under other rope settings.*--hf-overrides"):
            adapters.check_adapter("mine", saved, AutoConfig.from_pretrained(FORMAT1 / other))
    with pytest.raises(ValueError, match=r"its own Jordan γ and η.*--merge"):
        adapters.check_adapter("mine", record.read_adapter_config(FORMAT1 / "jordan-adapter", {}), corrected)

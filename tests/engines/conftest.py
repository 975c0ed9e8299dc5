import os
import shutil

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.cli.commands import run_cli_json, save_model
from tests.engines.exports import CASES, SMOL, rewrite_as_transformers_4


def pytest_runtest_setup():
    if not os.environ.get("HF_ROPE_EXT_ENGINES"):
        pytest.skip("needs other engines: run scripts/engines")


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """A directory with the export of each case, and each export's notes."""
    root, sources, notes = tmp_path_factory.mktemp("exports"), tmp_path_factory.mktemp("sources"), {}
    for name, (family, rope) in CASES.items():
        source = shutil.copytree(tiny.checkpoint(family), sources / name)
        if name.endswith("-old"):
            rewrite_as_transformers_4(source)
        notes[name] = " ".join(run_cli_json("export", source, root / name, "--rope", rope)["notes"])
    return root, notes


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """SmolLM2 under YaRN, and its export. Transformers 5 saves it first, as it would after tuning."""
    root = tmp_path_factory.mktemp("smol")
    model = tiny.auto_class("llama").from_pretrained(SMOL, rope_scaling={"rope_type": "yarn-1M", "factor": 4})
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(save_model(model, root / "saved"))
    run_cli_json("export", root / "saved", root / "export")
    return model.float(), root / "export"

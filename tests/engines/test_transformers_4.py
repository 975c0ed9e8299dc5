import pytest
import torch

from tests import tiny
from tests.cli.commands import run_cli, save_model
from tests.engines.exports import CASES, run, run_reader

SUPPORTED_CASES = [
    name for name, (family, _) in CASES.items() if not family.startswith("qwen3_5")
]  # added in version 5


@pytest.fixture(scope="module")
def results(exports):
    return run_reader("transformers4", "transformers_4", exports[0])


@pytest.mark.parametrize("name", SUPPORTED_CASES)
def test_export_logits_match_plugin(results, name):
    (family, rope), ids = CASES[name], torch.arange(1, 41)[None]
    positions = torch.stack([ids, 2 * ids, 3 * ids]) if family in tiny.VISION else ids
    expected = tiny.logits(tiny.load(family, rope), ids, position_ids=positions)
    assert not isinstance(results[name], str), results[name]
    torch.testing.assert_close(torch.tensor(results[name]), expected, atol=1e-4, rtol=0)


def test_converted_checkpoint_error_names_rope_type(tmp_path):
    families = "llama", "qwen3_next", "qwen2_5_vl", "qwen3_vl"
    for family in families:
        for name in "jordan", "yarn-1M", "dual_chunk":
            run_cli("convert", tiny.checkpoint(family), tmp_path / "all" / f"{family} {name}", "--rope", name)
    errors = run_reader("transformers4", "transformers_4", tmp_path / "all")
    assert len(errors) == 12 and all(error == f"KeyError({name.split()[1]!r})" for name, error in errors.items())


def test_tokenizer_saved_by_transformers_5_loads(tmp_path):
    source = save_model(tiny.load("llama"), tmp_path / "source")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(source)
    run_cli("export", source, tmp_path / "out", "--rope", tiny.YARN)
    code = "import sys, transformers as t; k = t.AutoTokenizer.from_pretrained(sys.argv[1]); print(k.all_special_ids)"
    assert str(tokenizer.all_special_ids) in run("transformers4", "python", "-c", code, tmp_path / "out")

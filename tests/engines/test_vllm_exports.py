import pytest
import torch

from tests import tiny
from tests.engines.exports import CASES, assert_table_matches, count_mismatched_pairs, run_reader


@pytest.fixture(scope="module")
def results(exports):
    return run_reader("vllm", "vllm_tables", exports[0])


@pytest.mark.parametrize("name", CASES)
def test_vllm_table_matches_plugin_or_note_describes_difference(exports, results, name):
    assert_table_matches(name, results[name])
    if mismatch_count := count_mismatched_pairs(name, results[name]["stretched"]):
        assert (
            f"for {mismatch_count} of the" in exports[1][name]
            and "beta_fast to 128 and beta_slow to 4" in exports[1][name]
        )
        assert not count_mismatched_pairs(name, results[name]["remedied"])
    else:
        assert "vLLM" not in exports[1][name]


def test_vllm_scores_of_smollm2_export_match_plugin(smol):
    model, directory = smol
    results = run_reader("vllm", "vllm_scores", directory)
    ids = torch.tensor([results["ids"]])
    expected = tiny.logits(model, ids)[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    print("largest difference:", (torch.tensor(results["scores"]) - expected).abs().max().item())
    torch.testing.assert_close(torch.tensor(results["scores"]), expected, atol=1e-4, rtol=0)

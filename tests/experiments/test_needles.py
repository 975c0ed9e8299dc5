import shutil

import pytest
import torch
import torch.nn.functional as F

import hf_rope_ext
from experiments import needles
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import build_haystacks
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.scorer import Scorer
from tests import tiny
from tests.experiments.test_commands import TEXT, read_results, run_command, write_text_file


@pytest.mark.parametrize("masked", ["nothing", "other needles"])
@torch.no_grad()
def test_attention_mass_and_losses_match_masked_upstream_attention(masked):
    model = tiny.load("llama", {"rope_type": "dual_chunk", "original_max_position_embeddings": 512})
    corpus = Corpus(tiny.tokenizer(), TEXT)
    (haystack,) = build_haystacks("needles", corpus, Plan([400], depths=3, samples=1))
    scorer, needle = Scorer(model, 400), haystack.needles[1]
    scorer.prefill(haystack.ids)
    categories = needles.categorize_keys(haystack, needle, corpus, hf_rope_ext.describe(model).settings)
    _, losses, attention_mass = needles.score_needle(scorer, needle, categories, needles.MASKED_CATEGORIES[masked])

    ids = torch.cat([haystack.ids, needle.question, needle.answer])
    assert corpus.tokenizer.decode(ids[categories == needles.TARGET_NUMBER]) == needle.number
    mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    mask[len(haystack.ids) :, torch.isin(categories, torch.tensor(needles.MASKED_CATEGORIES[masked]))] = -torch.inf
    upstream = tiny.load("llama", attn_implementation="eager")
    output = upstream(ids[None], attention_mask=mask[None, None], output_attentions=True)
    torch.testing.assert_close(losses, F.cross_entropy(output.logits[0, -6:-1], ids[-5:], reduction="none"))
    torch.testing.assert_close(
        attention_mass, torch.cat(output.attentions)[:, :, -6] @ F.one_hot(categories, 7).float()
    )


def test_needles_command_reports_far_text_only_past_native_length(tmp_path, monkeypatch):
    directory = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "model")
    tiny.config("llama", max_position_embeddings=512).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    monkeypatch.setattr(needles, "PROFILE", needles.Profile(str(directory), "float32", keys=4, haystacks=1))
    assert "other needles" in run_command("needles", "--text", write_text_file(TEXT, tmp_path), "--out", tmp_path)
    (result,) = read_results(tmp_path / "needles.jsonl")
    assert {(row["length"], row["shares"][needles.FAR_TEXT] > 0) for row in result["heads"]} == {
        (512, False),
        (2048, True),
    }

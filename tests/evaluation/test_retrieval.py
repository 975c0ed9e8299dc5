import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaForCausalLM

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import build_haystacks
from hf_rope_ext.evaluation.model_under_test import ModelUnderTest
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.plots import plot_heat_map
from hf_rope_ext.evaluation.retrieval import RetrievalTask
from tests import tiny


@pytest.fixture
def corpus(text):
    return Corpus(tiny.tokenizer(), text)


@pytest.mark.parametrize(("task", "keys"), [("passkey", [1] * 12), ("needles", [10, 2])])
def test_needle_metadata_matches_prompt(corpus, task, keys):
    haystacks = build_haystacks(task, corpus, Plan([3000], depths=4, samples=3))
    assert [len(haystack.needles) for haystack in haystacks] == keys
    assert sorted(needle.band for haystack in haystacks for needle in haystack.needles) == sorted([0, 1, 2, 3] * 3)
    for haystack in haystacks:
        prompt = corpus.tokenizer.decode(haystack.ids)  # a token is a character
        assert len(prompt) + max(len(item.question) + len(item.answer) for item in haystack.needles) == 3000
        statements = list(
            re.finditer(r"(?<=\.) The (?:pass key for|secret number of) the (\w+ \w+) is (\d{5})\.", prompt)
        )
        assert [(statement.start(), *statement.groups()) for statement in statements] == [
            (needle.position, needle.key, needle.number) for needle in haystack.needles
        ]
        filler_length = len(prompt) - sum(len(statement[0]) for statement in statements)
        for index, needle in enumerate(haystack.needles):
            filler_offset = needle.position - sum(len(statement[0]) for statement in statements[:index])
            assert filler_length * needle.band // 4 <= filler_offset < filler_length * (needle.band + 1) // 4
            assert prompt.count(needle.key) == 1
            assert corpus.tokenizer.decode(needle.question).endswith(f"the {needle.key} is")
            assert corpus.tokenizer.decode(needle.answer) == f" {needle.number}"


def test_haystack_depends_on_seed_but_not_other_lengths(corpus):
    def get_longest_ids(lengths, seed):
        return build_haystacks("needles", corpus, Plan(lengths, seed=seed))[-1].ids.tolist()

    assert get_longest_ids([2000], 0) == get_longest_ids([1000, 2000], 0) != get_longest_ids([2000], 1)


def test_prompt_starts_with_bos_if_tokenizer_adds_one(text):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<eos>"
    tokenizer.add_bos_token = True
    (haystack,) = build_haystacks("needles", Corpus(tokenizer, text), Plan([300], depths=1, samples=1))
    assert (haystack.ids == tokenizer.bos_token_id).nonzero().tolist() == [[0]]
    assert len(haystack.ids) + len(haystack.needles[0].question) + len(haystack.needles[0].answer) == 300


@pytest.mark.parametrize("task", ["passkey", "needles"])
def test_chat_prompt_matches_template_output(text, task):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<eos>", True
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<pad>{% endfor %}"
        "{% if add_generation_prompt %}[reply]{% if enable_thinking is not false %}[think]{% endif %}{% endif %}"
    )
    plain, chat = (
        build_haystacks(task, Corpus(tokenizer, text), Plan([400], depths=1, samples=1, chat=chat))[0]
        for chat in (False, True)
    )
    (needle,) = chat.needles
    ids = torch.cat([chat.ids, needle.question, needle.answer])
    message, reply = tokenizer.decode(ids).removeprefix("<eos>[user]").split("<pad>[reply]")
    messages = [{"role": "user", "content": message}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert ids[: len(expected)].tolist() == expected and len(ids) == 400
    assert message.endswith(f"{needle.key}?") and reply.endswith(f"{needle.key} is {plain.needles[0].number}")
    assert tokenizer.decode(ids[needle.position :]).startswith(f" {reply}.")


class CopyModel(LlamaForCausalLM):
    """Predicts the token that followed the last `context` tokens within `max_distance`. Caches token ids as keys."""

    def __init__(self, max_distance, context=20):
        super().__init__(tiny.config("llama", num_hidden_layers=1))
        self.max_distance, self.context, self.model.forward = max_distance, context, self.forward

    def forward(self, input_ids, cache=None, past_key_values=None, **_):
        ids = input_ids[None, ..., None]
        history = bytes((past_key_values if cache is None else cache).update(ids, ids, 0)[0].flatten().tolist())
        predictions = []
        for end in range(len(history) - input_ids.shape[1] + 1, len(history) + 1):
            match_index = history.rfind(
                history[max(end - self.context, 0) : end], max(end - self.max_distance, 0), end - 1
            )
            predictions.append(history[match_index + self.context] if match_index >= 0 and end > self.context else 0)
        return SimpleNamespace(logits=20.0 * F.one_hot(torch.tensor([predictions]), tiny.VOCAB))


@pytest.mark.parametrize("task", ["passkey", "needles"])
def test_retrieval_accuracy_matches_model_max_distance(corpus, task):
    plan = Plan([700, 3000], depths=2, samples=2, keys=4)
    retrieval, chunk_sizes = RetrievalTask(task, corpus, plan), []
    model_under_test = ModelUnderTest(CopyModel(max_distance=1650), chunk_sizes.append)
    result = retrieval.measure(model_under_test)[task]
    assert [cell["correct"] for cell in result["cells"]] == [2, 2, 0, 2]
    assert [(row["correct"], row["asked"]) for row in result["lengths"]] == [(4, 4), (2, 4)]
    assert all((trial["loss"] < 1e-3) == trial["correct"] for trial in result["trials"])
    assert sum(chunk_sizes) == retrieval.count_tokens(model_under_test)

    short, long = retrieval.measure(ModelUnderTest(CopyModel(max_distance=3000)))[task]["lengths"]
    assert short["difference"]["low"] < short["difference"]["value"] == 0 and long["difference"]["value"] == 0.5
    assert long["loss_difference"]["value"] == pytest.approx(-result["lengths"][1]["answer_loss"], abs=1e-3)

    report = {"model": "copier", "plan": vars(plan), "runs": [{"rope": "stock", task: result}]}
    assert plot_heat_map(report, task).axes[0].images[0].get_array().tolist() == [[1, 0], [1, 1]]

import importlib.util
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.models import Candidate
from hf_rope_ext.evaluation.plan import Plan
from hf_rope_ext.evaluation.question_files import read_questions
from hf_rope_ext.evaluation.questions import contains_answer
from hf_rope_ext.evaluation.run import evaluate
from hf_rope_ext.evaluation.scorer import Scorer
from tests import tiny
from tests.evaluation.test_evaluate import run_eval_command
from tests.evaluation.test_recall import install_oracle

QUESTIONS = [("Who ran, and why?", "Pávlovna"), ("Which version?", "3.10")]
FILES = {
    "q.jsonl": '\n{"question": "Who ran, and why?", "answer": "Pávlovna"}\n\n'
    '{"question": "Which version?", "answer": 3.10}\n',
    "q.csv": '\nQuestion, Answer\n"Who ran, and why?",Pávlovna \n\n,\nWhich version?,3.10,\n',
    "excel.csv": "id;answer;question\n1;Pávlovna;Who ran, and why?\n2;3.10;Which version?",
}


@pytest.mark.parametrize("chat", [False, True])
@torch.no_grad()
def test_answers_match_upstream_forward_and_generate(monkeypatch, long_model_directory, text, chat):
    tokenizer, model = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(long_model_directory)
    tokenizer.chat_template = "[user]{{ messages[0].content }}<eos>[reply]"
    text, questions = text[:200] + " <eos> end", [("Who <eos> ran?", "old dog"), ("Where?", "home")]
    prefill_lengths, prefill = [], Scorer.prefill
    monkeypatch.setattr(Scorer, "prefill", lambda scorer, ids: prefill_lengths.append(len(ids)) or prefill(scorer, ids))
    plan = Plan(tasks=["questions"], chat=chat)
    (run,) = evaluate(long_model_directory, text, plan, questions=questions, tokenizer=tokenizer)["runs"]
    assert prefill_lengths == [len(text) + 6 * chat]

    def encode_characters(string):
        return [tokenizer.encode(character)[0] for character in string]

    for (question, answer), item in zip(questions, run["questions"]["lengths"][0]["items"], strict=True):
        if chat:
            prompt = encode_characters(f"[user]{text}\n\n{question}") + tokenizer.encode("<eos>[reply]")
        else:
            prompt, answer = encode_characters(f"{text}\n\nQuestion: {question}\nAnswer:"), f" {answer}"
        ids = torch.tensor([prompt + encode_characters(answer)])
        loss = model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss
        assert item["loss"] == pytest.approx(float(loss) * len(answer), rel=1e-4)
        output = model.generate(torch.tensor([prompt]), max_new_tokens=len(answer) + 64, eos_token_id=1)
        assert item["completion"] == tokenizer.decode(output[0, len(prompt) :]).removesuffix("<eos>").strip()
        assert item["score"] == 0


def test_questions_get_separate_recommendation(tmp_path, capsys, monkeypatch, long_model_directory, text):
    install_oracle(monkeypatch, {"yarn-1M": 400, "dual_chunk": 4096})
    pairs = [(f"Code {name}?", f"{name}77") for name in "abcde"]
    facts = "".join(f"Question: {question} Answer: {answer} <eos> " for question, answer in pairs)
    (tmp_path / "book.txt").write_text(facts + text[:1000])
    (tmp_path / "q.csv").write_text("\n".join(map(",".join, [("question", "answer"), *pairs])))
    arguments = ["--text", tmp_path, "--questions", tmp_path / "q.csv", "--rope", "yarn-1M", "--rope", "dual_chunk"]
    status, out, err = run_eval_command(capsys, long_model_directory, *arguments, "--lengths", 1100, "--json")
    assert status == 0, err
    report = json.loads(out)
    assert report["text"]["tokens"] == len(f"File: book.txt\n{facts}{text[:1000]}".strip())
    assert [run["questions"]["lengths"][0]["overall"]["correct"] for run in report["runs"]] == [0, 5]
    recall, questions = report["recommendations"]
    assert (recall["tasks"], recall["length"]) == (["recall"], 1100)
    assert questions["length"] == report["runs"][0]["questions"]["lengths"][0]["length"]
    assert (questions["tasks"], questions["rope"], questions["recall"]["value"]) == (["questions"], "dual_chunk", 1)


def test_questions_accept_mappings(long_model_directory, text):
    questions = [{"answer": "cat", "question": "Who?"}]
    (run,) = evaluate(long_model_directory, text[:50], Plan(tasks="questions"), questions=questions)["runs"]
    assert run["questions"]["lengths"][0]["items"][0].items() >= questions[0].items()


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("It is  NEW york!", "New York.", True),
        ("123", "12", False),
        ("not so", "no", False),
        ("是托尔斯泰写的", "托尔斯泰", True),
        ("C++ is", "c++", True),
        ("12.5", "12", False),
        ("3.12", "12", False),
        ("1,500", "500", False),
        ("1,500", "1", False),
        ("-5", "5", False),
        ("about .5", "5", False),
        ("René", "Ren", False),
        ("O’Brien", "O'Brien", True),
        ("1,000", "1000", True),
        ("1000", "1,000", True),
        ("It is 12. Then", "12", True),
        ("$12.00", "12", True),
        ("\u22125", "-5", True),
        ("pages 10-12, 14", "12", True),
        ("是1805年", "1805", True),
    ],
)
def test_answer_matching(completion, answer, expected):
    assert contains_answer(completion, answer) == expected


def test_special_token_strings_stay_text():
    corpus = Corpus(tiny.tokenizer(), "a <eos> b")
    assert len(corpus.ids) == 9 and corpus.encode("<eos>").tolist() == [1]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_questions_are_independent_of_format(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    assert read_questions(tmp_path / name) == QUESTIONS


@pytest.mark.parametrize(
    ("option", "name", "content", "message"),
    [
        ("--questions", "q.jsonl", '\n{"question": "a"}', "q.jsonl, line 2: the field 'answer' is missing"),
        ("--questions", "q.jsonl", '{"question": "a", "answer": ["b"]}', "line 1: the field 'answer' is ['b']"),
        ("--questions", "q.csv", "a,b\n", "q.csv, line 1: the header is"),
        ("--questions", "q.csv", 'question,answer\n"a\nb",c\nd, e,f', "q.csv, line 4: 3 fields"),
        ("--questions", "q.csv", 'question,answer\n"a,b\nc,d', "q.csv, line 2: invalid CSV"),
        ("--questions", "q.csv", "question,answer\n", "contains no questions"),
        ("--text", "t.jsonl", '{"text": "a"}\n\n{"text": "b', "t.jsonl, line 3: invalid JSON"),
        ("--text", "t.jsonl", '{"body": "a"}', 't.jsonl, line 1: no "text" string'),
        ("--text", "t.json", '[{"text": "a"}]', "line 1: the value is not a JSON object"),
        ("--text", "t.txt", "A short text for the recall task.", "needs about"),
        ("--lengths", "0x", None, "positive multiple"),
        ("--weights", "3", None, "weights must be 16, 8 or 4"),
        ("--tasks", "questions", None, "Pass --questions FILE"),
        pytest.param(
            "--weights",
            "4",
            None,
            "bitsandbytes",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("bitsandbytes")), reason="installed"),
        ),
    ],
)
def test_invalid_input_is_located_before_weights_load(
    tmp_path, capsys, monkeypatch, long_model_directory, text, option, name, content, message
):
    monkeypatch.setattr(Candidate, "load", lambda _: pytest.fail("loaded weights"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(text)
    if content:
        (tmp_path / name).write_text(content)
    status, out, err = run_eval_command(capsys, long_model_directory, "--text", "book.txt", option, name)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err

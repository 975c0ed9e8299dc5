"""Resuming Trainer runs that earlier releases saved."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.training import saved_runs
from tests.training.runs import get_log_history

TESTS = Path(__file__).parents[1]
RUNS = sorted(str(path.relative_to(TESTS)) for path in TESTS.glob("format*/*-run"))


@pytest.mark.parametrize("path", RUNS)
def test_resumed_run_reproduces_losses(path, tmp_path, monkeypatch):
    monkeypatch.chdir((TESTS / path).parent)
    name, steps = Path(path).name, []
    run = saved_runs.create_trainer(name, tmp_path)
    run.model.register_forward_hook(lambda *_: steps.append(run.state.global_step))
    run.train(resume_from_checkpoint=name)
    assert steps == list(range(saved_runs.SAVED_STEP, saved_runs.STEPS))
    assert get_log_history(run) == pytest.approx(json.loads(Path(name, "losses.json").read_text()), rel=1e-5)

    # The new checkpoint stores the original settings, so a second resume uses them too.
    second_run = saved_runs.create_trainer(name, tmp_path)
    second_run.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{saved_runs.STEPS}"))
    assert torch.equal(*(tiny.logits(each.model.eval(), torch.arange(48)[None] % 16) for each in (second_run, run)))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("full-run", {"drift": 0.1}), ("lora-run", {"drift": 0.1}), ("yarn-run", {"per_request": True})],
)
def test_resume_rejects_conflicting_override(name, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / "format1")
    monkeypatch.setitem(saved_runs.RUNS, name, saved_runs.RUNS[name] | overrides)
    with pytest.raises(ValueError, match="Resume with the same rope_scaling"):
        saved_runs.create_trainer(name, tmp_path).train(resume_from_checkpoint=name)


def test_checkpoint_without_config_uses_format_2_defaults(tmp_path, monkeypatch):
    """Sharded Trainer checkpoints had no config before format 3."""
    monkeypatch.chdir(TESTS / "format2")
    name = "dual_chunk-run"
    shutil.copytree(name, tmp_path / name, ignore=shutil.ignore_patterns("config.json"))
    run = saved_runs.create_trainer(name, tmp_path)
    run.train(resume_from_checkpoint=str(tmp_path / name))
    assert get_log_history(run) == pytest.approx(json.loads(Path(name, "losses.json").read_text()), rel=1e-5)

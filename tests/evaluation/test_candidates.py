import json
import shutil
from pathlib import Path

import pytest

from hf_rope_ext.evaluation.models import Candidate
from hf_rope_ext.evaluation.plan import Plan
from tests import tiny


def test_plan_accepts_single_length():
    assert (Plan("2x").lengths, Plan(2048).lengths) == (("2x",), (2048,))


def test_label_shows_inherited_yarn_base(tmp_path):
    tiny.load("llama", {"rope_type": "yarn-1M", "factor": 2}).save_pretrained(tmp_path)
    labels = [Candidate(str(tmp_path), rope, "cpu", "auto").label for rope in ("stock", "jordan")]
    assert labels == ["yarn-1M", 'jordan base_rope_type="yarn-1M"']


def test_memory_check_counts_dequantized_weights(tmp_path, monkeypatch, model_directory):
    config_path = Path(shutil.copy(Path(model_directory, "config.json"), tmp_path))
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"quantization_config": quantization}))
    candidate = Candidate(str(tmp_path), "stock", "cpu", "auto")
    stored_bytes = candidate.description.memory(64).total
    monkeypatch.setattr("hf_rope_ext.evaluation.models.get_max_memory", lambda: {"cpu": stored_bytes})
    assert candidate.weight_bytes == Candidate(model_directory, "stock", "cpu", "auto").weight_bytes
    with pytest.raises(MemoryError):
        candidate.check_fits(64)

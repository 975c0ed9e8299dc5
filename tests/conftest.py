import gc
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def freeze_gc():
    """accelerate runs gc for every shard and run, and scanning all imported objects takes a second."""
    gc.collect()
    gc.freeze()


def pytest_configure():
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture
def source(tmp_path):
    """A writable copy of an upstream checkpoint."""
    return Path(shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source"))


@pytest.fixture(autouse=True)
def reset_accelerate_state():
    """Trainer leaves its precision and compiler in the environment and in accelerate's shared state."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)

import random
import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def text():
    rng = random.Random(0)
    words = "a cat saw the old dog run far from home".split()  # noqa: SIM905
    return " ".join(" ".join(rng.choices(words, k=4)).capitalize() + "." for _ in range(200))


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """An upstream checkpoint with a tokenizer."""
    directory = shutil.copytree(tiny.checkpoint("llama"), tmp_path_factory.mktemp("models") / "llama")
    tiny.tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def long_model_directory(tmp_path_factory):
    """A checkpoint with a native length of 1,024, which is long enough for the recall task."""
    directory = tmp_path_factory.mktemp("models") / "long"
    tiny.load("llama", max_position_embeddings=1024).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return str(directory)

"""Triton selects the interpreter or the compiler at import, so each runs in its own process."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.triton import compiler, interpreter


def _start_worker(initializer):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs the triton extra")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="package")
def run_interpreted():
    """Calls a function in a process that runs the kernels under the interpreter."""
    yield from _start_worker(interpreter.initialize_process)


@pytest.fixture(scope="package")
def run_compiled():
    """Calls a function of `compiler` in a process without the interpreter."""
    yield from _start_worker(compiler.initialize_process)

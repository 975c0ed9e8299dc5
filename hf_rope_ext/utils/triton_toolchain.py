"""Checks that Triton can build its C kernel launchers."""

import tempfile
from pathlib import Path

import triton
from torch.torch_version import TorchVersion
from triton.backends.nvidia import driver as nvidia
from triton.runtime import build


def check_toolchain() -> None:
    """Raise the error of a first launch without launching: the caller may be tracing or capturing a CUDA graph."""
    if TorchVersion(triton.__version__) < "3.6":
        raise ImportError(f"Triton {triton.__version__} is installed, but 3.6 or later is required")
    triton.runtime.driver.active.get_current_target()  # builds the driver's module, unless it is in Triton's cache
    # Triton 3.6 also builds a launcher per kernel signature, so a cached driver does not prove that the compiler works.
    if hasattr(nvidia, "make_launcher"):
        with tempfile.TemporaryDirectory() as build_directory:
            source = Path(build_directory, "probe.c")
            source.write_text("#include <Python.h>\n")
            build._build("probe", str(source), build_directory, [], [], [], [])

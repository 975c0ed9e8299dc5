"""Selection between the Triton kernels and the portable code."""

import functools
import os
import warnings

import torch

KERNELS_VARIABLE = "HF_ROPE_EXT_KERNELS"
# Triton's interpreter multiplies the bits of bf16 as integers.
INTERPRETED_DTYPES = {torch.float32, torch.float16}


def use_triton(x: torch.Tensor) -> bool:
    """Whether the Triton kernels can run on `x` and the user has not disabled them."""
    backend = os.environ.get(KERNELS_VARIABLE)
    if backend == "portable":
        return False
    if backend and backend != "triton":
        raise ValueError(f"{KERNELS_VARIABLE}={backend!r} is invalid. Set it to 'triton' or 'portable', or unset it.")
    interpreted = backend and x.is_cpu and x.dtype in INTERPRETED_DTYPES and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or (x.is_cuda and _can_run_triton(x.device, bool(backend)))):
        return False
    try:
        from hf_rope_ext.utils.triton_launch import supports_tensor
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise ModuleNotFoundError(
            f"{KERNELS_VARIABLE}=triton needs Triton. Install the extra with `pip install '.[triton]'` in a clone, "
            f"or unset {KERNELS_VARIABLE}.",
            name="triton",
        ) from error
    return supports_tensor(x)


@torch.compiler.assume_constant_result
def _can_run_triton(device: torch.device, is_forced: bool) -> bool:
    """With `is_forced` the toolchain check is skipped, so that a broken Triton raises its own error at launch."""
    return _is_supported_gpu(device) and (is_forced or _has_working_toolchain())


@functools.cache
def _is_supported_gpu(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def _has_working_toolchain() -> bool:
    try:
        from hf_rope_ext.utils.triton_toolchain import check_toolchain

        check_toolchain()
    except Exception as error:  # Triton reports a missing library with an assertion, and a failed build in other ways
        warnings.warn(
            f"hf-rope-ext is using its portable code, which is several times slower on a GPU, because Triton cannot "
            f"run here ({type(error).__name__}: {error}). The kernels need Triton 3.6 or later, a C compiler and "
            f"Python's headers. Set {KERNELS_VARIABLE}=portable to silence this.",
            stacklevel=1,
        )
        return False
    return True

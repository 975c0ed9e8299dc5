"""Every kernel compiles for real GPUs and fits their limits, at a million tokens.

The tensors are on the meta device and have no values, so this also shows that there is no device-to-host sync.
"""

import os

import pytest
import torch

from tests.triton import compiler

COMPILE_ALL = os.environ.get("HF_ROPE_EXT_COMPILE_ALL") == "1"
# (head size, rotary dims): the common ones, and the largest shared-memory footprint for each set of tiles.
HEAD_SHAPES = [
    (64, 64),
    (128, 0),
    (128, 64),
    (128, 128),
    (192, 64),
    (192, 128),
    (256, 0),
    (256, 64),
    (256, 192),
    (256, 256),
]


def assert_within_gpu_limits(launches, capability):
    for launch in launches:
        assert launch.shared_memory <= compiler.GPU_LIMITS[capability][1], launch.name
        assert launch.tensor_memory <= 512, launch.name
        assert 0 < launch.grid[0] < 2**31, launch.name
        assert all(0 < size < 2**16 for size in launch.grid[1:]), launch.name


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_fit_gpu_limits_at_27b_shapes(run_compiled, capability):
    launches = [
        *run_compiled(compiler.compile_rotation, capability, torch.bfloat16),
        *run_compiled(compiler.compile_attention, capability, torch.bfloat16, ordered=capability == 80),
        *run_compiled(compiler.compile_attention, capability, torch.bfloat16, queries=1, ordered=True, backward=False),
    ]
    assert_within_gpu_limits(launches, capability)
    attention_kernels = {"attention_forward_kernel", "query_grad_kernel", "key_value_grad_kernel"}
    other_kernels = {"rotate_kernel", "invert_key_indices_kernel", "merge_splits_kernel"}
    assert {launch.name for launch in launches} == attention_kernels | other_kernels
    assert all("mma" in launch.ptx for launch in launches if launch.name in attention_kernels)


@pytest.mark.parametrize(
    ("capability", "padding", "use_tma"), [(90, 0, True), (90, 1, False), (80, 0, False), (100, 0, False)]
)
def test_tma_requires_hopper_and_aligned_keys(run_compiled, capability, padding, use_tma):
    settings = {"ordered": capability == 80, "backward": False, "padding": padding}
    launches = run_compiled(compiler.compile_attention, capability, torch.bfloat16, **settings)
    assert_within_gpu_limits(launches, capability)
    assert ("cp.async.bulk.tensor" in launches[-1].ptx) == use_tma


def test_fp32_does_not_use_tensor_cores(run_compiled):
    launches = run_compiled(compiler.compile_attention, 90, torch.float32, dim=16, rotary=16)
    assert_within_gpu_limits(launches, 90)
    assert not any("tf32" in launch.ptx or "mma." in launch.ptx for launch in launches)


if COMPILE_ALL:

    @pytest.mark.parametrize("capability", compiler.GPU_LIMITS)
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
    @pytest.mark.parametrize(("dim", "rotary"), HEAD_SHAPES)
    def test_every_tile_config_fits_gpu_limits(run_compiled, capability, dtype, dim, rotary):
        settings = capability, dtype, dim, rotary
        assert_within_gpu_limits(run_compiled(compiler.compile_attention, *settings, ordered=True), capability)
        assert_within_gpu_limits(
            run_compiled(compiler.compile_attention, *settings, 1, ordered=True, backward=False), capability
        )

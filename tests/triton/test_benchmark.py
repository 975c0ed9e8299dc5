import pytest

from benchmarks import host


def run_kernel_benchmark():
    from benchmarks import kernels

    return kernels.run_benchmarks(kernels.DRY_RUN)


def test_kernel_benchmark_runs_every_variant(run_interpreted):
    results = run_interpreted(run_kernel_benchmark)["results"]
    assert len(results) == 8
    for result in results:
        assert all(variant["ms"] > 0 for name, variant in result["arms"].items() if name not in ("liger", "cuDNN"))


def test_model_benchmark_runs_every_workload():
    from benchmarks import model

    results = model.run_benchmarks(model.DRY_RUN, ["stock", "jordan"], list(model.WORKLOADS))["results"]
    assert [len(variants) for variants in results.values()] == [2] * len(model.WORKLOADS)
    assert all(variant["ms"] > 0 for variants in results.values() for variant in variants.values())


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("family", host.FAMILIES)
def test_decode_step_adds_few_ops_to_upstream_layer(family, padding):
    """Appending in place takes more ops than the upstream copy, and the kernels allocate buffers for KV splits."""
    pytest.importorskip("triton")
    # Without padding, use the count in docs/results/cpu.md: attention in Transformers 5.17 takes one op fewer.
    published_ops = {"qwen3_5_text": 76, "qwen3": 60, "llama": 44}[family]
    upstream_ops = host.DecodeProbe(family, "stock", "portable", padding).count_ops() if padding else published_ops
    for variant, kernel_backend, extra_ops in (
        ("yarn-1M", "triton", 10),
        ("jordan", "triton", 15),
        ("yarn-1M", "portable", 7),
    ):
        assert host.DecodeProbe(family, variant, kernel_backend, padding).count_ops() <= upstream_ops + extra_ops, (
            variant,
            kernel_backend,
        )

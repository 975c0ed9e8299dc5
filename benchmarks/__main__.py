"""Prints the speed tables: `python -m benchmarks [GROUP...]`. Uses CUDA if it is available."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks import host, workloads
from benchmarks.measure import DEVICE, get_machine_info, measure_interleaved

HEADER = "| workload | dtype | variant | ms | spread (runs) | peak MiB | GB/s | speed-up over the first variant |"
GROUP_NAMES = [*workloads.GROUPS, "host"]


def measure_copy_bandwidth() -> float:
    """Returns the GB/s, read plus written, of a copy into memory that is already mapped."""
    source, target = torch.ones(2, 1 << 26, device=DEVICE)
    return 2 * source.nbytes / measure_interleaved({"copy": lambda: target.copy_(source)}, 1)["copy"]["ms"] / 1e6


def format_rows(workload: workloads.Workload, dtype: str, variants: dict[str, dict[str, float]]) -> list[str]:
    lines, baseline = [], next(iter(variants))
    for variant, result in variants.items():
        cells = [
            *((workload.name, dtype) if variant == baseline else ("", "")),
            variant,
            f"{result['ms']:,.{3 if result['ms'] < 1 else 1}f}",
            f"{result['spread']:.0%} ({result['runs']})" if result["runs"] > 1 else "(1)",
            f"{result['peak_mib']:,.0f}",
            f"{workload.bytes_moved / result['ms'] / 1e6:.1f}" if workload.bytes_moved else "",
            "" if variant == baseline else f"{variants[baseline]['ms'] / result['ms']:.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def format_target_checks(
    workload: workloads.Workload, dtype: str, variants: dict[str, dict[str, float]]
) -> Iterator[str]:
    for (variant, baseline), min_speedup in workload.targets.items():
        if variant in variants:
            ratio = variants[baseline]["ms"] / variants[variant]["ms"]
            verdict = "met" if ratio >= min_speedup else "MISSED"
            yield f"{workload.name}, {dtype}, {variant}: {ratio:.2f}× {baseline}, target {min_speedup:.2f}: {verdict}"
    for (variant, baseline), max_fraction in workload.memory_targets.items():
        fraction = variants[variant]["peak_mib"] / variants[baseline]["peak_mib"]
        verdict = "met" if fraction <= max_fraction else "MISSED"
        summary = f"{fraction:.3f} of {baseline}'s peak, target {max_fraction:.2f}: {verdict}"
        yield f"{workload.name}, {dtype}, {variant}: {summary}"


def main(
    groups: Annotated[list[str] | None, typer.Argument(help=f"{', '.join(GROUP_NAMES)}. Default: all.")] = None,
    seconds: Annotated[float, typer.Option(help="Timing budget per workload, after one warm-up call.")] = 6,
    out: Annotated[Path | None, typer.Option(help="Also write the results to this JSON file.")] = None,
    cpu_time: Annotated[bool, typer.Option(help="Measure CPU time, for one thread on a shared machine.")] = False,
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if unknown := set(groups or ()) - set(GROUP_NAMES):
        raise typer.BadParameter(f"Unknown group: {', '.join(unknown)}. Choose from {', '.join(GROUP_NAMES)}.")
    report: dict[str, Any] = {
        "machine": get_machine_info() | {"copy_gb_per_s": round(measure_copy_bandwidth(), 1)},
        "results": [],
    }
    print(", ".join(f"{key}: {value}" for key, value in report["machine"].items()), end="\n\n")
    if "host" in (groups or GROUP_NAMES):
        print(*host.measure_tables(), sep="\n", end="\n\n")
    timed_groups = [workloads.GROUPS[name] for name in groups or GROUP_NAMES if name != "host"]
    if timed_groups:
        print(HEADER, "|---" * HEADER.count(" |") + "|", sep="\n")
    target_checks: list[str] = []
    clock = time.process_time if cpu_time else time.perf_counter
    for group in timed_groups:
        for dtype in group.dtypes:
            for workload in group.build_workloads(dtype):
                variants = measure_interleaved(workload.variants, seconds, clock)
                name = "fp32" if dtype == torch.float32 else "bf16"
                print(*format_rows(workload, name, variants), sep="\n", flush=True)
                target_checks += format_target_checks(workload, name, variants)
                report["results"].append({"work": workload.name, "dtype": name, "arms": variants})
                if out:
                    out.write_text(json.dumps(report, indent=1))
    print("", *target_checks, sep="\n")


typer.run(main)

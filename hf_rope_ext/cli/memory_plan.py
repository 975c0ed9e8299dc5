"""Prints the report of `inspect --memory`."""

from collections.abc import Mapping
from typing import Any

from hf_rope_ext.cli.reports import print_table
from hf_rope_ext.inspection.memory_budget import AS_SAVED, RESERVED_FRACTION

_GIB = 1 << 30


def print_memory_plan(report: Mapping[str, Any]) -> None:
    choices, best = report["choices"], report["best"]
    device_prefix = f"{report['cards']} × " * (report["cards"] > 1)
    print(
        f"The longest text in {device_prefix}{report['card_bytes'] / _GIB:g} GiB, "
        f"of which {RESERVED_FRACTION:.0%} is kept back. In tokens, by arithmetic:"
    )
    rows: dict[str, list[str]] = {}
    for entry in choices:
        row = rows.setdefault(entry["weights"], [entry["weights"], f"{entry['weight_bytes'] / _GIB:,.1f}"])
        row.append(f"{entry['longest']:,}" if entry["longest"] else "none")
    print_table(("weights", "GiB", *dict.fromkeys(f"cache {entry['cache']}" for entry in choices)), rows.values())
    if best is None:
        print("No sequence length fits. Use more memory, or a smaller model.")
    else:
        _print_best_option(best, report["wanted"])
    for note in report["notes"]:
        print(f"\n{note}")


def _print_best_option(best: Mapping[str, Any], target_length: int) -> None:
    weights, cache, working = (f"{entry / _GIB:,.1f}" for entry in best["need"].values())
    if best["tokens"] < target_length:
        print(f"No option fits {target_length:,} tokens. This one fits the longest sequence.")
    precision = "as saved" if best["weights"] == AS_SAVED else f"in {best['weights']}"
    print(f"For {best['tokens']:,} tokens: weights {precision} and a cache of {best['cache']} bits for keys/values.")
    print(f"That takes {weights} GiB of weights + {cache} of KV cache + {working} of working memory.")
    if len(devices := best["devices"]) > 1:
        for index, device in enumerate(devices):
            print(f"  GPU {index}: {device['layers']} layers, {device['bytes'] / _GIB:,.1f} GiB")
    print(f"\n{best['code']}")

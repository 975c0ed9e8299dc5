"""Checks the H100 tables of docs/results/experiments.md against the raw results."""

import csv
import json
import re
from pathlib import Path
from statistics import fmean

import pytest

RESULTS = Path(__file__).parents[2] / "docs/results"
RAW = RESULTS / "experiments/h100"


def read_records(name):
    return [json.loads(line) for line in (RAW / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def parse_table(header):
    """Returns the cells of each row of the table whose header starts with `header`."""
    rows = (RESULTS / "experiments.md").read_text(encoding="utf-8").split(f"\n| {header}")[1].split("\n\n")[0]
    return [[cell.strip(" *`") for cell in row.split("|")[1:-1]] for row in rows.splitlines()[2:]]


def assert_rounded(cells, values):
    for cell, value in zip(cells, values, strict=True):
        digits = cell.rstrip("%").replace(",", "")
        step = 10 ** -len(digits.partition(".")[2])
        assert float(digits) == pytest.approx(value * (100 if "%" in cell else 1), abs=0.501 * step), cells


def test_tuning_table_matches_raw_results():
    raw = {record["arm"]: record for record in read_records("tuning")}
    for _, *cells, arm in parse_table("Setting and tuning"):
        short, _, _, long = raw[arm]["perplexity"]
        assert_rounded(cells, [short, long, fmean(raw[arm]["copy at 1x"]), fmean(raw[arm]["copy at 4x"])])


def test_synthetic_table_matches_raw_results():
    with (RAW / "authors-code.csv").open() as file:
        authors_accuracies = [float(row["accuracy"]) for row in csv.DictReader(file) if row["context"] == "8192"]
    arms = "RoPE", "stabilized, γ fixed", "exact, γ fixed", "stabilized"
    plugin_accuracies = [
        [record["accuracy"]["8"] for record in read_records("synthetic") if record["arm"] == arm] for arm in arms
    ]
    for (_, cell, _), seeds in zip(parse_table("Encoding"), [*plugin_accuracies, authors_accuracies], strict=True):
        assert_rounded(re.findall(r"[\d.]+", cell), [fmean(seeds), min(seeds), max(seeds)])

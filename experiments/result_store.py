"""Stores an experiment's results as one JSON line per finished run, so that an interrupted experiment can resume."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from benchmarks.measure import get_machine_info

Record = dict[str, Any]
# The keys that identify a run. Its other keys are its settings.
_IDENTITY_KEYS = ("arm", "seed", "task", "part", "frequency")


def read_records(path: Path) -> list[Record]:
    records: list[Record] = []
    for line_number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if line.strip():
            try:
                records.append(json.loads(line))
                itemgetter("run", "result", "setup", "cpu_seconds")(records[-1])
            except (ValueError, KeyError, TypeError):
                raise ValueError(
                    f"Line {line_number} of {path} is not a valid run record. Delete the line to repeat that run."
                ) from None
            if any(earlier["run"] == records[-1]["run"] for earlier in records[:-1]):
                raise ValueError(f"Line {line_number} of {path} duplicates an earlier run. Delete the line.")
    return records


def group_by_arm(records: Iterable[Record], **filters: object) -> dict[str, list[Record]]:
    """Groups the records whose run matches `filters` by arm name, sorted by seed."""
    arms: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record["run"].get("seed", 0)):
        if filters.items() <= record["run"].items():
            arms.setdefault(record["run"]["arm"], []).append(record)
    return arms


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class ResultStore:
    """A result file whose runs all share `setup`. Processes can share a store: each run executes in only one."""

    def __init__(self, output_directory: Path, name: str, setup: Record) -> None:
        self.path, self.work_directory = output_directory / f"{name}.jsonl", output_directory / "work" / name
        self.setup = _round_trip_json(setup)
        self._load_records()
        self.work_directory.mkdir(parents=True, exist_ok=True)

    def run_missing(self, runs: Iterable[Record], measure: Callable[..., Record]) -> list[Record]:
        """Returns the record of each of `runs`, calling `measure(**run)` for those not yet stored."""
        runs = list(runs)
        for timeout in 0, -1:  # first skip the runs that another process has locked, then wait for them
            for run in runs:
                try:
                    lock = FileLock(self.work_directory / f"{hash_text(json.dumps(run))[:16]}.lock").acquire(timeout)
                except Timeout:
                    continue
                with lock:
                    if self._find_record(run) is None:
                        self._run_and_append(run, measure)
        return [record for run in runs if (record := self._find_record(run))]

    def ensure_checkpoint(self, name: str, recreate: Callable[[], object]) -> Path:
        """Returns an earlier run's checkpoint directory. Calls `recreate` if it is missing, as in a fresh clone."""
        with FileLock(self.work_directory / f"{name}.lock"):
            if not any((self.work_directory / name).glob("*.safetensors")):
                recreate()
        return self.work_directory / name

    def _find_record(self, run: Record) -> Record | None:
        for record in self._load_records():
            if record["run"] == _round_trip_json(run):
                return record
            if all(record["run"].get(key) == run.get(key) for key in _IDENTITY_KEYS):
                raise ValueError(f"{self.path} has {record['run']}, which conflicts with {run}. Use another --out.")
        return None

    def _load_records(self) -> list[Record]:
        records = read_records(self.path)
        for record in records:
            stored = record["setup"]
            keys = sorted((stored | self.setup).keys() - {"seeds"})  # more seeds add runs, and change none
            if changed := [key for key in keys if stored.get(key) != self.setup.get(key)]:
                raise ValueError(f"{self.path} has runs with a different {', '.join(changed)}. Use another --out.")
        return records

    def _run_and_append(self, run: Record, measure: Callable[..., Record]) -> None:
        print(f"{self.path.stem}: {json.dumps(run, ensure_ascii=False)}", file=sys.stderr, flush=True)
        started, cpu_started = time.perf_counter(), time.process_time()
        record = {"run": run, "result": measure(**run), "setup": self.setup}
        record |= {"seconds": round(time.perf_counter() - started, 1)}
        record |= {"cpu_seconds": round(time.process_time() - cpu_started, 1)}
        record |= {"machine": get_machine_info() | {"hf-rope-ext": version("hf-rope-ext")}}
        with FileLock(self.work_directory / "ledger.lock"):
            # Replace the file atomically, so that a killed process cannot leave a partial line.
            temporary_path = self.work_directory / "draft.jsonl"
            lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in [*self._load_records(), record])
            temporary_path.write_text("".join(lines), encoding="utf-8")
            temporary_path.replace(self.path)


def _round_trip_json(value: Record) -> Record:
    return json.loads(json.dumps(value))

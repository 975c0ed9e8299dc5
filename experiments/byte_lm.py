"""The paper's byte-level language model, and a search for a Jordan setting that beats RoPE + ALiBi at length.

The text has training, validation and test splits. The search uses the validation split only, with separate seeds.
"""

import functools
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F

from experiments.arms import Arm, ModelShape, build_model, get_trained_arms
from experiments.result_store import Record, ResultStore, group_by_arm, hash_text
from experiments.training import TrainingBudget, sample_windows, train

LENGTH_RATIO = 8
BASELINE = "RoPE + ALiBi"
STANDARD_SLOPES = (f"{BASELINE}, slopes / 8", "Jordan + ALiBi, slopes / 8")
"""At the `cpu` profile's length, these arms have the slopes of the package's `alibi` setting."""
_SEARCH_SEED_OFFSET = 100  # disjoint from the test seeds


@dataclass(frozen=True)
class Profile:
    shape: ModelShape
    budget: TrainingBudget
    seeds: int = 3
    search_seeds: int = 1
    windows: int = 120
    """Maximum number of windows scored in each of the validation and test splits."""


PROFILES = {
    "cpu": Profile(ModelShape(96, heads=3, layers=2), TrainingBudget(128, steps=1000, batch=4, rate=3e-3)),
    "paper": Profile(
        ModelShape(384, heads=6, layers=6), TrainingBudget(1024, steps=1000, batch=4, rate=3e-4), search_seeds=3
    ),
}


def get_final_arms(length: int) -> dict[str, Arm]:
    arms = get_trained_arms(length)
    return arms | {
        "damped RoPE, γ free": arms["damped RoPE"].with_rope(learn=["gamma"]),
        "Jordan + ALiBi": arms["defaults, γ free"].with_rope(alibi=True),
    }


def get_search_arms(length: int) -> dict[str, Arm]:
    """Returns the baselines, and single-setting changes to the defaults with γ free, without and with ALiBi."""
    arms = get_final_arms(length)
    baseline, default, with_alibi = arms[BASELINE], arms["defaults, γ free"], arms["Jordan + ALiBi"]
    return {
        BASELINE: baseline,
        f"{BASELINE}, slopes / 8": replace(baseline, slopes=baseline.slopes / 8),
        f"{BASELINE}, slopes × 2": replace(baseline, slopes=baseline.slopes * 2),
        "defaults, γ free": default,
        "tied": default.with_rope(tie_frequencies=True),
        "L / 8": replace(default.with_rope(length_scale=length / 8), jordan_rate=1 / 8),  # the learning scale is 32/L
        "L × 8": replace(default.with_rope(length_scale=length * 8), jordan_rate=8),
        "learning scale / 8": replace(default, jordan_rate=1 / 8),
        "learning scale × 8": replace(default, jordan_rate=8),
        "no shear": default.with_rope(learn=["gamma"]),
        "γ from 4/L": default.with_rope(gamma=4 / length),
        "Jordan + ALiBi": with_alibi,
        "Jordan + ALiBi, no shear": with_alibi.with_rope(learn=["gamma"]),
        "Jordan + ALiBi, slopes / 8": replace(with_alibi, slopes=with_alibi.slopes / 8),
        "Jordan + ALiBi, slopes × 2": replace(with_alibi, slopes=with_alibi.slopes * 2),
        "scaled-exact + ALiBi": arms["scaled-exact"].with_rope(alibi=True, learn=["gamma", "eta"]),
    }


def get_extrapolation_loss(record: Record) -> float:
    """Returns the mean loss past the training length."""
    return fmean(record["result"]["loss"][1:])


def select_best_arms(search_records: list[Record]) -> tuple[str, str]:
    """Returns the names of the best RoPE + ALiBi arm and the best Jordan arm on the validation split."""
    arms = group_by_arm(search_records, part="validation")
    ranked = sorted(arms, key=lambda arm: fmean(map(get_extrapolation_loss, arms[arm])))
    baseline, jordan = (
        next((arm for arm in ranked if arm.startswith(BASELINE) == is_baseline), "") for is_baseline in (True, False)
    )
    return baseline, jordan


@torch.no_grad()
def compute_segment_losses(model: Any, sequences: torch.Tensor) -> list[float]:
    """Returns the mean loss, in nats per byte, of each segment of one training length."""
    token_losses = [
        F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for ids in sequences.to(model.device)
    ]
    segment_losses = torch.stack(token_losses).view(len(sequences), LENGTH_RATIO, -1).mean((0, 2))
    return [round(loss, 5) for loss in segment_losses.tolist()]


def run_experiment(profile: Profile, output_directory: Path, name: str, text: str) -> Path:
    budget, data = profile.budget, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()
    window_length, split_length = LENGTH_RATIO * budget.length + 1, len(data) // 10
    if split_length < window_length:
        raise ValueError(
            f"--text has {len(data):,} bytes, but {10 * window_length:,} are required. Pass a longer text."
        )
    store = ResultStore(output_directory, name, asdict(profile) | {"text": hash_text(text)})
    training_data = data[: -2 * split_length]
    splits = {"validation": data[-2 * split_length : -split_length], "test": data[-split_length:]}

    def measure_run(arms: dict[str, Arm], arm: str, seed: int, part: str, **_: object) -> Record:
        model = build_model(arms[arm], profile.shape, 256, seed)
        samples = sample_windows(training_data, budget.length, budget.samples, seed)
        result = train(model, samples, budget, seed, arms[arm].jordan_rate)
        sequences = splits[part].unfold(0, window_length, window_length)[: profile.windows]
        return result | {"loss": compute_segment_losses(model, sequences)}

    def run_arms(arms: dict[str, Arm], seeds: range, part: str) -> list[Record]:
        runs = ({"arm": arm, "seed": seed, "part": part, **arms[arm].settings} for seed in seeds for arm in arms)
        return store.run_missing(runs, functools.partial(measure_run, arms))

    candidates = get_search_arms(budget.length)
    search_records = run_arms(
        candidates, range(_SEARCH_SEED_OFFSET, _SEARCH_SEED_OFFSET + profile.search_seeds), "validation"
    )
    selected_arms = {name: candidates[name] for name in (*select_best_arms(search_records), *STANDARD_SLOPES)}
    run_arms(get_final_arms(budget.length) | selected_arms, range(profile.seeds), "test")
    return store.path

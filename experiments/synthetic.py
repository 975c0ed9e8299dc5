"""The paper's distance-modulated language model: random bits, then a query whose answer is the sign of Σ ±K(d)."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from experiments.arms import THETA, Arm, ModelShape, build_model, get_trained_arms
from experiments.result_store import Record, ResultStore
from experiments.training import IGNORE_INDEX, TrainingBudget, train

QUERY_TOKEN = 2
OMEGA = THETA ** (-6 / 32)
RATIOS = (1, 2, 4, 8)
_TEST_SEED_OFFSET = 1_000_000  # disjoint from the training seeds
_EVAL_BATCH_TOKENS = 1 << 13


@dataclass(frozen=True)
class Profile:
    shape: ModelShape
    budget: TrainingBudget
    seeds: int = 3
    samples: int = 512


PROFILES = {
    "cpu": Profile(ModelShape(64, heads=2, layers=2), TrainingBudget(128, steps=600, batch=24, rate=2e-3)),
    "paper": Profile(ModelShape(128, heads=4, layers=3), TrainingBudget(1024, steps=1200, batch=24, rate=5e-4)),
}


def get_synthetic_arms(length: int) -> dict[str, Arm]:
    """Adds an arm with smaller ALiBi slopes, because the task depends on large relative distances."""
    arms = get_trained_arms(length)
    alibi = arms["RoPE + ALiBi"]
    return arms | {"RoPE + ALiBi, slopes / 8": replace(alibi, slopes=alibi.slopes / 8)}


def generate_sequences(count: int, length: int, seed: int) -> torch.Tensor:
    """Returns (count, length + 1) token ids: bits, the query as token `length`, and the answer. K(d) ∝ d·cos ωd."""
    bits = torch.randint(2, (count, length - 1), generator=torch.Generator().manual_seed(seed))
    distance = torch.arange(length - 1, 0, -1, dtype=torch.float64)
    answers = (2.0 * bits - 1).double() @ (distance * torch.cos(OMEGA * distance)) > 0
    return torch.cat([bits, torch.full((count, 1), QUERY_TOKEN), answers[:, None].long()], 1)


@torch.no_grad()
def count_correct(model: Any, input_ids: torch.Tensor) -> int:
    batches = input_ids.to(model.device).split(max(1, _EVAL_BATCH_TOKENS // input_ids.shape[1]))
    predictions = [model(batch[:, :-1], logits_to_keep=1).logits[:, 0, :QUERY_TOKEN].argmax(-1) for batch in batches]
    return int((torch.cat(predictions).cpu() == input_ids[:, -1]).sum())


def run_experiment(profile: Profile, output_directory: Path, name: str) -> Path:
    store, budget = ResultStore(output_directory, name, asdict(profile)), profile.budget
    arms = get_synthetic_arms(budget.length)

    def measure_run(arm: str, seed: int, **_: object) -> Record:
        model = build_model(arms[arm], profile.shape, QUERY_TOKEN + 1, seed)
        input_ids = generate_sequences(budget.samples, budget.length, seed)
        labels = input_ids.clone()
        labels[:, :-1] = IGNORE_INDEX
        result = train(model, torch.utils.data.StackDataset(input_ids=input_ids, labels=labels), budget, seed)
        test_sets = (
            generate_sequences(profile.samples, ratio * budget.length, _TEST_SEED_OFFSET + seed) for ratio in RATIOS
        )
        return result | {
            "right": {
                ratio: count_correct(model, input_ids) for ratio, input_ids in zip(RATIOS, test_sets, strict=True)
            }
        }

    store.run_missing(
        ({"arm": arm, "seed": seed, **arms[arm].settings} for seed in range(profile.seeds) for arm in arms), measure_run
    )
    return store.path

"""Does tuning Jordan on short text degrade a pretrained model on long context? Runs the same LoRA per encoding."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from benchmarks.measure import DEVICE
from experiments.arms import EXACT, STABILIZED, UNBOUNDED
from experiments.result_store import Record, ResultStore, hash_text
from experiments.training import TrainingBudget, sample_windows, train
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.perplexity import token_losses

ARMS: dict[str, dict[str, Any] | None] = {
    "RoPE": None,
    STABILIZED: {"rope_type": STABILIZED},
    EXACT: {"rope_type": EXACT},
    f"{STABILIZED}, no bound": {"rope_type": STABILIZED} | UNBOUNDED,
    f"{EXACT}, no bound": {"rope_type": EXACT} | UNBOUNDED,
}


@dataclass(frozen=True)
class Profile:
    budget: TrainingBudget
    seeds: int
    windows: int
    stops: tuple[int, ...]
    """End position of each scored segment of a test window."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


PROFILES = {
    "cpu": Profile(TrainingBudget(128, steps=80, batch=1, rate=2e-4), seeds=1, windows=3, stops=(2048, 4096, 6144)),
    "full": Profile(
        TrainingBudget(2048, steps=200, batch=2, rate=2e-4), seeds=3, windows=16, stops=(2048, 4096, 6144, 8192)
    ),
}


def run_experiment(profile: Profile, output_directory: Path, name: str, text: str) -> Path:
    """Adapters are tuned on the first four fifths of the text, and tested on windows spread evenly over the rest."""
    store, budget = ResultStore(output_directory, name, asdict(profile) | {"text": hash_text(text)}), profile.budget
    tokenizer, split_index = AutoTokenizer.from_pretrained(profile.model), len(text) * 4 // 5
    training_ids, held_out = Corpus(tokenizer, text[:split_index]).ids, Corpus(tokenizer, text[split_index:]).ids
    if len(held_out) < (required := profile.windows * profile.stops[-1]):
        raise ValueError(
            f"The last fifth of --text has {len(held_out):,} tokens, but {required:,} are required. Pass a longer text."
        )
    test_windows = held_out.unfold(0, profile.stops[-1], len(held_out) // profile.windows)[: profile.windows]

    def measure_run(arm: str, seed: int, rope: dict[str, Any] | None) -> Record:
        options = {"rope_scaling": rope} if rope else {}
        base = AutoModelForCausalLM.from_pretrained(profile.model, dtype=torch.float32, **options).to(DEVICE)
        set_seed(seed)
        target_modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = get_peft_model(
            base, LoraConfig(r=16, lora_alpha=32, target_modules=target_modules, task_type="CAUSAL_LM")
        )
        result = train(model, sample_windows(training_ids, budget.length, budget.samples, seed), budget, seed)
        return result | {"loss": [_compute_segment_losses(model, ids, profile.stops) for ids in test_windows]}

    store.run_missing(
        ({"arm": arm, "seed": seed, "rope": rope} for seed in range(profile.seeds) for arm, rope in ARMS.items()),
        measure_run,
    )
    return store.path


def _compute_segment_losses(model: Any, ids: torch.Tensor, stops: tuple[int, ...]) -> list[float]:
    segments = token_losses(model, ids).tensor_split([stop - 1 for stop in stops[:-1]])  # position 0 has no loss
    return [round(float(segment.mean()), 5) for segment in segments]

"""How far past its training length does a small Qwen3.5 hybrid retrieve a passkey, for each rope type?

Pretrains an upstream model, then loads it with each rope type and tests it untuned or tuned at the same length.
"""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3_5TextConfig, set_seed

from benchmarks.measure import DEVICE
from experiments.arms import EXACT, STABILIZED, UNBOUNDED
from experiments.result_store import Record, ResultStore
from experiments.training import IGNORE_INDEX, TrainingBudget, train
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.haystacks import build_haystacks, get_prompt_vocabulary
from hf_rope_ext.evaluation.plan import PASSKEY, Plan
from hf_rope_ext.evaluation.run import evaluate

# dual_chunk with `thinning` and `temperature` in place of `contrast`: format 2's defaults.
THINNING = {"rope_type": "dual_chunk", "contrast": 0, "sinks": 0, "temperature": 0.05, "thinning": 0.5}
_DEPTHS = 5
_TUNING_SEED_OFFSET, _TEST_SEED_OFFSET = 1_000_000, 2_000_000


@dataclass(frozen=True)
class Profile:
    width: int
    delta_layers: int
    """Number of DeltaNet layers before the single attention layer."""
    pretraining: TrainingBudget
    tuning: TrainingBudget
    samples: int
    """Number of passkeys tested at each length."""
    seeds: int = 3
    ratios: tuple[int, ...] = (1, 2, 4, 8, 16, 32)


PROFILES = {
    "cpu": Profile(
        64, 1, TrainingBudget(64, steps=1000, batch=16, rate=3e-3), TrainingBudget(64, 300, 16, 2e-3), samples=100
    ),
    "full": Profile(
        256, 3, TrainingBudget(1024, steps=4000, batch=32, rate=1e-3), TrainingBudget(1024, 500, 32, 3e-4), samples=200
    ),
}


def get_arms(profile: Profile) -> dict[str, Record]:
    baseline = {"rope_type": "mrope-sectioned"}  # equals upstream RoPE on text
    factor, jordan = profile.ratios[-1], {"length_scale": profile.tuning.length} | UNBOUNDED
    shared_arms = {
        "RoPE": baseline,
        f"yarn-1M, factor {factor}": {"rope_type": "yarn-1M", "factor": factor},
        "dual_chunk": {"rope_type": "dual_chunk"},
    }
    untuned = shared_arms | {"yarn-1M": {"rope_type": "yarn-1M"}, "dual_chunk, thinning": THINNING}
    tuned = shared_arms | {f"{name}, no bound": {"rope_type": name, **jordan} for name in (EXACT, STABILIZED)}
    return {name: {"rope": rope, "tuned": False} for name, rope in untuned.items()} | {
        f"{name}, tuned": {"rope": rope, "tuned": True} for name, rope in tuned.items()
    }


def build_word_tokenizer() -> Any:
    words = sorted(set(re.findall(r"\w+|\S", get_prompt_vocabulary(PASSKEY))))
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<unk>", "a", *words])}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def build_samples(tokenizer: Any, budget: TrainingBudget, seed: int) -> list[dict[str, torch.Tensor]]:
    """Builds the prompts of `hf-rope-ext eval`, with labels on the answer only."""
    plan = Plan([budget.length], [PASSKEY], depths=_DEPTHS, samples=-(-budget.samples // _DEPTHS), seed=seed)
    examples = []
    for haystack in build_haystacks(PASSKEY, Corpus(tokenizer, ""), plan):
        (needle,) = haystack.needles
        ids = torch.cat([haystack.ids, needle.question, needle.answer])
        examples.append(
            {
                "input_ids": ids,
                "labels": ids.masked_fill(torch.arange(len(ids)) < len(ids) - len(needle.answer), IGNORE_INDEX),
            }
        )
    return examples


def build_upstream_model(profile: Profile, vocab_size: int) -> Any:
    """Uses Qwen3.8-27B's layer pattern: DeltaNet, then attention in which a quarter of each head rotates."""
    config = Qwen3_5TextConfig(
        vocab_size=vocab_size,
        hidden_size=profile.width,
        intermediate_size=2 * profile.width,
        num_hidden_layers=profile.delta_layers + 1,
        layer_types=["linear_attention"] * profile.delta_layers + ["full_attention"],
        num_attention_heads=profile.width // 32,
        num_key_value_heads=profile.width // 64,
        head_dim=64,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=profile.width // 32,
        linear_num_value_heads=profile.width // 32,
        initializer_range=(3 * profile.width) ** -0.5,
        max_position_embeddings=profile.pretraining.length,
        rope_parameters={"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    torch.nn.init.normal_(model.model.embed_tokens.weight)  # smaller embeddings keep accuracy near chance for long
    return model.to(DEVICE)


def run_experiment(profile: Profile, output_directory: Path, name: str) -> Path:
    store, tokenizer = ResultStore(output_directory, name, asdict(profile)), build_word_tokenizer()

    def count_correct(model: Any, ratios: tuple[int, ...], seed: int) -> dict[int, int]:
        lengths = [ratio * profile.tuning.length for ratio in ratios]
        plan = Plan(
            lengths, [PASSKEY], depths=_DEPTHS, samples=profile.samples // _DEPTHS, seed=_TEST_SEED_OFFSET + seed
        )
        (report,) = evaluate(model, plan=plan, tokenizer=tokenizer, progress=False)["runs"]
        return {ratio: row["correct"] for ratio, row in zip(ratios, report[PASSKEY]["lengths"], strict=True)}

    def pretrain(arm: str, seed: int) -> Record:
        set_seed(seed)
        model = build_upstream_model(profile, len(tokenizer))
        result = train(model, build_samples(tokenizer, profile.pretraining, seed), profile.pretraining, seed)
        model.save_pretrained(store.work_directory / f"stock-{seed}")
        return result

    def measure_run(arm: str, seed: int, rope: dict[str, Any], tuned: bool) -> Record:
        checkpoint = store.ensure_checkpoint(f"stock-{seed}", lambda: pretrain(arm, seed))
        model = AutoModelForCausalLM.from_pretrained(checkpoint, rope_scaling=rope).to(DEVICE)
        budget = profile.tuning
        result = (
            train(model, build_samples(tokenizer, budget, _TUNING_SEED_OFFSET + seed), budget, seed) if tuned else {}
        )
        result["right"] = count_correct(model, profile.ratios, seed)
        # Control: if DeltaNet alone retrieved the passkey, the result would not depend on the rope type.
        torch.nn.init.zeros_(model.model.layers[-1].self_attn.o_proj.weight)
        return result | {"right_without_attention": count_correct(model, (1,), seed)[1]}

    seeds = range(profile.seeds)
    store.run_missing(({"arm": "pretraining", "seed": seed} for seed in seeds), pretrain)
    store.run_missing(
        ({"arm": arm, "seed": seed} | settings for seed in seeds for arm, settings in get_arms(profile).items()),
        measure_run,
    )
    return store.path

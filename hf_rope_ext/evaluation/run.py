"""`evaluate`: runs the same seeded inputs through a model with each of several rope settings."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from hf_rope_ext.cache.compact import CompactCache
from hf_rope_ext.config.fields import get_rope_parameters, get_settings
from hf_rope_ext.config.layers import get_text_config
from hf_rope_ext.evaluation.corpus import Corpus
from hf_rope_ext.evaluation.cost import measure_cost
from hf_rope_ext.evaluation.coverage import Coverage
from hf_rope_ext.evaluation.lengths import fit_lengths
from hf_rope_ext.evaluation.model_under_test import ALL_LENGTHS, ModelUnderTest
from hf_rope_ext.evaluation.models import Candidate, Rope, format_label, get_type_settings
from hf_rope_ext.evaluation.plan import (
    COPY,
    DEFAULT_LENGTHS,
    DEFAULT_SPARSE_SCORED_TOKENS,
    DEFAULT_WINDOWS,
    DENSE,
    NEEDLES,
    PASSKEY,
    PERPLEXITY,
    QUESTIONS,
    RECALL,
    Plan,
)
from hf_rope_ext.evaluation.question_files import Question, parse_question
from hf_rope_ext.evaluation.questions import QuestionTask
from hf_rope_ext.evaluation.recall import RecallTask
from hf_rope_ext.evaluation.recommendation import create_recommendations
from hf_rope_ext.evaluation.retrieval import RetrievalTask
from hf_rope_ext.evaluation.selection import select_candidates
from hf_rope_ext.evaluation.windows import WindowTasks
from hf_rope_ext.inspection.description import describe
from hf_rope_ext.methods.jordan.parameters import has_learned
from hf_rope_ext.modeling.backends import check_supports_sparse_prefill
from hf_rope_ext.modeling.lookup import get_decoder
from hf_rope_ext.precision import DEFAULT_CACHE_BITS, CacheBits
from hf_rope_ext.settings.names import STOCK
from hf_rope_ext.settings.registry import is_plugin_rope
from hf_rope_ext.sparse_prefill.attention import observe_selections
from hf_rope_ext.sparse_prefill.settings import SPARSE_PREFILL, is_sparse, parse_sparse_settings

Task = WindowTasks | RetrievalTask | RecallTask | QuestionTask

_MAX_QUESTIONS = 10_000


def evaluate(
    model: Any,
    text: str | None = None,
    plan: Plan | None = None,
    *,
    ropes: Sequence[Rope] = (),
    questions: Sequence[tuple[str, str] | Mapping[str, str]] = (),
    caches: Sequence[str | int] = (16,),
    attentions: Sequence[str] = (),
    drop_jordan: bool = False,
    tokenizer: Any = None,
    device: str = "auto",
    dtype: str = "auto",
    weights: int = 16,
    progress: bool = True,
) -> dict[str, Any]:
    """Run `plan` and return a JSON-serializable report. All arguments are validated before weights are loaded.

    Args:
        model: Directory or Hub id of a checkpoint or adapter, or a list of them, each run with all `ropes`;
            or a loaded model, which is evaluated unmodified.
        text: The text content, as returned by `read_text`. Not required if passkey is the only task.
        plan: Tasks, lengths and sample counts. Defaults to `Plan()`.
        ropes: Rope type names or `rope_scaling` dicts; "stock" is the checkpoint's setting. The first is the baseline.
            With recall or questions on one checkpoint that has no plugin type, the default is the stock model within
            the native length and every untuned type beyond it. Otherwise it is "stock".
        questions: (question, answer) pairs about the whole text, as returned by `read_questions`, or mappings with
            those keys. Adds their task.
        caches: KV cache bit widths, such as 16, 8 or "8/4". Every model and rope setting runs with each.
        attentions: "dense", or "sparse_prefill" with optional settings. Every combination above runs with each.
            Defaults to the current implementation for a loaded model, and to dense otherwise.
        drop_jordan: Whether to follow each run of a Jordan type with an ablation at γ = η = 0.
        tokenizer: Defaults to the checkpoint's tokenizer. Required for a loaded model.
        device: "auto" shards the model over all accelerators, or uses the CPU if there is none.
        dtype: "auto" is float32 on the CPU, and the checkpoint's dtype elsewhere.
        weights: Quantizes on load: 8 with torchao, or 4 with bitsandbytes. 16 loads the weights as they are stored.
        progress: Whether to show progress bars on stderr.
    """
    question_pairs = [
        parse_question(entry if isinstance(entry, Mapping) else Question(*entry)._asdict(), f"questions[{index}]")
        for index, entry in enumerate([questions] if isinstance(questions, Mapping) else questions or ())
    ]
    plan = _validate_plan(plan or Plan(), text, question_pairs)
    ropes = [ropes] if isinstance(ropes, str | Mapping) else list(ropes)
    cache_bits = [CacheBits.parse(bits) for bits in ([caches] if isinstance(caches, str | int) else caches or [16])]
    attentions = [attentions] if isinstance(attentions, str) else list(attentions)
    check_candidate = functools.partial(_check_candidate, cache_bits=cache_bits, attentions=attentions)
    candidates: Sequence[Candidate | _LoadedCandidate]
    checkpoints: list[Candidate] = []
    notes: list[str] = []
    if isinstance(model, str | os.PathLike | list | tuple):
        names = [os.fspath(name) for name in (model if isinstance(model, list | tuple) else [model])]
        create_candidate = functools.partial(Candidate, device=device, dtype=dtype, weights=weights)
        if not ropes and len(names) == 1 and {RECALL, QUESTIONS} & set(plan.tasks):
            checkpoints, notes = select_candidates(functools.partial(create_candidate, names[0]), check_candidate)
        else:
            checkpoints = [create_candidate(name, rope) for name in names for rope in ropes or [STOCK]]
        candidates = _add_ablations(checkpoints, drop_jordan)
        for checkpoint in checkpoints:
            checkpoint.check_loadable()
        tokenizer = tokenizer or _load_shared_tokenizer(checkpoints)
    elif (
        tokenizer is None or drop_jordan or (ropes or [STOCK], device, dtype, weights) != ([STOCK], "auto", "auto", 16)
    ):
        raise ValueError(
            "A loaded model is evaluated unmodified: pass tokenizer, and leave ropes, drop_jordan, device, dtype and "
            "weights at their defaults."
        )
    else:
        candidates = [_LoadedCandidate(model)]
    attentions += [] if attentions else [candidates[0].attention]
    for candidate in candidates:
        check_candidate(candidate)
    if plan.scored is None and any(map(is_sparse, attentions)):
        plan = dataclasses.replace(plan, scored=DEFAULT_SPARSE_SCORED_TOKENS)

    def check_fits(length: int) -> None:
        for checkpoint, bits in itertools.product(checkpoints, cache_bits):
            checkpoint.check_fits(length, bits)

    native_length = candidates[0].description.native_length
    plan, corpus, tasks, length_notes = _prepare_tasks(
        plan, tokenizer, text or "", question_pairs, native_length, check_fits
    )
    candidates, candidate_notes = _filter_candidates(candidates, plan, tasks, native_length)
    stock_results: dict[tuple[str, CacheBits, str], dict[tuple[str, int], Any]] = defaultdict(dict)
    labeled_candidates = list(zip(candidates, _create_labels(candidates), strict=True))
    with Progress(console=Console(stderr=True), disable=not progress, redirect_stdout=False) as progress_bars:
        runs = []
        for (candidate, label), bits, attention in itertools.product(labeled_candidates, cache_bits, attentions):
            label_parts = [
                label,
                *[f"cache {bits}"] * (cache_bits != [DEFAULT_CACHE_BITS]),
                *[attention] * (attentions != [DENSE]),
            ]
            shared_results = stock_results[candidate.name, bits, attention]
            runs.append(
                _evaluate_candidate(
                    candidate, ", ".join(label_parts), bits, attention, plan.seed, tasks, shared_results, progress_bars
                )
            )
    return {
        "model": candidates[0].name,
        "native_length": native_length,
        "weights": weights,
        "text": {"tokens": len(corpus.ids), "sha256": hashlib.sha256(text.encode()).hexdigest()} if text else None,
        "plan": dataclasses.asdict(plan) | {"lengths": list(plan.lengths), "tasks": list(plan.tasks)},
        "versions": {name: version(name) for name in ("hf-rope-ext", "transformers", "torch")},
        "runs": runs,
        "notes": notes + length_notes + candidate_notes,
        "recommendations": create_recommendations(runs, native_length, len(corpus.ids)),
    }


def _validate_plan(plan: Plan, text: str | None, questions: Sequence[tuple[str, str]]) -> Plan:
    """Return `plan`, with the questions task if there are `questions`."""
    if questions:
        plan = dataclasses.replace(plan, tasks=[*plan.tasks, QUESTIONS])
    elif QUESTIONS in plan.tasks:
        raise ValueError("tasks includes questions, but there are none. Pass --questions FILE.")
    if plan.needs_text and not text:
        raise ValueError(f"text is required for tasks={list(plan.tasks)}. Pass text, or run only the passkey task.")
    if plan.chat and not {PASSKEY, NEEDLES, QUESTIONS} & set(plan.tasks):
        raise ValueError(
            f"chat=True applies only to passkey and needles, and to --questions, but tasks={list(plan.tasks)}. Add one "
            "of those, or remove --chat."
        )
    if plan.depths * plan.samples > _MAX_QUESTIONS:
        raise ValueError(
            f"depths × samples must be at most {_MAX_QUESTIONS:,} questions per length, got {plan.depths} × "
            f"{plan.samples}."
        )
    return plan


def _prepare_tasks(
    plan: Plan,
    tokenizer: Any,
    text: str,
    questions: Sequence[tuple[str, str]],
    native_length: int,
    check_fits: Callable[[int], None],
) -> tuple[Plan, Corpus, dict[str, Task], list[str]]:
    """Return the plan with its final lengths, the corpus, the tasks by name, and a note on each skipped length."""
    has_default_lengths, plan = plan.lengths == DEFAULT_LENGTHS, plan.resolve_lengths(native_length)
    corpus = Corpus(tokenizer, text, None if questions else plan.max_length * (plan.windows or DEFAULT_WINDOWS))
    tasks: dict[str, Task] = {}
    notes: list[str] = []
    if questions:
        tasks[QUESTIONS] = question_task = QuestionTask(corpus, [Question(*pair) for pair in questions], plan.chat)
        try:
            check_fits(question_task.length)
        except MemoryError as error:
            raise MemoryError(f"--questions prefills the whole text, so use a shorter one. {error}") from None
        if plan.tasks == (QUESTIONS,):
            return dataclasses.replace(plan, lengths=[question_task.length]), corpus, tasks, notes
    if has_default_lengths:
        plan, notes = fit_lengths(plan, native_length, corpus, check_fits)
    check_fits(plan.max_length)
    if RECALL in plan.tasks:
        tasks[RECALL] = RecallTask(corpus, plan, native_length)
    if window_tasks := [name for name in plan.tasks if name in (PERPLEXITY, COPY)]:
        tasks[" and ".join(window_tasks)] = WindowTasks(corpus, plan, native_length)
    tasks |= {
        name: RetrievalTask(name, corpus, plan, native_length) for name in plan.tasks if name in (PASSKEY, NEEDLES)
    }
    return plan, corpus, tasks, notes


def _filter_candidates(
    candidates: Sequence["Candidate | _LoadedCandidate"], plan: Plan, tasks: Mapping[str, Task], native_length: int
) -> tuple[list["Candidate | _LoadedCandidate"], list[str]]:
    """Return the candidates that have a length to run, and notes on the lengths that they do not run."""
    lengths = {*plan.lengths, *(task.length for task in tasks.values() if isinstance(task, QuestionTask))}
    if unsupported := [length for length in lengths if not any(length in entry.length_range for entry in candidates)]:
        raise ValueError(
            f"No untuned rope type supports {min(unsupported):,} tokens on this model. Use shorter lengths or a "
            "shorter text, or pass --rope."
        )
    notes = [
        f"Skipped {candidate.label} beyond its maximum of {candidate.length_range[-1]:,} tokens."
        for candidate in candidates
        if native_length + 1 < candidate.length_range.stop <= max(lengths)
    ]
    selected = [entry for entry in candidates if any(length in entry.length_range for length in lengths)]
    if max(lengths) <= native_length and len(selected) < len(candidates):
        notes.append(f"No length exceeds the native {native_length:,} tokens, so no rope types were compared.")
    return selected, notes


def _check_candidate(
    candidate: "Candidate | _LoadedCandidate", cache_bits: Sequence[CacheBits], attentions: Sequence[str]
) -> None:
    if any(bits.is_compact for bits in cache_bits):
        _check_supports_quantized_cache(candidate)
    for attention in attentions:
        _check_attention(candidate, attention)


def _add_ablations(candidates: list[Candidate], drop_jordan: bool) -> list[Candidate]:
    if not candidates:
        raise ValueError("model is an empty list. Pass at least one model.")
    if drop_jordan and not any(candidate.is_jordan for candidate in candidates):
        raise ValueError("drop_jordan=True, but no model has a Jordan rope type. Remove --drop-jordan.")
    return [
        run
        for candidate in candidates
        for run in [candidate, *[candidate.create_ablation()] * (drop_jordan and candidate.is_jordan)]
    ]


def _check_supports_quantized_cache(candidate: "Candidate | _LoadedCandidate") -> None:
    cache = CompactCache(candidate.config)
    if not (cache.has_indexer or is_plugin_rope(get_rope_parameters(candidate.config))):
        raise ValueError(
            f"An 8-bit or 4-bit KV cache requires an hf-rope-ext rope type, got {candidate.label}. Use yarn-1M, "
            "which equals the stock model within the native length."
        )


def _check_attention(candidate: "Candidate | _LoadedCandidate", attention: str) -> None:
    if attention == DENSE:
        return
    if not is_sparse(attention):
        raise ValueError(f"attention must be {DENSE} or {SPARSE_PREFILL}, got {attention!r}.")
    parse_sparse_settings(attention)
    if (settings := get_settings(candidate.config)) is None:
        raise ValueError(
            f"{SPARSE_PREFILL} requires rope type self_extend, dual_chunk, yarn-1M or mrope-sectioned, got "
            f"{candidate.label}. "
            "Evaluate that setting in a separate run."
        )
    check_supports_sparse_prefill(candidate.config, settings)


def _load_shared_tokenizer(candidates: list[Candidate]) -> Any:
    first, *others = (
        candidate.load_tokenizer() for candidate in {candidate.name: candidate for candidate in candidates}.values()
    )
    if any(other.get_vocab() != first.get_vocab() for other in others):
        raise ValueError(
            "The models have different vocabularies, so their scores are not comparable. Evaluate them separately."
        )
    return first


class _LoadedCandidate:
    """Adapts an already loaded model to the `Candidate` interface."""

    length_range, stock_length, rope_scaling = ALL_LENGTHS, 0, None

    def __init__(self, model: Any) -> None:
        self.model, self.name, self.description = model, model.config.name_or_path, describe(model)
        self.config = model.config
        implementation = get_text_config(model.config)._attn_implementation
        self.attention = implementation if is_sparse(implementation) else DENSE
        self.label = format_label(get_type_settings(self.description.settings), has_learned(model))

    def load(self) -> Any:
        return self.model


def _create_labels(candidates: Sequence[Candidate | _LoadedCandidate]) -> list[str]:
    """Return the run labels. With several models, prefix each with the model's basename, or full name if ambiguous."""
    basenames = {candidate.name: os.path.basename(os.path.abspath(candidate.name)) for candidate in candidates}
    if len(basenames) == 1:
        return [candidate.label for candidate in candidates]
    are_unique = len(set(basenames.values())) == len(basenames)
    return [
        f"{basenames[candidate.name] if are_unique else candidate.name}: {candidate.label}" for candidate in candidates
    ]


def _evaluate_candidate(
    candidate: Candidate | _LoadedCandidate,
    label: str,
    bits: CacheBits,
    attention: str,
    seed: int,
    tasks: Mapping[str, Task],
    stock_results: dict[tuple[str, int], Any],
    progress_bars: Progress,
) -> dict[str, Any]:
    gc.collect()  # free the previous model's weights before loading the next
    model, description = candidate.load(), candidate.description
    run = {
        "model": candidate.name,
        "rope": label,
        "rope_scaling": candidate.rope_scaling,
        "stock_length": candidate.stock_length,
        "settings": description.settings,
        "max_positions": description.max_positions,
        "device": model.device.type,
        "dtype": description.dtype,
        "cache": str(bits),
        "attention": attention,
    }
    costs, coverage = [], Coverage(seed)
    with _use_evaluation_mode(model, attention), observe_selections(coverage):
        for name, task in tasks.items():
            task_id = progress_bars.add_task(escape(f"{name}, {label}"))
            model_under_test = ModelUnderTest(
                model,
                functools.partial(progress_bars.advance, task_id),
                bits,
                functools.partial(coverage.begin_sequence, name),
                candidate.length_range,
                candidate.stock_length,
                stock_results,
            )
            progress_bars.update(
                task_id, total=(token_count := task.count_tokens(model_under_test)), visible=token_count > 0
            )
            with measure_cost(model.device) as cost:
                results = task.measure(model_under_test)
            progress_bars.update(task_id, completed=token_count)  # a reused result or an early EOS needs fewer
            run |= {key: result | cost for key, result in results.items()}
            costs.append(cost)
    run["coverage"] = coverage.summarize()
    run["seconds"] = round(sum(cost["seconds"] for cost in costs), 2)
    run["peak_bytes"] = max(cost["peak_bytes"] for cost in costs)
    return run


@contextlib.contextmanager
def _use_evaluation_mode(model: Any, attention: str) -> Iterator[None]:
    """Set eval mode and the `attention` implementation, and restore both on exit."""
    training_modules, decoder = [module for module in model.modules() if module.training], get_decoder(model)
    original_attention = decoder.config._attn_implementation
    model.eval()
    # The plugin's attention replaces "eager", which every model family accepts.
    decoder.set_attn_implementation(
        attention if attention != DENSE else "eager" if is_sparse(original_attention) else original_attention
    )
    try:
        yield
    finally:
        decoder.set_attn_implementation(original_attention)
        for module in training_modules:
            module.training = True

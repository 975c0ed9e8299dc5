"""The `eval` command: compares rope settings on a text, and recommends one."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from hf_rope_ext.cli.options import ROPE_HELP, AsJson, check_model, check_plot_extra_installed, parse_rope
from hf_rope_ext.evaluation.plan import DEFAULT_LENGTHS, TASKS, Plan
from hf_rope_ext.precision import CacheBits
from hf_rope_ext.settings.names import STOCK
from hf_rope_ext.settings.units import parse_length

_TEXT_HELP = "A text or JSON Lines file, a directory, or a Hub dataset as owner/name:subset:split."
_QUESTIONS_HELP = "JSON Lines or CSV with the fields question and answer, about the whole text."
_LENGTHS_HELP = "Comma-separated token counts such as 16k, or multiples of the native length such as 2x."
_ROPE_HELP = (
    f"{ROPE_HELP} '{STOCK}' is the checkpoint's own. Repeat it to compare with the first. By default, recall and "
    "questions compare every type that needs no fine-tuning."
)
_CACHE_HELP = "Bits for keys/values: 16, the default, 8, 8/4 or 4. Repeat it to compare with the first."
_ATTENTION_HELP = "dense, the default, or sparse_prefill with any settings. Repeat it to compare with the first."
_SCORED_HELP = "Perplexity scores only this many tokens before each length. By default all, or 2k with sparse_prefill."
_KEYS_HELP = "Maximum needles per haystack; they share one prefill. By default 1 for passkey and 10 for needles."


def eval_command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Checkpoints or adapters, to compare.")],
    text: Annotated[str | None, typer.Option(help=_TEXT_HELP)] = None,
    questions: Annotated[Path | None, typer.Option(metavar="FILE", help=_QUESTIONS_HELP)] = None,
    rope: Annotated[list[str] | None, typer.Option(help=_ROPE_HELP)] = None,
    cache: Annotated[list[str] | None, typer.Option(help=_CACHE_HELP)] = None,
    attention: Annotated[list[str] | None, typer.Option(help=_ATTENTION_HELP)] = None,
    drop_jordan: Annotated[bool, typer.Option("--drop-jordan", help="Also run Jordan with γ = η = 0.")] = False,
    lengths: Annotated[str, typer.Option(help=_LENGTHS_HELP)] = ",".join(DEFAULT_LENGTHS),
    tasks: Annotated[str, typer.Option(help=f"Comma-separated: {', '.join(TASKS)}.")] = ",".join(Plan.tasks),
    windows: Annotated[int | None, typer.Option(help="Text windows per length. Default: up to 4.")] = None,
    scored: Annotated[str | None, typer.Option(help=_SCORED_HELP)] = None,
    passages: Annotated[int | None, typer.Option(help="Copy passages per window. Default: up to 32.")] = None,
    depths: Annotated[int, typer.Option(help="Number of equal depth ranges in a haystack.")] = Plan.depths,
    samples: Annotated[int, typer.Option(help="Questions per length and depth.")] = Plan.samples,
    keys: Annotated[int | None, typer.Option(help=_KEYS_HELP)] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the chat template for questions and retrieval.")] = False,
    seed: Annotated[int, typer.Option(help="Random seed for windows, needles and their positions.")] = Plan.seed,
    device: Annotated[str, typer.Option(help="Such as cpu or cuda:0. auto uses every accelerator.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto is float32 on the CPU, and the checkpoint's elsewhere.")] = "auto",
    weights: Annotated[int, typer.Option(help="Quantize on load: 8 with torchao, or 4 with bitsandbytes.")] = 16,
    plot: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Output directory for TASK.png plots.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure recall beyond the native length, and recommend a rope type."""
    from hf_rope_ext.evaluation.question_files import read_questions
    from hf_rope_ext.evaluation.text import read_text

    models = [check_model(model) for model in models]
    if re.fullmatch(r"\d{1,2}(,\d{3})+", lengths.strip()):
        raise ValueError(
            f"--lengths {lengths} could be one number or several. Use no separators in a number, as in 32k, "
            "and spaces between short lengths."
        )
    scored_token_count = None if scored is None else parse_length(scored)
    plan = Plan(
        _split_list(lengths),
        _split_list(tasks),
        windows,
        depths,
        samples,
        keys,
        seed,
        passages,
        chat,
        scored_token_count,
    )
    ropes = [STOCK if value.strip().lower() == STOCK else parse_rope(value) for value in rope or ()]
    caches = [str(CacheBits.parse(value)) for value in cache or ["16"]]
    if plan.needs_text and text is None:
        raise ValueError("Pass --text with a file or a directory. Only --tasks passkey runs without one.")
    question_pairs = read_questions(questions) if questions else []
    content = None if text is None else read_text(text, exclude=[questions] if questions else [])
    if plot is not None:
        check_plot_extra_installed()
        plot = plot.expanduser()
        plot.mkdir(parents=True, exist_ok=True)  # fail before the evaluation, which can take hours

    from hf_rope_ext.evaluation.run import evaluate

    report = evaluate(
        models,
        content,
        plan,
        ropes=ropes,
        questions=question_pairs,
        caches=caches,
        attentions=[value.strip() for value in attention or ()],
        drop_jordan=drop_jordan,
        device=device,
        dtype=dtype,
        weights=weights,
    )
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        from hf_rope_ext.evaluation.tables import print_tables

        print_tables(report)
    if plot is not None:
        from hf_rope_ext.evaluation.plots import draw

        draw(report, plot)


def _split_list(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()

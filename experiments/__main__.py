"""One command per experiment. Rerun a command to resume it, or run it in several processes to parallelize it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from transformers.utils import logging

from experiments import byte_lm, needles, passkey, plots, pretrained, probe, synthetic, tables
from experiments.result_store import read_records
from hf_rope_ext.evaluation.text import read_text

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

DEFAULT_OUTPUT_DIRECTORY = Path("outputs/experiments")
OutputOption = Annotated[Path, typer.Option(help="The output directory.")]
TextOption = Annotated[str, typer.Option(help="A text file, or a Hub data set as owner/name:subset:split.")]
SeedsOption = Annotated[int | None, typer.Option(min=1, help="Number of seeds. Default: the profile's value.")]
PaperProfileOption = Annotated[Literal["cpu", "paper"], typer.Option(help="`paper` needs a GPU.")]
FullProfileOption = Annotated[Literal["cpu", "full"], typer.Option(help="`full` needs a GPU.")]


REPORTS = {
    "probe": (tables.tabulate_probe, None),
    "synthetic": (tables.tabulate_synthetic, plots.plot_accuracy_by_length),
    "bytes": (tables.tabulate_byte_lm, plots.plot_loss_by_position),
    "pretrained": (tables.tabulate_pretrained, None),
    "passkey": (tables.tabulate_passkey, plots.plot_accuracy_by_length),
    "needles": (tables.tabulate_needles, None),
}


def override_seeds(profile: Any, seeds: int | None) -> Any:
    return replace(profile, seeds=seeds or profile.seeds)


@app.command("probe", help=probe.__doc__)
def run_probe(out: OutputOption = DEFAULT_OUTPUT_DIRECTORY) -> None:
    print_report([probe.run_experiment(out)])


@app.command("synthetic", help=synthetic.__doc__)
def run_synthetic(
    profile: PaperProfileOption = "cpu", seeds: SeedsOption = None, out: OutputOption = DEFAULT_OUTPUT_DIRECTORY
) -> None:
    settings = override_seeds(synthetic.PROFILES[profile], seeds)
    print_report([synthetic.run_experiment(settings, out, f"synthetic-{profile}")])


@app.command("bytes", help=byte_lm.__doc__)
def run_bytes(
    text: TextOption,
    profile: PaperProfileOption = "cpu",
    seeds: SeedsOption = None,
    out: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    settings = override_seeds(byte_lm.PROFILES[profile], seeds)
    print_report([byte_lm.run_experiment(settings, out, f"bytes-{profile}", read_text(text))])


@app.command("pretrained", help=pretrained.__doc__)
def run_pretrained(
    text: TextOption,
    profile: FullProfileOption = "cpu",
    seeds: SeedsOption = None,
    out: OutputOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    settings = override_seeds(pretrained.PROFILES[profile], seeds)
    print_report([pretrained.run_experiment(settings, out, f"pretrained-{profile}", read_text(text))])


@app.command("passkey", help=passkey.__doc__)
def run_passkey(
    profile: FullProfileOption = "cpu", seeds: SeedsOption = None, out: OutputOption = DEFAULT_OUTPUT_DIRECTORY
) -> None:
    settings = override_seeds(passkey.PROFILES[profile], seeds)
    print_report([passkey.run_experiment(settings, out, f"passkey-{profile}")])


@app.command("needles", help=needles.__doc__)
def run_needles(text: TextOption, out: OutputOption = DEFAULT_OUTPUT_DIRECTORY) -> None:
    print_report([needles.run_experiment(needles.PROFILE, out, read_text(text))])


@app.command("report")
def print_report(results: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)]) -> None:
    """Print the tables of complete or partial .jsonl results, and save each plot next to its result file."""
    for path in results:
        if (experiment := path.stem.partition("-")[0]) not in REPORTS or path.suffix != ".jsonl":
            raise ValueError(f"{path} must be named NAME.jsonl or NAME-….jsonl, with NAME one of {', '.join(REPORTS)}.")
        if not (records := read_records(path)):
            raise ValueError(f"{path} contains no results yet.")
        tabulate, plot = REPORTS[experiment]
        minutes = sum(record["cpu_seconds"] for record in records) / 60
        print(f"## {path.stem}: {len(records)} runs, {minutes:.0f} CPU minutes\n")
        for title, table in tabulate(records).items():
            print(f"{title}\n\n{table}\n")
        if plot:
            plot(records, path.with_suffix(".png"))


if __name__ == "__main__":
    logging.disable_progress_bar()
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")

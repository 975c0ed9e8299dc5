"""`hf-rope-ext run`."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

# All arguments after PROGRAM, including `--help`, are passed to the program.
RUN_CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run_command(
    program: Annotated[str, typer.Argument(metavar="PROGRAM", help="A .py file, a command or, with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed through unchanged.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="PROGRAM is a module, as in python -m.")] = False,
) -> None:
    """Start a Python program with the plugin imported. Its child processes get it too."""
    command = [*_resolve_command(program, module), *(arguments or ())]
    # Importing the plugin here is insufficient: TRL's CLI, torchrun and accelerate spawn child processes.
    python_path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, python_path))}
    if os.name == "nt":  # exec on Windows returns to the shell immediately
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _resolve_command(program: str, module: bool) -> list[str]:
    if module:
        package = program.partition(".")[0]
        if not (
            package and (Path(package).is_dir() or Path(f"{package}.py").is_file() or importlib.util.find_spec(package))
        ):
            raise ValueError(f"Found no module {program!r} for {sys.executable}. Install it in this environment.")
        return [sys.executable, "-m", program]
    if program.endswith(".py") and Path(program).is_file():
        return [sys.executable, program]
    # Search this environment's scripts first, even if it is not activated.
    if executable := shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program):
        return [executable]
    raise FileNotFoundError(f"Found no script or command {program!r}. For a module, use `run -m`.")

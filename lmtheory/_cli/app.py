"""The command line. JAX is imported inside the commands, so that `--help` does not wait for it."""

import contextlib
import enum
import io
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from ..experiments._listing import SECTION_NAMES
from .output import printable
from .process import set_up

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


_Language = Annotated[
    str, typer.Argument(help="A built-in language, such as einstein or ginc, or a file.")
]
_SECTIONS = ", ".join(SECTION_NAMES)
_Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of all random draws.")]

_UsageError: Any = typer.BadParameter.__base__  # Click's, which newer Typers keep private.


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Exact Bayesian inference about prompts. Start with: lmtheory report"""
    if version:
        print(f"lmtheory {metadata.version('lmtheory')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@contextlib.contextmanager
def _command(status: int = 1, *, short: bool = True, needs_float64: bool = False) -> Iterator[None]:
    """Set the process up, and turn a user's mistake into one line and an exit status."""
    set_up(short=short, needs_float64=needs_float64)
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has gone, as after `| head`. Typer ends quietly.
    except (OSError, ValueError, ArithmeticError, ImportError, MemoryError) as error:
        cause = str(error) or "There is not enough memory."
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}."
        print(f"error: {printable(cause)}", file=sys.stderr)
        raise typer.Exit(status) from None


@app.command()
def posterior(
    language: _Language,
    file: Annotated[
        str,
        typer.Argument(
            help='One sequence on each line, or JSON Lines with a "text" field; - reads stdin.'
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print the posterior over tasks for each sequence in FILE."""
    with _command():
        from .posterior import run

        run(language, file, as_json)


class _Scoring(enum.StrEnum):
    separate = enum.auto()
    whole = enum.auto()


@app.command()
def prompt(
    spec: Annotated[
        str, typer.Argument(help="A TOML or JSON file of tasks and a prompt, or einstein.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face name or a folder; SmolLM2-360M by default.")
    ] = None,
    scoring: Annotated[
        _Scoring | None,
        typer.Option(
            help="Score the whole prompt (the default, if it fits) or each example alone."
        ),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="Choose the fewest of the pool that teach this task.")
    ] = None,
    target: Annotated[float, typer.Option(help="The mass that may stay off that task.")] = 0.05,
    dtype: Annotated[str, typer.Option(help="float32, float64, bfloat16 or float16.")] = "float32",
    device: Annotated[str | None, typer.Option(help="By default a GPU, if torch has one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    evidence: Annotated[
        str | None,
        typer.Option(help="Count the outputs alone (the default for pairs), or all of the prompt."),
    ] = None,
    start: Annotated[
        str | None, typer.Option(help="The token to read first, or '' for none.")
    ] = None,
    repeats: Annotated[
        bool, typer.Option("--repeats", help="Let --task choose a demonstration more than once.")
    ] = False,
) -> None:
    """Measure a real prompt's ambiguity with a pretrained model."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too.
    with _command():
        from .prompt import run

        options = {"dtype": dtype, "device": device, "start": start}
        options |= {} if model is None else {"name": model}
        for warning in run(spec, options, scoring, evidence, task, target, as_json, repeats):
            print(f"warning: {printable(warning)}", file=sys.stderr)


@app.command()
def report(
    out: Annotated[Path, typer.Option(help="The folder for the page and its data.")] = Path(
        "report"
    ),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Run only these sections: {_SECTIONS}."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Run every section but coin, at publication sizes.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Experiments at once: one for each core up to 4, or 1 on a GPU."),
    ] = None,
    seed: _Seed = 0,
) -> None:
    """Run the papers' experiments, and write a web page.

    Run the same command again to resume.
    """
    with _command(short=not full, needs_float64=True):
        from .report.command import run

        run(out, _names(only), seed, full, jobs)


@app.command()
def verify(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Run only these statements, such as lemma-32,theorem-4."
        ),
    ] = None,
    seed: _Seed = 0,
) -> None:
    """Try the papers' statements on cases.

    Exits with 1 if a corrected one is violated, and with 2 after a mistake.
    """
    with _command(status=2, needs_float64=True):
        from .verify import run

        if not run(_names(only), seed, as_json):
            raise typer.Exit(1)


@app.command()
def train(
    language: _Language,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint, model and history.")],
    corpus: Annotated[
        str | None, typer.Option(help="Train on this file of documents, not on fresh ones.")
    ] = None,
    length: Annotated[
        int | None, typer.Option(help="The most tokens read: 32, or all of a corpus's documents.")
    ] = None,
    steps: Annotated[int, typer.Option(help="The number of updates.")] = 2000,
    targets: Annotated[
        str, typer.Option(help="sampled, or exact for the Bayes reader's whole law.")
    ] = "sampled",
    width: Annotated[int, typer.Option(help="The size of the residual stream.")] = 64,
    depth: Annotated[int, typer.Option(help="The number of blocks.")] = 2,
    heads: Annotated[int, typer.Option(help="Attention heads in each block.")] = 4,
    positions: Annotated[str, typer.Option(help="rotary, learned or paper.")] = "rotary",
    batch_size: Annotated[int, typer.Option(help="Documents in each step.")] = 64,
    learning_rate: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    snapshots: Annotated[int, typer.Option(help="Log-spaced models to keep.")] = 0,
    checkpoint_every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 200,
    seed: _Seed = 0,
) -> None:
    """Train a transformer on LANGUAGE.

    Run the same command again to resume.
    """
    with _command(short=False):
        from .train import run

        shape = {"width": width, "depth": depth, "heads": heads, "positions": positions}
        options = {
            "steps": steps,
            "targets": targets,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "snapshots": snapshots,
            "checkpoint_every": checkpoint_every,
        }
        run(language, out, corpus, length, seed, shape, options)


def _names(options: list[str] | None) -> list[str]:
    return [name.strip() for option in options or [] for name in option.split(",")]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow code page must not lose the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(prog_name="lmtheory", standalone_mode=False))
    except _UsageError as error:  # Typer would print the usage too.
        cause = printable(error.format_message())
        command = error.ctx.command_path if error.ctx else "lmtheory"
        end = "" if cause.endswith((".", "?", "?)")) else "."
        print(f"error: {cause}{end} See {command} --help.", file=sys.stderr)
        sys.exit(error.exit_code)

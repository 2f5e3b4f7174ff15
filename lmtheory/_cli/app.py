"""The command line. JAX is imported inside the commands, so that `--help` does not wait for it."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Exact Bayesian inference about prompts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


_Language = Annotated[
    str, typer.Argument(help="A built-in language, such as einstein or ginc, or a file.")
]
_Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of all random draws.")]


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """Turn on float64, and turn a user's mistake into one line and exit status 1."""
    import jax

    jax.config.update("jax_enable_x64", True)
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has gone, as after `| head`. Typer ends quietly.
    except (OSError, ValueError, FloatingPointError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}."
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cause)
        print(f"error: {shown}", file=sys.stderr)
        raise typer.Exit(1) from None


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


@app.command()
def report(
    out: Annotated[Path, typer.Option(help="The folder for index.html and its data.")] = Path(
        "report"
    ),
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this section. May be repeated.")
    ] = None,
    seed: _Seed = 0,
) -> None:
    """Run the experiments and write them up as a web page, with each figure's data as CSV."""
    with _command():
        from .report import run

        run(out, only or [], seed)


@app.command()
def verify(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run only this statement, such as lemma-32. May be repeated."),
    ] = None,
    seed: _Seed = 0,
) -> None:
    """Try the papers' statements on cases. Exits with 1 if a corrected one is violated."""
    with _command():
        from .verify import run

        if not run(only or [], seed, as_json):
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
    """Train a transformer on LANGUAGE. Run the same command again to resume."""
    with _command():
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow code page must not lose the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="lmtheory")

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


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """Turn on float64, and turn a user's mistake into one line and exit status 1."""
    import jax

    jax.config.update("jax_enable_x64", True)
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has gone, as after `| head`. Typer ends quietly.
    except (OSError, ValueError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}."
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cause)
        print(f"error: {shown}", file=sys.stderr)
        raise typer.Exit(1) from None


@app.command()
def posterior(
    language: Annotated[
        str, typer.Argument(help="A built-in language, such as einstein or ginc, or a file.")
    ],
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
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of all prompts.")] = 0,
) -> None:
    """Run the experiments and write them up as a web page, with each figure's data as CSV."""
    with _command():
        from .report import run

        run(out, only or [], seed)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow code page must not lose the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="lmtheory")

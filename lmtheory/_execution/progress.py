"""Showing how far long work has come."""

import contextlib
import contextvars
import importlib
import sys
from collections.abc import Callable, Iterator

Show = Callable[[int, str], None]

is_nested = contextvars.ContextVar("is_nested", default=False)
"""True in work that is part of a larger one, which shows the progress of the whole."""


@contextlib.contextmanager
def progress_display(total: int, unit: str, enabled: bool) -> Iterator[Show]:
    """A function of the count and some news: a bar in a terminal or a notebook, or else lines."""
    if not enabled or is_nested.get():
        yield lambda done, news: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    console, shown, bar = Console(stderr=True), "", None
    if sys.stderr.isatty():
        text = TextColumn("{task.description}", markup=False)
        columns = text, *Progress.get_default_columns()[1:], MofNCompleteColumn()
        with Progress(*columns, console=console) as display:
            task = display.add_task("", total=total)
            yield lambda done, news: display.update(task, completed=done, description=news)
        return
    if console.is_jupyter:  # IPython's bar needs no widgets, as that of rich would.
        bar = importlib.import_module("IPython.display").ProgressBar(total)
        bar.display()

    def print_line(done: int, news: str) -> None:
        nonlocal shown
        # A log file gets a line only when there is news, and not for every step.
        if news != shown:
            print(
                f"{unit} {done:>{len(str(total))}} of {total}: {news}", file=sys.stderr, flush=True
            )
            if bar is not None:
                bar.progress = done
        shown = news

    yield print_line

"""Showing how far a run has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Show = Callable[[int, str], None]


@contextlib.contextmanager
def progress_display(steps: int, enabled: bool) -> Iterator[Show]:
    """A function of the step and the latest record: a bar in a terminal, and lines elsewhere."""
    if enabled and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True)) as display:
            bar = display.add_task("", total=steps)
            yield lambda step, text: display.update(bar, completed=step, description=text)
        return
    shown = ""

    def print_line(step: int, text: str) -> None:
        nonlocal shown
        if enabled and text != shown:
            print(f"step {step:>{len(str(steps))}} of {steps}: {text}", file=sys.stderr, flush=True)
        shown = text

    yield print_line

"""Progress through a list of named jobs, on stderr."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def each(names: Sequence[str], *, log: bool = False) -> Iterator[str]:
    """The names in turn. With `log`, each leaves a line when it is done."""
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    quiet = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=quiet) as progress:
        bar = progress.add_task("", total=len(names))
        for name in names:
            progress.update(bar, description=name)
            yield name
            if log:
                console.print(f"finished {name}")
            progress.advance(bar)

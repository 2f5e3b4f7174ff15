"""`sweep`."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from .._arguments.limits import count, kind_of
from .._execution.progress import progress_display
from .._interrupts import interruptible
from .._storage.text import one_line
from .._text.columns import Columns
from .grid import Setting, as_json, joined, require_alike, settings_of, spelt
from .job import Failed
from .running import Sweep

_MOST_NAMED = 20


class SweepFailed(RuntimeError):
    """Some settings of a sweep failed. All the others are finished and kept.

    Attributes:
        table: The table of those that finished.
        failures: A pair for each that failed: the setting, and its traceback as text.
    """

    def __init__(
        self,
        message: str,
        table: Columns | None = None,
        failures: Sequence[tuple[Setting, str]] = (),
    ) -> None:
        super().__init__(message)
        self.table, self.failures = table, list(failures)


def sweep(
    function: Callable[..., Any],
    grid: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]],
    folder: str | os.PathLike[str],
    *,
    executor: Executor | Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> Columns:
    """Run a function for every setting of a grid, side by side, and gather the results in a table.

    Each result is written to the folder as it finishes. So after a failure, a crash or Ctrl-C, the
    same call runs only what is missing. A result is reused only while the function's code, and the
    values that it refers to, are the same.

    A module of yours counts whole if the function passes it on, reads it by `getattr` or has
    `import module` in its body. A list that the function only appends to does not count. A
    library's object counts by its fields, which an upgrade may change. The values `1` and `1.0` are
    two settings.

    Each version of the function has a folder inside yours, with a JSON file for each setting. That
    holds the `setting`, the `result` as columns, their `dtypes`, the `seconds` that it took, and a
    checksum. A damaged file is computed again.

    Two sweeps may use one folder at once. They share the work, and both return the whole table.
    On a file system without locks they may repeat each other's work, which does no other harm.

    Args:
        function: Called as `function(**setting)`. It returns a dict of numbers, or a table such as
            `run.history`. A single value beside columns is repeated in every row. The function may
            be defined in a notebook.
        grid: A dict of lists, whose product is taken, or a list of dicts. A value is a number, a
            string, None, a path, or a list or dict of these.
        folder: Where the results are kept.
        executor: Any `concurrent.futures.Executor`, such as Dask's, or submitit's for Slurm. By
            default there are local processes, which share the cache of compiled programs.
        workers: The number of those processes, by default one for each core or accelerator. With 0
            the settings run in this process, one after another.
        progress: Whether to show progress on standard error. `train` shows none inside a sweep.

    Returns:
        A dict of columns: those of the settings and then those of the results, in the grid's order.

    Raises:
        SweepFailed: If some settings failed, once all the others have finished.

    Example:
        ```python
        def first_token(pool):
            return {"log_prob": lt.zoo.markov_pool(pool, 3).log_prob([0])}


        table = lt.sweep(first_token, {"pool": [2, 8]}, "results")
        print(table["pool"], table["log_prob"].shape)
        # [2 8] (2,)
        ```
    """
    _check(function, folder, executor, workers)
    rows = settings_of(grid, function)
    # A setting that is listed twice runs once, and has its rows twice in the table.
    settings = list({as_json(setting): setting for setting in rows}.values())
    work = Sweep(function, settings, Path(folder))
    done, failures = dict[int, tuple[Setting, Columns]](), dict[int, Failed]()

    def keep(index: int, table: Columns) -> None:
        done[index] = settings[index], table
        require_alike(next(iter(done.values())), done[index])

    for index, found in work.kept.items():
        keep(index, found.table)
    if progress and not done and (others := work.others()):
        _say(f"The function has changed, so {others:,} earlier results stay in {folder}, unused.")
    try:
        with (
            interruptible(),
            progress_display(len(settings), "setting", progress) as show,
            contextlib.closing(work.run(executor, workers)) as outcomes,
        ):
            show(len(done), "kept from before" if done else "starting")
            for index, outcome in outcomes:
                news = one_line(spelt(settings[index]))
                if isinstance(outcome, Failed):
                    failures[index] = outcome
                    if progress:
                        _say(f"Failed with {news}: {one_line(outcome.cause)}")
                else:
                    keep(index, outcome.table)
                show(len(done) + len(failures), news)
    except KeyboardInterrupt:
        # Workers write their own results, so the folder may hold more than has been reported.
        done |= {i: (settings[i], x.table) for i, x in work.read().items()}
        left = {i: failures.get(i, Failed("Not finished.", "")) for i in range(len(settings))}
        missing = _named(settings, {i: x for i, x in left.items() if i not in done})
        _say(
            f"Stopped with {len(done):,} of {len(settings):,} kept. The same call resumes.{missing}"
        )
        raise
    tables = {as_json(setting): table for setting, table in done.values()}
    table = joined([(x, tables[as_json(x)]) for x in rows if as_json(x) in tables], function)
    if failures:
        failures = dict(sorted(failures.items()))
        raise SweepFailed(
            f"{len(failures):,} of {len(settings):,} settings failed. The others are kept, and are "
            f"this error's .table. The same call tries these again.{_named(settings, failures)}"
            f"\n\nThe first failure:\n{next(iter(failures.values())).details}",
            table,
            [(settings[i], x.details) for i, x in failures.items()],
        )
    return table


def _check(function: Any, folder: Any, executor: Any, workers: Any) -> None:
    if not callable(function):
        raise TypeError(f"function comes first, and must be callable, not {kind_of(function)}.")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {kind_of(folder)}.")
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(
            f"executor must be an object with a method submit, not {kind_of(executor)}. For a "
            "number of local processes, pass workers=. For a Dask cluster, pass Client(cluster)."
        )
    if workers is not None and count(workers, "workers") >= 0 and executor is not None:
        raise ValueError("workers is for the local processes. An executor has its own number.")


def _named(settings: list[Setting], failures: Mapping[int, Failed]) -> str:
    lines = [one_line(f"{spelt(settings[i])}: {x.cause}") for i, x in failures.items()]
    more = [f"and {len(lines) - _MOST_NAMED:,} more"] * (len(lines) > _MOST_NAMED)
    return "".join(f"\n  {line}" for line in lines[:_MOST_NAMED] + more)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

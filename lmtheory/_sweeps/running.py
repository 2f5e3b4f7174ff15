"""Handing jobs to an executor, and taking each outcome as it comes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np

from .._forking import require_threads
from .._storage.atomic import prepare_folder
from .grid import Setting
from .job import Failed, Finished, Job, failed
from .local import LocalWorkers, shares
from .shipping import Parcel

_ARRAY = 1000
"""The most jobs in one array of Slurm's, unless its limit has been raised."""

Outcomes = Generator[tuple[int, Finished | Failed], None, None]


class Sweep:
    """Distinct settings of one function, which are known by their index."""

    def __init__(self, function: Callable[..., Any], settings: list[Setting], folder: Path) -> None:
        require_threads()
        self._parcel = Parcel(function)
        self.folder = folder.expanduser().absolute() / self._parcel.digest
        self._jobs = [Job(self._parcel, setting, self.folder) for setting in settings]
        self.kept = self.read()

    def read(self) -> dict[int, Finished]:
        return {i: found for i, job in enumerate(self._jobs) if (found := job.read())}

    def others(self) -> int:
        """How many of these settings the folder holds for other versions of the function."""
        names = {job.path.name for job in self._jobs}
        found = (x for x in self.folder.parent.glob("*/*.json") if x.parent != self.folder)
        return len(names.intersection(path.name for path in found))

    def run(self, executor: Any, workers: int | None, *, plainly: bool = False) -> Outcomes:
        """The settings that were not kept. Closing the iterator stops those that are left.

        With `plainly`, local workers keep the given order and are not pinned. Their results then
        round as this process's would.
        """
        jobs = {i: job for i, job in enumerate(self._jobs) if i not in self.kept}
        if not jobs:
            return
        prepare_folder(self.folder, self.folder.parent)
        if workers == 0:
            yield from ((i, _kept(job, job.run(wait=True))) for i, job in jobs.items())
        elif executor is not None:
            yield from _outcomes(jobs, executor)
        else:
            each = shares(len(jobs), workers, pinned=not plainly)
            if each[0].device is None:
                self._parcel.packed  # noqa: B018  What cannot be sent is refused once, and now.
            with LocalWorkers(each) as local:
                order = list(jobs) if plainly else _far_apart(list(jobs), len(each))
                yield from _outcomes({i: jobs[i] for i in order}, local)


def _far_apart(indices: list[int], workers: int) -> list[int]:
    """An order in which the settings that run together come from different parts of the grid.

    Neighbours tend to need the same programs. Run together they would each compile them, and in
    turn the second finds them in the cache. Every other part goes backwards, since with the seed as
    the first axis the parts are alike.
    """
    parts = [x.tolist()[:: (-1) ** i] for i, x in enumerate(np.array_split(indices, workers))]
    return [x for turn in itertools.zip_longest(*parts) for x in turn if x is not None]


def _outcomes(jobs: dict[int, Job], executor: Any) -> Outcomes:
    """The futures are polled, as those of submitit are not the standard library's."""
    pending, indices, start = {}, list(jobs), time.monotonic()
    try:
        for first in range(0, len(indices), _ARRAY):
            with getattr(executor, "batch", contextlib.nullcontext)():  # submitit's job arrays.
                for i in indices[first : first + _ARRAY]:
                    pending[i] = executor.submit(Job.run, jobs[i], False)
        while pending:
            for i in [i for i, future in pending.items() if future.done()]:
                try:
                    outcome = pending.pop(i).result()
                except Exception as error:  # The worker may have died after it wrote.
                    outcome = jobs[i].read() or failed(error)
                if outcome is None:  # Another sweep is at it, so it goes to the back of the queue.
                    pending[i] = executor.submit(Job.run, jobs[i], True)
                else:
                    yield i, _kept(jobs[i], outcome)
            # Often at first, for a quick sweep, and at last every 2 seconds, to spare a cluster.
            time.sleep(min(0.005 + (time.monotonic() - start) / 500, 2) * bool(pending))
    finally:
        for future in reversed(pending.values()):  # Or each would make room for the next.
            with contextlib.suppress(Exception):  # It must not hide what stopped the sweep.
                future.cancel()


def _kept(job: Job, outcome: Any) -> Finished | Failed:
    if isinstance(outcome, Exception):  # Every other setting would return the like.
        raise outcome
    # The worker could not write to the folder, or cannot see it.
    if isinstance(outcome, Finished) and job.read() is None:
        job.write(outcome)
    return outcome

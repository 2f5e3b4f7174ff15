"""Experiments side by side, in processes.

Over half of an experiment's time is tracing and compiling, which keep about one core busy. This
module imports little, so that a new worker is set up before it loads JAX.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from ..process import set_up

MOST_BY_DEFAULT = 4
"""Each worker takes about 1 GB, and with more the longest experiment sets the time."""

Finished = tuple[str, dict[str, Any], Any, float]
"""An experiment's name, settings, table and seconds."""


def run_all(experiments: dict[str, dict[str, Any]], jobs: int) -> Generator[Finished, None, None]:
    """Each as it finishes. Closing the iterator ends the workers."""
    jobs = min(jobs, len(experiments))
    if jobs <= 1:
        yield from map(_run, experiments, experiments.values())
        return
    others = set(multiprocessing.active_children())
    pool = futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _set_up)
    try:
        with _shared_machine(jobs):
            pending = [pool.submit(_run, name, each) for name, each in experiments.items()]
        yield from (future.result() for future in futures.as_completed(pending))
    except BrokenProcessPool:
        raise ChildProcessError(
            "A worker was killed, perhaps for lack of memory. Resume with --jobs 1."
        ) from None
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _shared_machine(jobs: int) -> Iterator[None]:
    """The environment that workers start in, where the user has not set it.

    OpenBLAS's threads spin while they wait, which made one experiment five times slower beside
    another. JAX would give most of a GPU to the first worker.
    """
    from ..._execution.cores import cores

    wanted = {
        "OPENBLAS_NUM_THREADS": str(max(cores() // jobs, 1)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _set_up() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    set_up(short=False, needs_float64=True)  # The parent's flags come with its environment.


def _run(name: str, settings: dict[str, Any]) -> Finished:
    from .plan import EXPERIMENTS

    start = time.perf_counter()
    table = EXPERIMENTS[name].run(**settings)
    return name, settings, table, time.perf_counter() - start

"""The default executor: a process for each core or accelerator of this machine.

This module imports little, so that a new worker is on its cores before it loads JAX.
"""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import loky
from loky.backend.context import LokyContext

from .._interrupts import interruptible

_GRACE = 10
"""The seconds that an interrupted worker has to stop in."""


class Share(NamedTuple):
    """One worker's part of the machine."""

    cores: list[int]
    variables: dict[str, str]
    device: Any = None
    """A device that this process holds and no other can have. Its worker is a thread."""


def shares(jobs: int, workers: int | None, pinned: bool = True) -> list[Share]:
    import jax

    backend, devices = jax.default_backend(), jax.local_devices()
    # loky also knows of a container's quota.
    number = min(workers or (loky.cpu_count() if backend == "cpu" else len(devices)), jobs)
    if backend not in ("cpu", "gpu"):
        return [Share([], {}, devices[i % len(devices)]) for i in range(number)]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    # Under a quota the cores are shared with strangers, and a worker had better be free to move.
    cores = cores if pinned and len(cores) <= loky.cpu_count() else []
    threads = str(max(loky.cpu_count() // number, 1))
    # The threads of OpenBLAS spin while they wait, and JAX would give most of a GPU to one worker.
    wanted = {"OPENBLAS_NUM_THREADS": threads, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    common = {name: x for name, x in wanted.items() if name not in os.environ}
    common["PYTHONUNBUFFERED"] = "1"
    common["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # It would take compiled programs for a leak.
    if backend == "cpu":
        each = [{"JAX_PLATFORMS": "cpu"}] * number
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = visible.split(",") if visible else [str(x.local_hardware_id) for x in devices]
        each = [{"CUDA_VISIBLE_DEVICES": ids[i % len(devices)]} for i in range(number)]
    own = [cores[i * len(cores) // number : (i + 1) * len(cores) // number] for i in range(number)]
    # With more workers than cores, none is pinned.
    return [Share(x * (number <= len(cores)), common | y) for x, y in zip(own, each, strict=True)]


class LocalWorkers(Executor):
    """Each worker is a pool of its own, since one that dies would break a pool that it shared."""

    def __init__(self, shares: list[Share]) -> None:
        self._shares, self._threads = shares, ThreadPoolExecutor(len(shares))
        self._pools: dict[int, Any] = {}
        self._ids, self._busy = dict[int, Future[int]](), dict[int, Future[Any]]()
        self._idle, self._lock, self._is_open = queue.SimpleQueue[int](), threading.Lock(), True
        for index in range(len(shares)):
            self._idle.put(index)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._on_a_worker, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Interrupt the busy workers, so that a run writes its checkpoint, and then end them."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_open, busy = False, dict(self._busy)
            try:
                for process in (self._ids[index] for index in busy):
                    with contextlib.suppress(OSError, TimeoutError, loky.BrokenProcessPool):
                        os.kill(process.result(timeout=0), signal.SIGTERM)
                futures.wait([x for i, x in busy.items() if self._ids[i].done()], _GRACE)
            finally:  # A second Ctrl-C does not wait.
                for index, pool in self._pools.items():
                    pool.shutdown(wait=index in busy, kill_workers=index in busy)

    def _on_a_worker(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        import jax

        share = self._shares[index := self._idle.get()]
        try:
            if share.device is not None:
                with jax.default_device(share.device):
                    return function(*args, **kwargs)
            with self._lock:
                if index not in self._pools and self._is_open:
                    self._pools[index] = _pool(share)
                    # A pool's first job gives the process id, which `shutdown` needs for its
                    # signal.
                    self._ids[index] = self._pools[index].submit(os.getpid)
                future = self._pools[index].submit(_interruptible, function, args, kwargs)
                self._busy[index] = future
            return future.result()
        except loky.BrokenProcessPool:
            with self._lock:
                self._pools.pop(index).shutdown()
            raise ChildProcessError(
                "Its worker was killed, perhaps for lack of memory. If so, use fewer workers."
            ) from None
        finally:
            self._busy.pop(index, None)
            self._idle.put(index)


def _pool(share: Share) -> Any:
    import jax

    config: Any = jax.config
    variables = {"JAX_ENABLE_COMPILATION_CACHE": str(config.jax_enable_compilation_cache)}
    if config.jax_compilation_cache_dir:
        variables["JAX_COMPILATION_CACHE_DIR"] = config.jax_compilation_cache_dir
    return loky.ProcessPoolExecutor(
        1,
        context=LokyContext(),
        initializer=_set_up,
        initargs=(share.cores, os.getpid()),
        env=share.variables | variables,
    )


def _interruptible(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # SIGTERM then acts as Ctrl-C does, on which `train` writes its checkpoint.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with interruptible(signal.SIGTERM):
            return function(*args, **kwargs)
    except KeyboardInterrupt:  # In the parent it would pass for Ctrl-C, and stop the others.
        raise InterruptedError("Its worker was told to stop.") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _set_up(cores: list[int], parent: int) -> None:
    """Leave Ctrl-C to the parent, never outlive it, and share what is compiled."""

    def follow_parent() -> None:
        # When the parent dies, even by SIGKILL, the system gives this process another.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if cores:  # XLA sizes its pool of threads by these.
        os.sched_setaffinity(0, cores)
    if os.name == "posix":
        threading.Thread(target=follow_parent, daemon=True).start()

    import jax

    from .._execution.programs import cache_programs, ignore_cache_errors

    cache_programs()
    ignore_cache_errors()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

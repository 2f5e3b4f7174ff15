"""Refusing to compute in a forked process, where JAX would wait for threads that are gone."""

import os
import sys

_was_running = _is_stranded = False


def require_threads() -> None:
    if _is_stranded:
        raise RuntimeError(
            "This process was forked after JAX had started. JAX's threads do not survive a fork, "
            'so this call would hang. Start workers with "spawn", as in '
            'multiprocessing.get_context("spawn") or DataLoader(multiprocessing_context="spawn"), '
            "or make the call in the main process."
        )


def _before_fork() -> None:
    global _was_running
    # Every public way to ask would start JAX.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _was_running = bridge is not None and bridge.backends_are_initialized()


def _in_child() -> None:
    global _is_stranded
    _is_stranded = _was_running


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)

"""A Ctrl-C that lands in a finaliser, where Python drops it, still stops the work."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import lmtheory as lt
from lmtheory._cli.report import command, plan
from lmtheory._interrupts import interruptible
from lmtheory._sweeps import local


class Signalled:
    """Its signal is handled inside its finaliser, as a real one is in JAX's callback."""

    def __init__(self, number=signal.SIGINT):
        self.number = number

    def __del__(self):
        signal.raise_signal(self.number)


def lose_a_signal(number=signal.SIGINT):
    Signalled(number)
    for _ in range(1000):
        time.sleep(0.01)
    return {"y": 0}


@pytest.fixture(autouse=True)
def lost(monkeypatch):
    """What reaches the hook outside ours. A background job inherits an ignored SIGINT."""
    before, seen = signal.signal(signal.SIGINT, signal.default_int_handler), []
    monkeypatch.setattr(sys, "unraisablehook", lambda x: seen.append(x.exc_type))
    yield seen
    signal.signal(signal.SIGINT, before)


def test_python_does_drop_it(lost):
    Signalled()
    assert lost == [KeyboardInterrupt]


def test_it_is_raised_inside_work_that_ends_at_once(lost):
    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt), interruptible(), interruptible():
        Signalled()
    assert (lost, sys.unraisablehook) == ([], hook)


def test_other_errors_and_other_threads_are_left_alone(lost):
    def hook_inside():
        with interruptible():
            return sys.unraisablehook

    with interruptible():
        Signalled("no signal")
    assert lost == [TypeError]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(hook_inside).result() is sys.unraisablehook


def test_a_sweep_stops(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        lt.sweep(lambda x: lose_a_signal(), {"x": [0]}, tmp_path, workers=0)
    assert "Stopped with 0 of 1 kept" in capsys.readouterr().err


def test_the_report_stops(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "_experiment", lambda *_, **__: lose_a_signal())
    with pytest.raises(KeyboardInterrupt):
        command.run(tmp_path, [next(iter(plan.SECTIONS))], 0, False, 1)
    assert "Stopped with 0 of" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot handle SIGTERM")
def test_a_worker_stops_even_inside_work_that_listens_for_ctrl_c():
    def job():
        with interruptible():
            lose_a_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with pytest.raises(InterruptedError, match="told to stop"):
        local._interruptible(job, (), {})


def test_training_stops_and_keeps_its_checkpoint(tmp_path):
    language, key = lt.zoo.markov_pool(2, 3), jax.random.key(0)
    model = lt.nn.Transformer(3, 4, width=4, depth=1, heads=1, key=key)
    options = {"length": 4, "steps": 4, "records": 2, "key": key, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        lt.nn.train(
            model,
            language,
            callback=lambda step, *_: step == 2 and lose_a_signal(),
            checkpoint=tmp_path / "run",
            **options,
        )
    assert lt.load(tmp_path / "run").history["step"][-1] == 2

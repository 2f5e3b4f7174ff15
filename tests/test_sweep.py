"""`lt.sweep`: its table, what it reuses, and what survives a failure."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64
from lmtheory._sweeps import local
from lmtheory._sweeps.fingerprint import Fingerprint

from .test_report import HEARING_CTRL_C

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture
def sweep(tmp_path):
    return functools.partial(lt.sweep, folder=tmp_path / "results", workers=0, progress=False)


def lists(table):
    return {name: column.tolist() for name, column in table.items()}


def script(tmp_path, code, name="script.py"):
    (tmp_path / name).write_text(textwrap.dedent(code))
    return [sys.executable, str(tmp_path / name)]


def output(command, tmp_path):
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_table_has_the_settings_beside_the_results_in_order(sweep):
    def curve(size, name):
        return {"step": np.arange(size), "total": jax.numpy.float32(size), "tag": name * 2}

    table = sweep(curve, {"size": np.array([2, 0, 1]), "name": ["a", "bb"]})
    assert lists(table) == {
        "size": [2, 2, 2, 2, 1, 1],
        "name": ["a", "a", "bb", "bb", "a", "bb"],
        "step": [0, 1, 0, 1, 0, 0],
        "total": [2, 2, 2, 2, 1, 1],
        "tag": ["aa", "aa", "bbbb", "bbbb", "aa", "bbbb"],
    }
    grid = [{"a": 2}, {"a": 0.5, "b": (1, 2)}]
    table = sweep(lambda a, b=None: pd.DataFrame({"a": [a], "name": ["x"]}), grid)
    assert lists(table) == {"a": [2, 0.5], "b": [None, (1, 2)], "name": ["x", "x"]}


def test_the_table_is_averaged_and_drawn(sweep):
    grid = {"shape": [(1, 2), (3, 4)], "pool": [1, 2], "seed": range(3)}
    table = sweep(lambda shape, pool, seed: {"kl": sum(shape) * pool + seed}, grid)
    mean = lt.across_seeds(table, by=["shape", "pool"], run="seed")
    assert (mean["kl"].tolist(), mean["kl_low"].tolist()) == ([4, 7, 8, 15], [3, 6, 7, 14])
    lines = lt.plot.curves(mean, "kl", x="pool", by="shape").get_lines()
    assert [line.get_ydata().tolist() for line in lines] == [[4, 7], [8, 15]]
    lines = lt.plot.curves(table, "kl", x="pool", by=["shape", "seed"]).get_lines()
    assert (len(lines), lines[-1].get_ydata().tolist()) == (6, [9, 16])


text = st.text(st.characters(exclude_characters="\0"), max_size=5)
values = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | text, st.lists)


@given(value=values, numbers=st.lists(st.floats(width=32), min_size=1), name=text)
def test_what_is_read_back_is_what_was_returned(tmp_path, value, numbers, name):
    calls, result = [], {"x": np.array(numbers, np.float32), f"={name}": name, "ok": True}

    def function(value):
        calls.append(value)
        return result

    shutil.rmtree(tmp_path)
    first, again = (lt.sweep(function, [{"value": value}], tmp_path, workers=0) for _ in range(2))
    assert repr(calls) == repr([value])
    assert list(first) == list(again)
    for column in result:
        np.testing.assert_array_equal(again[column], first[column], strict=True)


def test_only_new_and_damaged_settings_run(sweep, tmp_path):
    calls = []

    def function(a, b=0):
        calls.append(a)
        return {"kind": type(a).__name__}

    sweep(function, {"a": [1, 1], "b": [0]})
    table = sweep(function, {"b": [0], "a": [np.int32(1), 1.0, True, "1"]})
    assert table["kind"].tolist() == ["int", "float", "bool", "str"]
    assert len(calls) == 4
    (path,) = (x for x in tmp_path.rglob("*.json") if b'["int"]' in x.read_bytes())
    whole = path.read_bytes()
    assert json.loads(whole)["setting"] == {"a": 1, "b": 0}
    for damaged in b"", b"\xff", b"[]", whole[:-1], whole.replace(b'["int"]', b'["str"]'):
        path.write_bytes(damaged)
        assert sweep(function, {"a": [1], "b": [0]})["kind"].tolist() == ["int"]
    assert len(calls) == 9


SOURCE = """
import dataclasses, functools, equinox as eqx, jax, numpy as np, optax, lmtheory as lt
STEPS, NAMES, CONFIG, UNUSED = 100, {"a", "b"}, {"rate": [0.1]}, 7
LANGUAGE, ADAM, TABLE = lt.zoo.markov_pool(2, 3), optax.adam(0.003), np.arange(5000)
class Layer(eqx.Module):
    size: int = 11
    @property
    def twice(self): return 2 * self.size
@jax.jit
def helper(x): return x ** 3
@functools.cache
def again(n): return again(n - 1) if n else 13
def make(scale):
    def function(x, shift=17):
        '''A docstring.'''
        options = dict(width=x)  # A comment.
        return [helper(y) < STEPS for y in NAMES], CONFIG, \\
            LANGUAGE, ADAM, TABLE, Layer, again(scale)
    return function
function = functools.partial(make(19), 23)
"""


def digest(source):
    exec(source, space := {"__name__": "__main__"})
    return Fingerprint(space["function"]).digest


def test_a_function_is_known_by_its_code_and_all_that_it_refers_to():
    same = [
        ("\nimport", "\n\n\nimport"),
        ("A comment", "No"),
        ("A docstring", "No"),
        (", 7", ", 8"),
    ]
    other = [
        *[("100", "101"), ('"b"', '"c"'), ("0.1", "0.2"), ("pool(2", "pool(3"), ("0.003", "0.004")],
        *[("np.arange(5000)", "np.arange(5000) + (np.arange(5000) == 2500)"), ("11", "12")],
        *[("2 * self", "3 * self"), ("** 3", "** 4"), ("13", "14"), ("17", "18"), ("19", "20")],
        *[("23", "24"), ("width=", "depth="), ("< STEPS", "> STEPS"), ("adam(", "lion(")],
    ]
    for old, new in same + other:
        assert SOURCE.count(old) == 1, old
        assert (digest(SOURCE.replace(old, new)) == digest(SOURCE)) == ((old, new) in same), new


HIDDEN = {
    "a method under jit": """
        class Layer(eqx.Module):
            @eqx.filter_jit
            def __call__(self): return VALUE
        function = lambda: Layer()()""",
    "a converter": """
        class Layer(eqx.Module):
            size: int = eqx.field(converter=lambda x: VALUE)
        function = lambda: Layer(1)""",
    "a named partial": "function = functools.update_wrapper(functools.partial(max, VALUE), max)",
    "a backward rule": """
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, g: (VALUE * g,))
        function = lambda: rule(1.0)""",
    "an attribute": """
        config = dataclasses.make_dataclass("Config", [], namespace={"__module__": "mine"})()
        config.steps = VALUE
        function = lambda: config.steps""",
    "a function's attribute": "function = lambda: function.size; function.size = VALUE",
    "one of several": """
        first, second = (lambda: 0, lambda: 1), lambda: 2
        chosen = [*first, second][VALUE]
        function = lambda: (first, second, chosen)""",
    "a proxy": "config = types.MappingProxyType({1: VALUE}); function = lambda: config",
    "a mask": "table = np.ma.masked_equal([1, 2], VALUE); function = lambda: table",
    "a name": """
        def small(): return VALUE
        function = lambda name: globals()[name]()""",
    "a module passed on": """
        config = types.ModuleType("config"); config.SIZE = VALUE
        function = lambda name: getattr(config, name)""",
    "a list that is also read": "log = [VALUE]; function = lambda: log.append(log[0])",
}


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_a_change_is_found_wherever_it_hides(source):
    start = "import dataclasses, functools, types, equinox as eqx, jax, numpy as np\n"
    found = [digest(start + textwrap.dedent(source).replace("VALUE", x)) for x in "112"]
    assert found[0] == found[1] != found[2]


def test_a_module_that_is_imported_late_is_followed_to_its_own_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script(tmp_path, "from deep import SIZE\ndef size(): return SIZE", "late.py")
    for statement in "import late", "from late import size":
        found = []
        for size in 1, 1, 2:
            script(tmp_path, f"SIZE = {size}", "deep.py")
            found.append(digest(f"def function():\n {statement}\n import torch, no_such_module"))
            del sys.modules["late"], sys.modules["deep"]
        assert found[0] == found[1] != found[2]


def test_the_state_of_a_global_generator_is_no_part_of_a_function():
    source = (
        "from scipy.stats import norm; from random import random; function = lambda: norm, random"
    )
    before = digest(source)
    exec(f"{source}; norm.rvs(); random()", {})
    assert digest(source) == before


def test_a_changed_function_or_precision_runs_again_and_the_old_results_stay(sweep, capsys):
    def scaled(scale):
        return lambda x: {"y": scale * x, "bits": jax.numpy.zeros(()).itemsize, "at": time.time()}

    first = sweep(scaled(2), {"x": [1]})
    assert sweep(scaled(3), {"x": [1]}, progress=True)["y"] == 3
    assert "The function has changed, so 1 earlier results stay" in capsys.readouterr().err
    with with_x64(False), ThreadPoolExecutor(1) as threads:
        assert sweep(scaled(2), {"x": [1]}, executor=threads, workers=None)["bits"] == 4
    assert lists(sweep(scaled(2), {"x": [1]})) == lists(first)


def test_a_failure_loses_nothing_else_and_is_tried_again(sweep, tmp_path):
    calls = []

    def function(x):
        calls.append(x)
        if x % 2 and not (tmp_path / "mended").exists():
            raise ZeroDivisionError("No luck.") if x == 1 else SystemExit(3)
        return {"y": -x}

    with pytest.raises(lt.SweepFailed, match=r"(?s)2 of 4 .*x=1: ZeroDiv.*x=3: SystemExit") as info:
        sweep(function, {"x": range(4)})
    assert lists(info.value.table) == {"x": [0, 2], "y": [0, -2]}
    assert [setting for setting, _ in info.value.failures] == [{"x": 1}, {"x": 3}]
    assert "in function" in info.value.failures[0][1]
    (tmp_path / "mended").touch()
    assert sweep(function, {"x": range(4)})["y"].tolist() == [0, -1, -2, -3]
    assert calls == [0, 1, 2, 3, 1, 3]


def test_two_sweeps_on_one_folder_share_the_work(tmp_path):
    calls = []

    def function(x):
        calls.append(x)
        time.sleep(0.05)
        return {"y": x}

    def one(_):
        with ThreadPoolExecutor(2) as threads:
            return lt.sweep(function, {"x": range(8)}, tmp_path, executor=threads)["y"].tolist()

    with ThreadPoolExecutor(2) as both:
        assert list(both.map(one, range(2))) == [list(range(8))] * 2
    assert sorted(calls) == list(range(8))


def test_a_result_is_kept_where_the_worker_has_no_disk_and_no_locks(sweep, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(38, "Function not implemented")

    from lmtheory._sweeps import job

    write, main = job.write_atomically, threading.current_thread()
    monkeypatch.setattr(job.filelock, "FileLock", refuse)
    monkeypatch.setattr(
        job,
        "write_atomically",
        lambda *x: (write if threading.current_thread() is main else refuse)(*x),
    )
    with ThreadPoolExecutor(1) as threads:
        sweep(lambda x: {"y": x}, {"x": [1, 2]}, executor=threads, workers=None)
    assert len(list(tmp_path.rglob("*.json"))) == 2


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"x": [1, optax.adam(0.1)]}, "'x' holds a GradientTransformation.* cannot be stored"),
        ([{"x": 1}, {"x": np.ones(2)}], "'x' holds a ndarray"),
        ({"x": [abs]}, "cannot be stored"),
        ({"x": "lstm"}, "'x' must be a list of the values to try"),
        ({"x": {1, 2}}, "but is a set"),
        ({"x": []}, "has 0 settings"),
        ({"x": range(10**6), "y": range(10**6)}, "may have 1 to 100,000"),
        ([1, 2], "dict of lists or a list of dicts"),
        ([{"x": 1}, {"z": 1}], "cannot be called with z=1"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(grid, message, sweep, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(lambda x: pytest.fail("It ran."), grid)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"z": 1}, "unlike columns: 'y' holds numbers with x=0, and nothing with x=1"),
        ({"y": "a"}, "'y' holds numbers with x=0, and text with x=1"),
        ({"y": [1, 2], "z": [1]}, "columns of unlike lengths"),
        ({"y": np.ones((2, 2))}, r"ndarray of shape \(2, 2\) as 'y'"),
        ({"y": None}, "a NoneType as 'y'"),
        ({"y": 1, "x": 5}, "other values as 'x'"),
        (None, "returned nothing"),
        (0.5, "returned a float"),
    ],
)
def test_a_bad_result_stops_the_sweep_at_once(second, message, sweep):
    calls = []
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(lambda x: calls.append(x) or (second if x else {"y": 0}), {"x": range(5)})
    assert calls == [0, 1]


def test_other_bad_arguments_are_named(sweep, tmp_path):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent to a worker.*lock"):
        sweep(lambda x: {"y": lock.locked()}, {"x": [1]}, workers=None)
    with pytest.raises(TypeError, match="pass workers="):
        sweep(dict, {"x": [1]}, executor=4)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match="file"):
        sweep(dict, {"x": [1]}, folder=tmp_path / "file")


def test_workers_divide_the_cores_or_the_accelerators(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6, 7}, raising=False)
    monkeypatch.setattr(local.loky, "cpu_count", lambda: 4)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert [x.cores for x in local.shares(9, None)] == [[4], [5], [6], [7]]
    assert [x.cores for x in local.shares(2, None)] == [[4, 5], [6, 7]]
    assert [x.cores for x in local.shares(9, 5)] == [[]] * 5
    cards = [SimpleNamespace(local_hardware_id=i) for i in range(2)]
    monkeypatch.setattr(jax, "local_devices", lambda: cards)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert [x.variables["CUDA_VISIBLE_DEVICES"] for x in local.shares(9, None)] == ["3", "1"]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert [x.device for x in local.shares(9, None)] == cards


def fragile(x):
    if x == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"log_prob": lt.zoo.markov_pool(2, 3).log_prob([x % 3]), "process": os.getpid()}


def check_survivors(error):
    assert [setting for setting, _ in error.failures] == [{"x": 1}]
    assert error.table["x"].tolist() == [0, 2, 3]
    assert os.getpid() not in error.table["process"]
    expected = lt.zoo.markov_pool(2, 3).log_prob([[0], [2], [0]])
    np.testing.assert_allclose(error.table["log_prob"], expected, rtol=1e-12)  # In float64.


@pytest.mark.slow
@posix
def test_a_killed_worker_loses_only_its_own_setting(tmp_path):
    with pytest.raises(lt.SweepFailed, match=r"x=1: .*Its worker was killed") as info:
        lt.sweep(fragile, {"x": range(4)}, tmp_path)
    check_survivors(info.value)


@pytest.mark.slow
@posix
def test_on_a_dask_cluster(tmp_path):
    distributed, dask = pytest.importorskip("distributed"), pytest.importorskip("dask")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(local_directory=tmp_path / "dask", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        table = lt.sweep(fragile, {"x": [0, 2, 3]}, tmp_path, executor=client.get_executor())
        with pytest.raises(lt.SweepFailed, match="x=1: KilledWorker") as info:
            lt.sweep(fragile, {"x": range(4)}, tmp_path, executor=client)
    check_survivors(info.value)
    assert lists(info.value.table) == lists(table)


@pytest.mark.slow
@posix
def test_with_submitit(tmp_path):
    executor = pytest.importorskip("submitit").AutoExecutor(tmp_path / "logs", cluster="local")
    with pytest.raises(lt.SweepFailed, match="x=1: UncompletedJobError") as info:
        lt.sweep(fragile, {"x": range(4)}, tmp_path, executor=executor)
    check_survivors(info.value)


@pytest.mark.slow
def test_a_lambda_runs_in_a_pool_of_the_standard_library(tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        table = lt.sweep(lambda x: {"y": x + 1}, {"x": [1, 2]}, tmp_path, executor=pool)
    assert table["y"].tolist() == [2, 3]


@pytest.mark.slow
def test_a_script_with_its_own_model_needs_no_guard_and_is_known_in_the_next_process(tmp_path):
    command = script(
        tmp_path,
        """
        import functools, equinox as eqx, jax, lmtheory as lt, optax

        class Base(eqx.Module):
            table: jax.Array
            def next_log_probs(self, tokens):
                return self.table[jax.numpy.pad(tokens, ((0, 0), (1, 0)))]

        class Bigram(Base):
            size: int = eqx.field(static=True, default=3)
            def __init__(self):
                self.table = jax.numpy.zeros((Bigram.size, 3))
            def next_log_probs(self, tokens):
                return jax.nn.log_softmax(super().next_log_probs(tokens))

        language, start, names, adam = lt.zoo.mess3(), Bigram(), {"a", "b", "c"}, optax.adam(0.1)

        @functools.cache
        def size(): return len(names)

        def trial(seed):
            print("running", size(), type(start) is Bigram)
            options = {"length": 4, "steps": 5, "key": jax.random.key(seed), "optimizer": adam}
            return lt.nn.train(start, language, **options).history

        table = lt.sweep(trial, {"seed": [0]}, "results", progress=False)
        language.posterior("A B")
        print(lt.sweep(trial, {"seed": [0]}, "results")["kl"].tolist(), flush=True)
        """,
    )
    running, result = output(command, tmp_path).splitlines()
    assert running == "running 3 True"
    assert output(command, tmp_path) == result


@pytest.mark.slow
def test_a_worker_runs_what_this_process_holds_or_says_that_it_cannot(tmp_path):
    script(tmp_path, "SHIFT = 0\ndef shifted(x): return x + SHIFT", "tools.py")
    source = "import tools\nSCALE = 1\ndef trial(x): return {'y': tools.shifted(SCALE * x)}"
    script(tmp_path, source, "study.py")
    command = script(
        tmp_path,
        """
        import lmtheory as lt, study, tools
        study.SCALE = 5
        print(lt.sweep(study.trial, {"x": [1]}, "results")["y"])
        try:
            lt.sweep(study.trial, {"x": [None]}, "results")
        except lt.SweepFailed as error:
            print("study.py" in str(error))
        tools.SHIFT = 1
        try:
            lt.sweep(study.trial, {"x": [1]}, "results")
        except lt.SweepFailed as error:
            print("A worker imported tools, and found other code or values" in str(error))
        """,
    )
    assert output(command, tmp_path) == "[5]\nTrue\nTrue"


@pytest.mark.slow
@posix
@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_an_interrupted_sweep_leaves_no_worker_and_resumes(how, tmp_path):
    command = script(
        tmp_path,
        """
        import os, time, lmtheory as lt
        def trial(x):
            try:
                print(x)
                while x > 0 and not os.path.exists("go"):
                    time.sleep(0.05)
            except KeyboardInterrupt:  # Where `train` writes its checkpoint.
                open("warned", "w").close()
                raise
            return {"y": x}
        print(lt.sweep(trial, {"x": range(3)}, "results", workers=1)["y"])
        """,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    hearing = [sys.executable, "-c", HEARING_CTRL_C, *command]
    with subprocess.Popen(hearing, start_new_session=True, **pipes) as run:
        next(line for line in run.stdout if line == "1\n")
        os.killpg(run.pid, signal.SIGINT) if how == "Ctrl-C" else run.kill()
        said = run.communicate(timeout=60)[1]  # This ends only when the workers have gone too.
    if how == "Ctrl-C":
        assert "Stopped with 1 of 3 kept. The same call resumes.\n  x=1: Not finished." in said
        assert (tmp_path / "warned").exists()
    (tmp_path / "go").touch()
    assert output(command, tmp_path) == "1\n2\n[0 1 2]"


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_keeps_results_when_a_cell_is_run_again(tmp_path, monkeypatch):
    nbclient, new = pytest.importorskip("nbclient"), pytest.importorskip("nbformat").v4
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    cell = "def trial(x): return {'at': time.time()}\nlt.sweep(trial, {'x': [1, 2]}, 'results')"
    cells = [new.new_code_cell(x) for x in ("import time, lmtheory as lt", cell, cell)]
    notebook = nbclient.execute(new.new_notebook(cells=cells), cwd=str(tmp_path))
    first, again = ([x.data for x in cell.outputs if "data" in x] for cell in notebook.cells[1:])
    assert "max='2' value='2'" in first[0]["text/html"]
    assert first[-1] == again[-1]

"""The cache of compiled programs: it saves work, stays small, and can never cost an answer."""

import os
import subprocess
import sys

import pytest

from lmtheory._execution import programs

SCRIPT = """
import jax, lmtheory as lt
assert jax.config.jax_compilation_cache_dir is None
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
print(lt.cache_programs() is not None, jax.jit(lambda x: x * 7)(6), sum(hits))
"""


def run(home, *arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    variables = kept | {"HOME": str(home), "XDG_CACHE_HOME": str(home)} | variables
    command = [sys.executable, *(arguments or ["-c", SCRIPT])]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout.split()


def kept(home):
    return sorted(home.rglob("*-cache"))


@pytest.mark.slow
def test_a_later_process_reuses_programs_and_replaces_one_that_was_cut_short(tmp_path):
    assert run(tmp_path) == ["True", "42", "0"]
    assert run(tmp_path) == ["True", "42", "1"]
    (program,) = kept(tmp_path)
    for size in 100, 0:
        program.write_bytes(program.read_bytes()[:size])
        assert [run(tmp_path), run(tmp_path)] == [["True", "42", "0"], ["True", "42", "1"]]


@pytest.mark.slow
def test_it_can_be_turned_off_or_have_nowhere_to_go(tmp_path):
    assert run(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false") == ["False", "42", "0"]
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert run(tmp_path / "file") == ["False", "42", "0"]


@pytest.mark.slow
def test_a_command_keeps_its_programs(tmp_path):
    (tmp_path / "texts.txt").write_text("Tesla was inventor\n")
    command = "-c", "from lmtheory._cli.app import main; main()", "posterior", "einstein"
    first = run(tmp_path, *command, tmp_path / "texts.txt")
    before = kept(tmp_path)
    assert before
    assert run(tmp_path, *command, tmp_path / "texts.txt") == first
    assert kept(tmp_path) == before


def test_a_cache_that_the_user_chose_is_left_alone(tmp_path):
    assert str(programs.cache_programs(tmp_path)) == os.environ["JAX_COMPILATION_CACHE_DIR"]
    assert not list(tmp_path.iterdir())


def test_the_programs_used_longest_ago_go_first_and_nothing_else_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "MOST_BYTES", 25)
    names = "programs-a/old-cache", "programs-b/mid-cache", "programs-a/new-cache", "mine/my-cache"
    for used, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used % 3, 0))
    programs._prune(tmp_path)
    assert {path.name for path in kept(tmp_path)} == {"mid-cache", "new-cache", "my-cache"}

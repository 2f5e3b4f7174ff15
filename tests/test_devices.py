"""Four devices, in one process and in two."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import lmtheory as lt

from . import compiler
from .families import coins, exhaustive

ROOT = Path(__file__).parent.parent
EXAMPLE = ["examples/distributed.py", "--tasks", 101, "--steps", 2]

PROGRAM = """
import sys
import jax

folder, parts, *cluster = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(cluster[1]), **options)

from tests import compiler

compiler.compile_quickly()
from tests import on_devices

on_devices.run(folder, parts)
"""


def together(*commands, **variables):
    """What each command prints. If one fails, the others are ended rather than left waiting."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | compiler.UNTUNED | variables
    with contextlib.ExitStack() as stack:
        runs = [
            subprocess.Popen([sys.executable, *map(str, x)], env=environment, **options)
            for x in commands
        ]
        for run in runs:
            stack.callback(run.kill)
        outputs = [run.communicate(timeout=900) for run in runs]
    assert [run.returncode for run in runs] == [0] * len(runs), "".join(err for _, err in outputs)
    return [[x for x in out.splitlines() if not x.startswith("[Gloo]")] for out, _ in outputs]


def free_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        return own.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts", ["rate-carry,pool,blocks,prompts,urns,paths", exhaustive("sparse-hmm,own,training")]
)
def test_four_devices(parts, tmp_path):
    (lines,) = together(["-c", PROGRAM, tmp_path, parts])
    assert lines == parts.split(",")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "written"),
    [("own,training", "run"), exhaustive("pool,paths", "process-0.safetensors")],
)
def test_two_processes(parts, written, tmp_path):
    command = ["-c", PROGRAM, tmp_path, parts, free_port()]
    for lines in together([*command, 0], [*command, 1]):
        assert lines[-1] == parts.split(",")[-1]
    assert [path.name for path in tmp_path.iterdir()] == [written]


@pytest.mark.slow
def test_the_example(tmp_path):
    (lines,) = together([*EXAMPLE, tmp_path])
    assert lines[0] == "101 tasks on 1 devices"
    assert lt.load(tmp_path / "model.safetensors").max_length == 32


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_example_says_the_same_in_two_processes(tmp_path):
    (alone,) = together([*EXAMPLE, tmp_path / "one"])
    address = f"127.0.0.1:{free_port()}"
    command = [*EXAMPLE, tmp_path / "two", "--coordinator", address, "--processes", 2]
    first, second = together(*([*command, "--process", i] for i in (0, 1)), JAX_NUM_CPU_DEVICES="2")
    assert first[-3:] == ["101 tasks on 4 devices", *alone[1:]]
    assert not any("tasks" in line for line in second)
    assert lt.load(tmp_path / "two" / "model.safetensors").max_length == 32


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="not a Product"):
        lt.shard(lt.paths.Product([[1.0]]))
    with pytest.raises(TypeError, match="list of devices"):
        lt.shard(coins(), 4)

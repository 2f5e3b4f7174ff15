"""Files and draws from a release stay as they were. What a release recorded is never rewritten."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import lmtheory as lt
from lmtheory.nn._training import train as _train

from . import released

DATA = Path(__file__).parent / "data"


def test_released_files_are_unchanged():
    listed = dict(
        line.split()[::-1] for line in (DATA / "released.sha256").read_text().splitlines()
    )
    found = [*DATA.glob("*-v1.*"), *DATA.glob("*-0.2.0.*")]
    assert {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in found} == listed


@pytest.mark.slow
@pytest.mark.parametrize("name", released.draws())
def test_keys_and_seeds_keep_their_draws(name, dtype):
    recorded = json.loads((DATA / "draws-v1.json").read_text())[name]
    assert np.ravel(released.draws()[name](jax.random.key(0))).tolist() == recorded


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_a_released_checkpoint_resumes_to_the_released_result(tmp_path, monkeypatch):
    starts, run = [], _train.Run
    monkeypatch.setattr(_train, "Run", lambda start, *x: starts.append(start) or run(start, *x))
    ours = released.small_run(shutil.copy(DATA / "checkpoint-v1.safetensors", tmp_path))
    theirs = lt.load(DATA / "resumed-v1.safetensors")
    assert ([start.step for start in starts], ours.step) == ([4], 8)
    jax.tree.map(  # Another processor rounds differently, and four steps amplify that.
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4),
        *((x.model, x.snapshots, x.history, x.losses) for x in (ours, theirs)),
    )

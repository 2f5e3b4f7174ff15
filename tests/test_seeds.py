"""Tables of several runs are matched by their settings."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt

SHUFFLED = {"run": [0, 0, 1, 1], "alpha": [0.1, 1, 1, 0.1], "kl": [0.5, 0.1, 0.1, 0.5]}


def combined(*tables, **options):
    return {name: x.tolist() for name, x in lt.across_seeds(*tables, **options).items()}


def test_seeds_combine_into_bands():
    history = {
        "run": [0, 1, 0, 1],
        "step": [0, 0, 5, 5],
        "kl": [1.0, 3, 0.5, 0.5],
        "kl_low": [0.0] * 4,
    }
    expected = {"step": [0, 5], "kl": [2, 0.5], "kl_low": [1, 0.5], "kl_high": [3, 0.5]}
    assert combined(history) == expected | {"runs": [2, 2]}
    assert combined([{"kl": [1.0, 2]}, {"kl": [3.0, 2]}])["kl"] == [2, 2]
    in_order = SHUFFLED | {"alpha": [0.1, 1, 0.1, 1], "kl": [0.5, 0.1, 0.4, 0.2]}
    assert combined(in_order)["alpha"] == [0.1, 1]


def test_rows_in_another_order_are_matched_by_their_settings():
    found = combined(SHUFFLED, by="alpha")
    assert (found["alpha"], found["kl"]) == ([0.1, 1], [0.5, 0.1])


@pytest.mark.parametrize(
    "tables",
    [
        SHUFFLED,
        SHUFFLED | {"kl": [0.5, 0.1, 0.5, 0.1]},
        SHUFFLED | {"alpha": [0.1, 1, 0.3, 3], "kl": [0.5, 0.1, 0.4, 0.2]},
        [{"step": [0]}, {"step": [1]}],
    ],
)
def test_settings_that_cannot_be_told_from_measurements_are_refused(tables):
    with pytest.raises(ValueError, match=r"unclear which columns name a row.*by="):
        lt.across_seeds(tables)


def test_a_missing_run_is_counted():
    runs = [{"step": [0], "kl": [3.0]}, {"step": [0, 5], "kl": [1.0, 0.5]}, {"step": [], "kl": []}]
    found = combined(runs)
    assert (found["step"], found["kl"], found["runs"]) == ([0, 5], [2, 0.5], [2, 1])


@given(st.data())
def test_it_equals_a_group_by(data):
    cells = [(seed, lr, name) for seed in range(3) for lr in (0.1, 0.2) for name in "ab"]
    kept = data.draw(st.lists(st.sampled_from(cells), min_size=1, unique=True))
    frame = pd.DataFrame(kept, columns=["seed", "lr", "name"])
    frame["right"] = np.random.default_rng(len(kept)).integers(10, size=len(kept))
    found = pd.DataFrame(lt.across_seeds(frame, by=["lr", "name"], run="seed"))
    expected = frame.groupby(["lr", "name"])["right"].agg(["mean", "min", "max", "size"])
    np.testing.assert_allclose(found.set_index(["lr", "name"]).sort_index(), expected)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="Unknown column 'alpah'"):
        lt.across_seeds(SHUFFLED, by="alpah")
    with pytest.raises(ValueError, match="several rows have the same"):
        lt.across_seeds(SHUFFLED | {"depth": [1] * 4}, by="depth")
    with pytest.raises(ValueError, match="'host' holds no numbers"):
        lt.across_seeds(SHUFFLED | {"host": list("aabb")}, by="alpha")
    with pytest.raises(ValueError, match="lists of one length"):
        lt.across_seeds([{"step": [0, 1], "kl": [0.5]}])

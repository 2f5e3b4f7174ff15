"""Priors over paths are matched to a language's tasks by name."""

import numpy as np
import pandas as pd
import pytest

import lmtheory as lt
from lmtheory import paths

from .test_labelled_tables import CHAIN, FIRST, MOVES, OPENING, SORTED, WORDS, assert_same

ROWS, FRAME = lt.NGramTasks(MOVES, order=0), CHAIN.loc[SORTED, SORTED]
LANGUAGE = lt.Language(ROWS, vocabulary=WORDS, task_names=WORDS, delimiter="fog")


@pytest.mark.parametrize(
    ("labelled", "plain"),
    [
        (lambda: paths.Markov(OPENING[::-1], FRAME, 3), lambda: paths.Markov(FIRST, MOVES, 3)),
        (lambda: paths.Product(CHAIN[SORTED]), lambda: paths.Product(MOVES)),
        (
            lambda: paths.Mixture(
                paths.Stationary(OPENING[::-1], 3), paths.Product(CHAIN[SORTED]), 0.1
            ),
            lambda: paths.Mixture(paths.Stationary(FIRST, 3), paths.Product(MOVES), 0.1),
        ),
    ],
)
def test_a_world_reads_its_prior_by_name(labelled, plain, tmp_path):
    lt.save(labelled(), tmp_path / "prior.safetensors")
    for prior in labelled(), lt.load(tmp_path / "prior.safetensors"):
        assert_same(paths.World(LANGUAGE, prior), paths.World(LANGUAGE, plain()))


@pytest.mark.parametrize("query_step", [0, "all"])
def test_a_world_reads_its_other_tables_by_name(query_step):
    found, expected = (
        paths.World(
            LANGUAGE,
            paths.Product([FIRST]),
            query_step=query_step,
            query_probs=table,
            step_tasks=[lt.NGramTasks(table, order=0)],
        )
        for table in (FRAME, MOVES)
    )
    assert_same(found, expected)


def test_a_step_table_is_matched_to_the_labels_of_its_prior():
    posterior = paths.Product([OPENING]).posterior(np.log(CHAIN.loc[["sun"], SORTED]))
    np.testing.assert_allclose(np.exp(posterior.log_evidence), FIRST @ MOVES[0], rtol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: lt.DirichletTasks(2, 1, x),
        lambda x: lt.SwitchingTasks(ROWS, x),
        lambda x: lt.ChangePointTasks(ROWS, x.to_frame()),
        lambda x: lt.Delimited(ROWS, every=1, kinds=x),
    ],
)
def test_names_are_refused_where_a_list_is_read_by_position(build):
    with pytest.raises(ValueError, match=r"labelled with names.*to_numpy"):
        build(pd.Series({"often": 0.9, "rarely": 0.1}))

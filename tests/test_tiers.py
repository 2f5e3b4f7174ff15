"""The cross-section that CI takes of a matrix of tests leaves no test and no value out."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from .tiers import cross_section

VALUES = st.sets(st.integers(0, 9), min_size=1)


@given(st.lists(st.tuples(VALUES, st.sets(st.sampled_from("ab"), min_size=1)), min_size=1))
def test_every_test_and_every_value_is_taken(axes):
    tests = [{(i, *x): set(x) for x in itertools.product(*each)} for i, each in enumerate(axes)]
    kept = cross_section(tests)
    values = {value for cases in tests for case in cases for value in case[1:]}
    assert {case[0] for case in kept} == set(range(len(tests)))
    assert {value for case in kept for value in case[1:]} == values
    assert len(kept) <= len(tests) + len(values)

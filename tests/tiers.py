"""Which tests a run takes: a cross-section of each matrix, or a share of the whole suite."""

import zlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--share", metavar="I/N", help="Run the I-th of N parts, each spread over the whole suite."
    )


@pytest.hookimpl(tryfirst=True)  # Before -m is applied.
def pytest_collection_modifyitems(config, items):
    tests = defaultdict(dict)
    for item in items:
        if item.get_closest_marker("matrix") and item.get_closest_marker("slow"):
            tests[item.path, item.originalname][item] = _values(item)
    kept = cross_section(tests.values())
    for item in (item for cases in tests.values() for item in cases if item not in kept):
        item.add_marker(pytest.mark.exhaustive)
    if share := config.getoption("--share"):
        part, parts = map(int, share.split("/"))
        items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % parts == part - 1]


def cross_section(tests):
    """Few cases, among which are one of every test and one with every value of every parameter.

    Each test is a dict from its cases to the sets of their values. The tests take turns, so that
    the values are spread over them.
    """
    tests, kept = list(tests), set()
    missing = {value for cases in tests for values in cases.values() for value in values}
    while missing:
        for cases in tests:
            best = max(cases, key=lambda case: len(cases[case] & missing))
            if cases[best] & missing or kept.isdisjoint(cases):
                kept.add(best)
                missing -= cases[best]
    return kept


def _values(item):
    """A name, such as a family's, is one value in all the tests."""
    return {
        (name, value if isinstance(value, str | type) else (item.originalname, repr(value)))
        for name, value in item.callspec.params.items()
    }

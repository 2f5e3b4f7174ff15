"""Demonstrations in the forms that data sets come in."""

import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmtheory as lt

ROWS = [("hot", "cold"), ("up, high", "down")]
RECORDS = [{"input": x, "target": y} for x, y in ROWS]
GLUE = [('"We won, he said', "1"), ("A plain row", "0"), ('and we left"', "1"), ('"Fine"', "0")]
CELLS = st.text('a", \n', max_size=5).map(lambda text: text.strip() or "a")


@pytest.fixture
def load(tmp_path):
    def load(name, content, *columns):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text, "utf-8")
        found = lt.pretrained.load_demonstrations(tmp_path / name, *columns)
        return [x if isinstance(x, str) else (x["input"], x["output"]) for x in found]

    return load


def unquoted(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", ["\t", "|"])
@pytest.mark.parametrize(
    "rows",
    [GLUE, GLUE[:2], [('"Yes," she said', "1")], [('A 5" disk', "1"), ('"Fine"', "0")]],
    ids=["closed later", "never closed", "closed early", "astray"],
)
def test_a_table_with_no_quoting_gives_every_row_as_written(rows, delimiter, load):
    table = [("sentence", "label"), *rows]
    assert load("dev.tsv", unquoted(table, delimiter), "sentence", "label") == rows
    flipped = unquoted([row[::-1] for row in table], delimiter)
    assert load("dev.tsv", flipped, "sentence", "label") == rows
    assert load("dev.tsv", unquoted(rows, delimiter), 0, 1) == rows


def test_a_quotation_that_is_open_for_a_whole_large_file(load):
    rows = [GLUE[0], *[GLUE[1]] * 20_000]
    assert load("dev.tsv", unquoted([("x", "y"), *rows]), "x", "y") == rows


@settings(max_examples=100)
@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=3),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_spreadsheet_s_quoted_tsv_is_read(load, rows, quoting):
    out, rows = io.StringIO(), [*rows, ("b", "c")]
    csv.writer(out, delimiter="\t", quoting=quoting).writerows([("x", "y"), *rows])
    assert load("sheet.tsv", out.getvalue(), "x", "y") == rows


def test_tabs_inside_a_quoted_cell_do_not_make_it_rows(load):
    code = "def f():\n\treturn 1"
    assert load("sheet.tsv", f'id\ty\n1\t"{code}"\n', "y") == [code]
    assert load("sheet.tsv", '"x"\t"y"\n"a\tb\nc"\t"1"\n', "x", "y") == [("a\tb\nc", "1")]


def test_a_short_row_inside_an_open_quotation_is_not_swallowed(load):
    text = 'x\ty\tnote\n"a\t1\tn\nb\t0\nc"\t1\tn\n'
    assert load("dev.tsv", text, "x", "y") == [('"a', "1"), ("b", "0"), ('c"', "1")]


@pytest.mark.parametrize(
    ("text", "columns"),
    [('x\ty\n"a ""b"""\t1\n"c\t0\nd"\t1\n', "xy"), ('x\na\n"c\nd"\n', "x")],
    ids=["signs of both", "one column"],
)
def test_quotes_that_can_be_read_two_ways_are_refused(text, columns, load):
    with pytest.raises(ValueError, match=r"line 3.*either one cell in quotes, or several rows"):
        load("dev.tsv", text, *columns)


def test_a_tsv_of_one_column_keeps_its_commas(load):
    assert load("dev.tsv", "text\nWell, yes\n", "text") == ["Well, yes"]
    assert load("dev.tsv", "Well\nWell, yes\n", 0) == ["Well", "Well, yes"]


def test_the_one_list_of_records_in_an_object(load):
    task = {"name": "opposites", "keywords": ["words"], "authors": [{"id": 1}], "examples": RECORDS}
    assert load("task.json", task, "input", "target") == ROWS
    assert load("task.json", task, "input") == [x for x, _ in ROWS]
    with pytest.raises(ValueError, match="item 1 of 'examples': there is no field 'label'"):
        load("task.json", task, "input", "label")
    with pytest.raises(ValueError, match="both 'train' and 'test'"):
        load("task.json", {"train": RECORDS, "test": RECORDS}, "input", "target")
    assert load("one.json", RECORDS[0] | {"others": RECORDS}, "input", "target") == ROWS[:1]


@pytest.mark.parametrize(
    "text",
    [
        'hot,cold\n"up, high",down\n',
        "\nhot;cold\nup, high;down\n",
        "hot\tcold\nup, high\tdown",
        json.dumps(ROWS),
    ],
)
def test_columns_by_number(text, load, tmp_path):
    assert load("rows", text, 0, 1) == ROWS
    assert load("rows", text, 1) == ["cold", "down"]
    source = '{ file = "rows", input = 1, output = 0 }'
    (tmp_path / "spec.toml").write_text(f'query = "q"\npool = {source}\n[tasks]\nx = "a"')
    assert lt.pretrained.Spec.load(tmp_path / "spec.toml").pool[0]["input"] == "cold"


@pytest.mark.parametrize("columns", [("input", "output"), (0, 1), ()])
def test_a_map_from_input_to_output(columns, load):
    assert load("map.json", dict(ROWS), *columns) == ROWS
    assert load("map.json", '{"a": 1, "a": 2}', *columns) == [("a", "1"), ("a", "2")]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("hot,cold\n", ("x", "y"), "If the file has no header, give the columns by number"),
        ("hot,cold\n", (1, 2), "no column 2: its first row has 2, and they are counted from 0"),
        ("hot,cold\n", ("hot", 1), "both columns by name or both by number"),
        ("hot,cold\n", (0, -1), "at least 0"),
        ("hot,cold\nup, high,down\n", (0, 1), "line 2: this row has 3 cells, and the first has 2"),
        ("a, b;1\nc, d;0\n", (0, 1), "at ',' or at ';'"),
        (RECORDS[0], ("text", "label"), "If it maps each input to its output.*If it is a record"),
        (RECORDS, (0, 1), "has no column 0. Name its fields"),
        (ROWS, ("x", "y"), "by number"),
        ({"a": ["b", "c"]}, (), "key 'a': column 1 must be text"),
        ("\n", (0, 1), "holds no demonstrations"),
    ],
)
def test_a_refusal_gives_the_cause(content, columns, message, load):
    with pytest.raises((ValueError, TypeError), match=message):
        load("rows", content, *columns)


def test_a_spec_reads_a_series_prior_by_name():
    def prior(index):
        return lt.pretrained.Spec({"x": "a", "y": "b"}, prior=pd.Series([0.75, 0.25], index)).prior

    assert (prior(["y", "x"]), prior(None)) == ((0.25, 0.75), (0.75, 0.25))
    with pytest.raises(ValueError, match="'z'"):
        prior(["z", "x"])

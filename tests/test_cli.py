"""The commands."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import lmtheory as lt
from lmtheory._cli import posterior
from lmtheory._cli.app import app
from lmtheory._io import sequences

from .families import assert_close

WEATHER = str(Path(__file__).parent / "data" / "weather.toml")
LINES = ["sun rain ; rain", "brûme", "sun ; sun"]
RECORDS = [{"id": [1, 2], "text": line} for line in LINES]
HOSTILE = ["<script>", "[red]", "$x$", "=1+1", "_:smile:"]


def invoke(*args, stdin=None):
    return CliRunner().invoke(app, list(map(str, args)), input=stdin, catch_exceptions=False)


def answers(data, tmp_path, name="sequences.txt"):
    (tmp_path / name).write_bytes(data)
    result = invoke("posterior", WEATHER, tmp_path / name, "--json")
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_an_impossible_line_is_reported_and_the_others_are_answered(tmp_path):
    first, second, third = answers("\n".join(LINES).encode(), tmp_path)
    joint = np.array([0.75 * 0.025, 0.25 * 0.4 / 9])
    assert_close(first["probs"], joint / joint.sum())
    assert_close(
        [first["ambiguity"], first["log_evidence"]], [joint[1] / joint.sum(), np.log(joint.sum())]
    )
    assert (second["dominant"], second["task"], second["ambiguity"]) == (1, "fickle", 0)
    assert (third["possible"], third["dominant"], third["probs"]) == (False, -1, None)
    assert "';' at position 1" in third["error"]
    table = invoke("posterior", WEATHER, "-", stdin="\n".join(LINES)).stdout
    assert re.search(r"(?s)settled +0\.6279.*fickle.*impossible", table)


VARIANTS = {
    "mark.txt": "\n".join(LINES).encode("utf-8-sig"),
    "crlf.txt": "\r\n".join([*LINES, ""]).encode(),
    "cr.txt": "\r".join(LINES).encode(),
    "windows.txt": "\r\n".join(LINES).encode("utf-16"),
    "unmarked.txt": "\n".join(LINES).encode("utf-16-le"),
    "blank.txt": ("\n" + "\n \t\n".join(LINES) + "\n\n").encode(),
    "spaces.txt": "\n".join(LINES).replace(" ", " \t\u00a0 ").encode(),
    "accents.txt": "\n".join(LINES).replace("û", "u\u0302").encode(),
    "joined.txt": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "lines.json": "\n\n".join(map(json.dumps, RECORDS)).encode(),
    "lines.txt": "\r\n".join(map(json.dumps, RECORDS)).encode("utf-16"),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "strings.json": json.dumps(LINES).encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_sequence_files_as_people_save_them(name, tmp_path):
    assert answers(VARIANTS[name], tmp_path, name) == answers("\n".join(LINES).encode(), tmp_path)


def test_lines_of_very_different_lengths_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(posterior, "_TOKENS_PER_CALL", 40)
    lines = ["sun sun ; " * n for n in (1, 100, 2, 3, 101)]
    evidence = [answer["log_evidence"] for answer in answers("\n".join(lines).encode(), tmp_path)]
    assert_close(evidence, lt.load(WEATHER).log_prob(lines))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"sun\n\nsun rian", r"in\.txt, line 3: Unknown token 'rian' at position 1.*'rain'"),
        (b'{"text": "sun"}\n{"text": "snu"}', "line 2: Unknown token 'snu'.*'sun'"),
        (b'{"text": "sun"}\n{"Text": "sun"}', "line 2: there is no \"text\" field.*'Text'"),
        (b'[{"text": "sun"}, {"text": 3}]', "item 2 .* not text"),
        (b'["sun", "rain"]\n["sun"]', "line 1: an array must be the whole file"),
        (b'{"text": "sun"}\n{"text": "su', "line 2: .* cut off"),
        (
            "sun\nbrûme".encode("latin-1"),
            "line 2: This is not a text file, or is in another encoding",
        ),
        (b"\x1b[2J", r"'\\x1b\[2J'"),
        (b" \n", "holds no sequences"),
        (b"sun " * 100, "larger than the limit"),
    ],
)
def test_a_bad_sequence_file_gets_one_line(data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_BYTES", 300)
    (tmp_path / "in.txt").write_bytes(data)
    result = invoke("posterior", WEATHER, tmp_path / "in.txt")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)


def test_bad_arguments_get_one_line(tmp_path):
    lt.save(lt.zoo.mess3().tasks, tmp_path / "tasks")
    for args, message in [
        (["posterior", "einstien", "-"], "nearest known name is 'einstein'"),
        (["posterior", "mine.toml", "-"], "neither a file .* names are 'arithmetic', 'bayes_net'"),
        (["report", "--out", tmp_path, "--only", "zzz"], "names are 'headline', 'parity'"),
        (["posterior", "mess3", tmp_path / "absent"], "absent: No such file"),
        (["posterior", tmp_path / "tasks", "-"], "holds a HMMTasks, not a Language"),
        (["report", "--out", tmp_path / "tasks"], "tasks: File exists"),
        (["report", "--out", tmp_path, "--only", "gnic"], "nearest known name is 'ginc'"),
    ]:
        result = invoke(*args)
        assert result.exit_code == 1
        assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)


@pytest.mark.parametrize("line", ["[ ]", '{ " "'])
def test_a_language_of_brackets_is_not_taken_for_json(line, tmp_path):
    lt.save(
        lt.Language(lt.NGramTasks([[0.25] * 4]), vocabulary=list('[]{"')), tmp_path / "language"
    )
    result = invoke("posterior", tmp_path / "language", "-", "--json", stdin=line)
    assert json.loads(result.stdout)["length"] == len(line.split())


def test_names_stay_text_in_the_terminal(tmp_path):
    tasks = lt.NGramTasks(np.eye(5), order=0)
    lt.save(lt.Language(tasks, vocabulary=HOSTILE, task_names=HOSTILE), tmp_path / "language")
    table = invoke("posterior", tmp_path / "language", "-", stdin="\n".join(HOSTILE[::-1])).stdout
    assert [line.split()[1:3] for line in table.splitlines()[1:]] == [[x, x] for x in HOSTILE[::-1]]


def test_help_and_import_do_not_load_jax():
    script = "import sys, lmtheory._cli.app; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_importing_everything_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values)\n"
        "from lmtheory import *\n"
        "assert all(jax.config.values[name] == value for name, value in before.items())\n"
        "assert 'matplotlib' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["reprot"], "No such command 'reprot'.* See lmtheory --help"),
        (["report", "--ful"], "No such option.*--ful.* See lmtheory report --help"),
        (["report", "--jobs", "0"], "Invalid value for '--jobs'.* See lmtheory report --help"),
        (["posterior", "einstein"], "Missing argument.* See lmtheory posterior --help"),
        (["verify", "--\x1b[2J\n"], r"\\x1b\[2J.* See lmtheory verify --help"),
    ],
)
def test_a_mistake_in_the_command_gets_one_line(args, message):
    run = subprocess.run([sys.executable, "-m", "lmtheory", *args], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert re.fullmatch(f"error: .*{message}\\.\n", run.stderr)


def test_the_version_and_the_bare_command():
    assert invoke("--version").stdout == f"lmtheory {metadata.version('lmtheory')}\n"
    assert invoke().stdout.split() == invoke("--help").stdout.split()


@pytest.mark.parametrize("place", ["language", "sequences"])
@pytest.mark.parametrize("kind", ["npy", "zeros"])
def test_a_binary_file_is_called_one(place, kind, tmp_path):
    path = tmp_path / ("data.toml" if place == "language" else "data.npy")
    with path.open("wb") as file:
        (np.save if kind == "npy" else lambda file, x: file.write(x.tobytes()))(file, np.arange(40))
    result = invoke("posterior", *((path, "-") if place == "language" else (WEATHER, path)))
    assert result.exit_code
    assert f"{path}, line 1: This is not a text file" in result.stderr


@pytest.mark.parametrize("name", ["texts.jsonl", "texts.txt"])
@pytest.mark.parametrize("stray", ["# from the survey", "// texts", "```json"])
@pytest.mark.parametrize("line", [1, 4])
def test_a_comment_among_json_lines_is_named(name, stray, line, tmp_path):
    lines = list(map(json.dumps, RECORDS))
    lines.insert(line - 1, stray)
    (tmp_path / name).write_text("\n".join(lines))
    result = invoke("posterior", WEATHER, tmp_path / name)
    assert result.exit_code
    assert f"line {line}: {stray!r} is not JSON" in result.stderr

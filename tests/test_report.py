"""`lmtheory report`: its page, its record, and resuming."""

import ast
import base64
import csv
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest

import lmtheory as lt
from lmtheory._cli import app
from lmtheory._cli.report import command, plan
from lmtheory._cli.report.environment import code_digest, environment
from lmtheory._cli.report.page import Page, write_report
from lmtheory.experiments._report import Result, Section

from . import compiler, networks
from .families import exhaustive
from .test_cli import HOSTILE, invoke
from .test_theory_search import check_verdicts

REPORT = [sys.executable, "-m", "lmtheory", "report"]
# A background job inherits an ignored SIGINT. `preexec_fn` would fork under JAX's threads.
HEARING_CTRL_C = (
    "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


def tables(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.csv")}


def test_the_plan_the_help_and_the_library_agree():
    assert app._SECTIONS.split(", ") == list(plan.SECTIONS)
    used = [name for names in plan.SECTIONS.values() for name in names]
    assert sorted(used) == sorted(plan.FULL) == sorted(lt.experiments.__all__)
    for name, sizes in [*plan.FULL.items(), *plan.QUICK.items()]:
        assert set(sizes) <= set(inspect.signature(getattr(lt.experiments, name)).parameters)
        assert name == "verdicts" or name in lt.plot.__all__
    for name, experiment in plan.EXPERIMENTS.items():
        assert experiment.run is getattr(lt.experiments, name)
        assert experiment.draw is getattr(lt.plot, name, None)


def test_results_are_kept_across_edits_to_how_they_are_shown(tmp_path):
    root = shutil.copytree(
        Path(lt.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file, text, kept in [
        ("experiments/_ginc.py", 'The Bayes reader on GINC"', True),
        ("experiments/_ginc.py", 'by="k"', True),
        ("experiments/_ginc.py", "10_000", True),
        ("experiments/_report.py", "set_ylim", True),
        ("_drawing/style.py", "alpha", True),
        ("experiments/_ginc.py", "fold_in", False),
        ("experiments/_training.py", "batch_size", False),
    ]:
        before, source = code_digest(root), (root / file).read_text("utf-8")
        assert text in source
        (root / file).write_text(source.replace(text, text + " "), "utf-8")
        assert (code_digest(root) == before) == kept, text


def test_no_run_uses_what_the_digest_leaves_out():
    folder = Path(lt.experiments.__file__).parent
    for name, experiments in plan.SECTIONS.items():
        above, cut, below = (folder / f"_{name}.py").read_text("utf-8").partition("\n@figure(")
        nodes = list(ast.walk(ast.parse(above)))
        used = {x.id for x in nodes if isinstance(x, ast.Name)} | set(experiments)
        left_out = set(defined_in(cut + below))
        for node in (x for x in nodes if isinstance(x, ast.ImportFrom) and x.level == 1):
            source = (folder / f"{node.module}.py").read_text("utf-8")
            shown = (
                source if node.module == "_report" else "".join(source.partition("\n@figure(")[1:])
            )
            left_out |= set(defined_in(shown)) & {x.name for x in node.names}
        assert used & left_out == set(), name


def defined_in(source):
    """The functions, classes and constants that it defines."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (x for x in ast.walk(node) if isinstance(x, ast.Name))
            yield from (x.id for x in names if isinstance(x.ctx, ast.Store))


def test_names_stay_text_in_the_page_and_its_data(tmp_path):
    table = {"k": HOSTILE, "demonstrations": range(5), "accuracy": [0.5] * 5, "=y": [-1.5] * 5}
    result = Result("ginc_accuracy", {"x": "<script>"}, table, 0)
    section = Section(*["<script>"] * 4, [result.chart("<script>")], [HOSTILE, HOSTILE])
    run = {"seed": 0, "full": False, "device": "<script>", "versions": {}}
    page = write_report(tmp_path, {"one": section}, [result], run).read_text("utf-8")
    assert "<script" not in page
    assert "<td>&lt;script&gt;</td>" in page
    with (tmp_path / "ginc_accuracy.csv").open() as file:
        header, *rows = csv.reader(file)
    assert (header[3], rows[3], rows[0][0]) == ("'=y", ["'=1+1", "3", "0.5", "-1.5"], "<script>")


@pytest.mark.parametrize("name", ["index.html", "run.json", "einstein_demonstrations.csv"])
@pytest.mark.parametrize("text", ["mine", "[]", '{"versions": {"jax": "1"}}'])
def test_the_report_replaces_no_file_of_the_user(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    result = invoke("report", "--out", tmp_path, "--only", "einstein")
    assert result.exit_code == 1
    assert re.fullmatch(f"error: .*{name} exists, .* another --out.\n", result.stderr)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, text)]


def test_a_kept_result_serves_only_the_same_versions_and_a_failure_loses_no_other(
    tmp_path, monkeypatch
):
    def broken(seed=0):
        raise ArithmeticError("No such luck.")

    table = {"demonstrations": np.array([0])}
    for name, run in ("ginc_accuracy", lambda seed=0: table), ("arithmetic_accuracy", broken):
        monkeypatch.setitem(plan.EXPERIMENTS, name, plan.EXPERIMENTS[name]._replace(run=run))
    monkeypatch.setitem(plan.WRITERS, "ginc", lambda _: Section(*["GINC"] * 4, []))
    said = []
    for version in "1", "1", "2":
        monkeypatch.setattr(command, "environment", lambda x=version: environment() | {"code": x})
        result = invoke("report", "--out", tmp_path, "--only", "ginc,steps", "--jobs", 1)
        assert result.exit_code == 1
        assert "arithmetic_accuracy failed with ArithmeticError: No such luck." in result.stderr
        said.append(result.stderr[:14])
    assert said == ["Running 2 of 2", "Running 1 of 2", "Running 2 of 2"]
    assert list(tables(tmp_path)) == ["ginc_accuracy.csv"]


@pytest.mark.parametrize("full", [False, True])
def test_only_a_full_report_runs_every_section_that_needs_no_network(full, tmp_path, monkeypatch):
    def stop(function, grid, folder):
        raise ValueError(" ".join(x["name"] for x in grid))

    monkeypatch.setattr(command, "Sweep", stop)
    names = invoke("report", "--out", tmp_path, *["--full"] * full).stderr.split()[1:]
    assert "three_prompts" in names
    offline = set(plan.EXPERIMENTS) - {"coin_prior", "coin_coherence"}
    assert ("parity_learning" in names) == (set(names) == offline) == full


def test_every_model_has_several_seeds_at_full_sizes():
    trains = [x for x, y in plan.FULL.items() if {"steps", "snapshots"} & set(y)]
    assert len(trains) == 17
    for name in trains:
        one, other = (plan.settings(name, seed, True) for seed in (0, 1))
        assert len(one) * one[0].get("runs", one[0].get("repeats", 1)) >= 3, name
        assert {x["seed"] for x in one}.isdisjoint(x["seed"] for x in other)
        assert len(plan.settings(name, 0, False)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections",
    [
        "diversity,beliefs",
        exhaustive("trained,composed,regression,information"),
        exhaustive("headline,parity,locality"),
        exhaustive("factors,hierarchy,transience,suppression"),
    ],
)
def test_a_full_report_has_the_range_of_its_seeds(sections, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "FULL", SMALL)
    result = invoke("report", "--out", tmp_path, "--only", sections, "--full", "--jobs", 1)
    assert result.exit_code == 0, result.stderr
    page = (tmp_path / "index.html").read_text("utf-8")
    assert "the range of 3 seeds" in page
    assert "trained once" not in page
    if "diversity" in sections:
        sizes = SMALL["task_diversity"]
        each = [lt.experiments.task_diversity(**sizes, seed=seed)["kl"] for seed in range(3)]
        with (tmp_path / "task_diversity.csv").open() as file:
            rows = [
                [float(x[y]) for y in ("kl", "kl_low", "kl_high")] for x in csv.DictReader(file)
            ]
        expected = [summary(each, axis=0) for summary in (np.mean, np.min, np.max)]
        np.testing.assert_allclose(np.transpose(rows), expected, rtol=1e-6)


@pytest.mark.slow
def test_the_seed_and_full_reach_the_experiment(tmp_path, monkeypatch):
    for sizes, num in (plan.QUICK, 64), (plan.FULL, 128):
        monkeypatch.setitem(sizes, "einstein_demonstrations", {"carries": [0.0], "num": num})
    found = []
    for flags in [], ["--seed", 1], ["--full"], []:
        result = invoke("report", "--out", tmp_path, "--only", "einstein", *flags)
        record = json.loads((tmp_path / "run.json").read_text())
        settings = record["experiments"]["einstein_demonstrations"]["settings"]
        found.append((result.stderr[:9], settings["seed"], settings["num"], tables(tmp_path)))
    assert [each[:3] for each in found] == [
        ("Running 1", 0, 64),
        ("Running 1", 1, 64),
        ("Running 1", 0, 128),
        ("Running 0", 0, 64),
    ]
    assert found[1][3] != found[0][3] == found[3][3] != found[2][3]


SMALL = {
    "three_prompts": {
        "leaks": [0.0, 1.0],
        "demonstrations": [1],
        "num": 32,
        "checked": 2,
        "steps": 2,
    },
    "parity_learning": {"bits": 4, "size": 3, "demonstrations": [1, 8], "num": 32, "steps": 2},
    "locality_of_steps": {"nodes": 6, "steps": 2},
    "einstein_demonstrations": {"num": 4000},
    "ginc_accuracy": {"lengths": [3, 5], "demonstrations": [0, 1, 4], "num": 32},
    "arithmetic_accuracy": {"demonstrations": [0, 4], "num": 64},
    "separated_paths": {"distances": [1, 2], "demonstrations": [0, 20, 40], "num": 32},
    "hamming_shells": {"demonstrations": [0, 1], "num": 64},
    "pretraining_error": {"documents": [256, 512], "repeats": 1, "steps": 2},
    "trained_few_shot": {"demonstrations": [0, 1], "num": 32, "steps": 2},
    "trained_chain_of_thought": {"demonstrations": [0, 1], "num": 32, "steps": 2},
    "task_diversity": {"pools": [2], "num": 32, "steps": 2},
    "belief_probe": {"num": 256, "steps": 2},
    "factors_or_joint": {"num": 256, "steps": 2},
    "context_or_weights": {"items": 16, "num": 32, "steps": 2},
    "hierarchy_levels": {"symbols": 4, "rules": 2, "levels": 2, "num": 32, "steps": 2},
    "order_and_switch": {"num": 32, "steps": 2},
    "induction_circuit": {"num": 32, "steps": 2},
    "strategy_phases": {"pools": [2], "snapshots": [0, 2], "num": 32},
    "suppressed_task": {"steps": 2, "tuning": [2], "length": 8, "num": 32},
    "regression_diversity": {"pools": [2], "steps": 2, "num": 32},
    "copying_deviations": {"lengths": [256, 262_144], "num": 32},
    "english_deviations": {"lengths": [256, 262_144], "num": 32},
    "printed_bound_failures": {"num": 64},
    "steps_and_answers": {"demonstrations": [0, 1], "num": 64},
    "loss_split": {"num": 32, "steps": 2},
}
"""Sizes at which every experiment and section still runs. The verdicts keep their own."""


@pytest.mark.slow
@pytest.mark.usefixtures("default_settings")
def test_the_headline_runs_in_the_default_precision_and_leaves_it_so():
    table = lt.experiments.three_prompts(**SMALL["three_prompts"] | {"leaks": [1.0]})
    assert not jax.config.jax_enable_x64
    assert (table["Bayes reader's error"] <= table["bound"]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("default_settings")
@pytest.mark.parametrize("sizes", ["small", exhaustive("default")])
def test_the_whole_report(sizes, tmp_path, monkeypatch):
    whole = tmp_path / "new" / "report"
    sections = plan.OFFLINE if sizes == "small" else plan.BY_DEFAULT
    assert sections[0] == "headline"
    if sizes == "small":
        monkeypatch.setattr(plan, "QUICK", SMALL)
        jax.config.update("jax_enable_x64", True)
        result = invoke("report", "--out", whole, "--jobs", 1, "--only", ",".join(sections))
        assert result.exit_code == 0, result.stderr
    else:
        subprocess.run([*REPORT, "--out", whole], check=True, capture_output=True)
    page = (whole / "index.html").read_text("utf-8")
    assert re.findall(r'<section id="(.*?)"', page) == sections
    images = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    assert page.count("src=") == len(images) == page.count("<figure>")
    assert all(b"<svg" in base64.b64decode(image) for image in images)
    assert set(re.findall(r'href="(\w+\.csv)"', page)) <= set(tables(whole))
    text = re.sub(r'src=".*?"', "", page)
    assert not re.search(r"\bnan\b", text)
    # Only a statement's ratio may be infinite: an error against a bound of 0.
    assert not re.search(
        r"\binf\b", re.sub(r"(?s)<tr>\s*<t[dh][^>]*>(jiao|snoeck)/.*?</tr>", "", text)
    )
    with (whole / "einstein_demonstrations.csv").open() as file:
        errors = [float(row["error"]) for row in csv.DictReader(file) if row["carry"] == "0.0"]
    assert (np.diff(np.log(errors)) < -0.5).all()
    assert f"{errors[-1]:.2g}" in page
    with (whole / "verdicts.csv").open(encoding="utf-8") as file:
        verdicts = list(csv.DictReader(file))
    check_verdicts(verdicts)
    assert {row["corrected"] for row in verdicts} == {"", "holds"}
    record = json.loads((whole / "run.json").read_text())
    assert record["versions"]["jax"] == metadata.version("jax")
    assert set(record["experiments"]) == {x for name in sections for x in plan.SECTIONS[name]}


@pytest.mark.slow
@networks.needs_torch[1]
def test_the_coin_section_runs_where_the_extra_is_installed(tmp_path, monkeypatch):
    sizes = {"model": str(networks.save(tmp_path / "model")), "sides": ["a", "b"], "num": 16}
    monkeypatch.setattr(plan, "QUICK", dict.fromkeys(plan.SECTIONS["coin"], sizes))
    result = invoke("report", "--out", tmp_path / "out", "--only", "coin", "--jobs", 1)
    assert result.exit_code == 0, result.stderr
    with (tmp_path / "out" / "coin_prior.csv").open() as file:
        assert sum(float(row["prior"]) for row in csv.DictReader(file)) == pytest.approx(1)
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = invoke("report", "--out", tmp_path / "other", "--only", "coin", "--jobs", 1)
    assert (result.exit_code, "the extra 'pretrained'" in result.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
@pytest.mark.parametrize("how", ["Ctrl-C", exhaustive("kill")])
def test_an_interrupted_report_resumes_to_the_same_tables(how, tmp_path, monkeypatch):
    for name, value in compiler.UNTUNED.items():
        monkeypatch.setenv(name, value)
    small = (
        f"from lmtheory._cli.report import plan; plan.QUICK = {SMALL}; "
        "import runpy; runpy.run_module('lmtheory', run_name='__main__')"
    )
    report = [sys.executable, "-c", small, "report", "--only", "separation,markov", "--out"]
    with subprocess.Popen(
        [sys.executable, "-c", HEARING_CTRL_C, *report, tmp_path / "cut", "--jobs", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        next(line for line in run.stderr if line.startswith("[1/4]"))
        os.killpg(run.pid, signal.SIGINT) if how == "Ctrl-C" else run.kill()
        rest = run.stderr.read()  # This ends only when the workers have closed it too.
    assert run.returncode != 0
    assert "Traceback" not in rest
    assert ("The same command resumes" in rest) == (how == "Ctrl-C")
    page = tmp_path / "cut" / "index.html"
    assert not page.exists() or "This report is not finished" in page.read_text("utf-8")

    said = {
        name: subprocess.run(
            [*report, tmp_path / name, "--jobs", "1"], check=True, capture_output=True, text=True
        ).stderr
        for name in ("cut", "uncut")
    }
    assert re.match("Running [123] of 4", said["cut"])
    assert len(tables(tmp_path / "cut")) == 4
    assert tables(tmp_path / "cut") == tables(tmp_path / "uncut")


def test_the_page_grows_as_sections_finish_and_says_what_it_lacks(tmp_path, monkeypatch):
    for name in "ginc", "steps":
        monkeypatch.setitem(
            plan.WRITERS, name, lambda *_, x=name: Section(*[x.upper()] * 4, [], [])
        )
    run = {"seed": 0, "full": False, **environment()}
    page, done = Page(tmp_path, {"ginc": ["a"], "steps": ["b", "c"]}, run), {}

    def after(name):
        done[name] = Result(name, {}, {"x": [1]}, 0)
        page.update(done)
        return page.path.read_text("utf-8") if page.path.exists() else None

    assert after("b") is None
    first = after("a")
    assert "It still lacks these sections: steps." in first
    assert "STEPS" not in first
    whole = after("c")
    assert "not finished" not in whole
    assert whole.index("GINC") < whole.index("STEPS")
    assert sorted(tables(tmp_path)) == ["a.csv", "b.csv", "c.csv"]

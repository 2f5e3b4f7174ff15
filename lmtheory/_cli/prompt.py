"""`lmtheory prompt`."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .. import pretrained
from .._searches.teaching import log_of_target
from .._text.names import find
from ..pretrained._reading import Reading, read_in_parts
from ..pretrained._setting import Contributions, counts_outputs
from ..pretrained._wording import written
from .output import finite, print_table

_TOP_PATHS = 5
_TASK_COLUMNS = 5


def run(
    source: str,
    model_options: dict[str, Any],
    scoring: Any,
    evidence: Any,
    task: str | None,
    target: float,
    as_json: bool,
    repeats: bool,
) -> list[str]:
    """The warnings. Mistakes are found before the model is loaded."""
    spec = pretrained.Spec.load(source)
    log_of_target(target)
    evidence = "outputs" if counts_outputs(spec, evidence) else "all"
    if task is not None:
        find(task, list(spec.tasks), "task")
        if not spec.pool:
            raise ValueError(f"--task chooses from a pool, and {source} has none.")
    elif repeats:
        raise ValueError("--repeats is for the choice that --task makes. Give that too.")
    model = pretrained.Model(**model_options)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        reading, parts = read_in_parts(spec, model, scoring, None, evidence)
        chosen = None
        if task is not None:
            lesson = pretrained.choose_demonstrations(
                spec,
                model,
                task,
                target=target,
                scoring=scoring,
                evidence=evidence,
                repeats=repeats,
            )
            texts = [written(spec, spec.pool[index]) for index in lesson.indices]
            chosen = {"task": task, "target": target, "texts": texts, **lesson._asdict()}
    notes = dict.fromkeys(str(x.message) for x in caught if x.category is UserWarning)
    reading = reading._replace(warnings=(*notes, *reading.warnings))
    record: dict[str, Any] = {"model": model.name, "scoring": reading.scoring, "evidence": evidence}
    record |= {**_record(spec, reading), "contributions": _totals(spec, parts), "chosen": chosen}
    if as_json:
        print(json.dumps(finite(record), indent=2, allow_nan=False))
    else:
        for title, rows in _tables(record):
            print_table(rows, title=title)
    return list(reading.warnings)


def _totals(spec: pretrained.Spec, parts: Contributions) -> dict[str, list[float]]:
    inputs, outputs, query = (np.atleast_2d(x).sum(axis=0).tolist() for x in parts)
    if all(isinstance(x, str) for x in spec.demonstrations):
        return {"demonstrations": inputs, "query": query}
    return {"inputs": inputs, "outputs": outputs, "query": query}


def _record(spec: pretrained.Spec, reading: Reading) -> dict[str, Any]:
    names = reading.task_names
    posterior, evidence = jax.device_get((reading.posterior, reading.evidence))
    paths = None
    if reading.paths is not None:
        best, log_probs = jax.device_get(reading.paths.top(_TOP_PATHS))
        paths = {
            "ambiguity": float(reading.paths.ambiguity),
            "marginals": reading.paths.marginals.tolist(),
            "top": [
                {"path": [names[task] for task in path], "prob": float(np.exp(log_prob))}
                for path, log_prob in zip(best, log_probs, strict=True)
                if log_prob > -np.inf
            ],
        }
    columns = np.exp(reading.answers).T.tolist()
    return {
        "tasks": names,
        "probs": posterior.probs.tolist(),
        "dominant": [names[task] for task in posterior.dominant],
        "ambiguity": posterior.ambiguity.tolist(),
        "log_ambiguity": posterior.log_ambiguity.tolist(),
        "phi": reading.phi,
        "demonstrations": [
            {
                "text": written(spec, text),
                "log_likelihoods": reading.log_likelihoods[i].tolist(),
                "probs": evidence.probs[i].tolist(),
                "favours": names[evidence.dominant[i]],
                "flagged": bool(reading.flagged[i]),
            }
            for i, text in enumerate(spec.demonstrations)
        ],
        "answers": [
            {"text": text, **dict(zip(("mixture", "dominant", "plain"), probs, strict=True))}
            for text, probs in zip(spec.answers, columns, strict=True)
        ],
        "paths": paths,
        "warnings": reading.warnings,
    }


def _tables(record: dict[str, Any]) -> Iterator[tuple[str, list[list[str]]]]:
    names, final = record["tasks"], record["dominant"][-1]
    shown = np.sort(np.argsort(-np.max(record["probs"], axis=0), kind="stable")[:_TASK_COLUMNS])
    rows = [["m", *(names[i] for i in shown), "dominant", "ambiguity"]]
    for m, probs in enumerate(record["probs"]):
        ends = record["dominant"][m], f"{record['ambiguity'][m]:.3g}"
        rows.append([str(m), *(f"{probs[i]:.3f}" for i in shown), *ends])
    some = f", for the {len(shown)} likeliest tasks" if len(shown) < len(names) else ""
    outputs = record["evidence"] == "outputs"
    given = "the outputs of" if outputs else "the query and"
    yield f"Posterior given {given} m demonstrations{some}", rows
    if record["demonstrations"]:
        rivals, rows = [i for i in shown if names[i] != final], []
        for part, scores in record["contributions"].items():
            odds = (f"{scores[names.index(final)] - scores[i]:+.2f}" for i in rivals)
            rows.append([part, *odds, "no" if outputs and part != "outputs" else "yes"])
        heads = ["part", *(f"against {names[i]}" for i in rivals), "counted"]
        yield f"What each part adds to the log-odds of {final}", [heads, *rows]
        rows = [["demonstration", "favours", "prob", ""]]
        for each in record["demonstrations"]:
            flag = f"not {final}" if each["flagged"] else ""
            rows.append([each["text"], each["favours"], f"{max(each['probs']):.3f}", flag])
        yield "Each demonstration alone", rows
    if record["answers"]:
        rows = [["answer", "mixture", f"under {final}", "no header"]]
        for each in record["answers"]:
            text, *probs = each.values()
            rows.append([f'"{text}"', *(f"{p:.3g}" for p in probs)])
        yield "Probability of each answer", rows
    if paths := record["paths"]:
        rows = [[" > ".join(each["path"]), f"{each['prob']:.3g}"] for each in paths["top"]]
        yield f"Likeliest paths, ambiguity {paths['ambiguity']:.3g}", [["path", "prob"], *rows]
    if chosen := record["chosen"]:
        outcome = "within" if chosen["reached"] else "the least found, but above"
        title = (
            f"Adding {len(chosen['texts'])} from the pool leaves {chosen['ambiguity']:.3g} off "
            f"{chosen['task']}: {outcome} the target of {chosen['target']:g}"
        )
        rows = [[str(i), x] for i, x in zip(chosen["indices"], chosen["texts"], strict=True)]
        yield title, [["pool", "demonstration"], *rows] if rows else []
        yield f"Searched: {chosen['searched']}.", []
    phi = "" if record["phi"] is None else f" Measured phi: {record['phi']:.3g} nats a token."
    yield f"{record['model']}, {record['scoring']} scoring.{phi}", []

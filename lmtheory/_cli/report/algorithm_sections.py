"""The report's sections on what a reader must infer, and on how a transformer does it."""

import numpy as np

from ..._evaluation.seeds import across_seeds
from ..._text.columns import cell, distinct, rows_where
from .page import Chart, Section
from .results import Result


def composed(result: Result) -> Section:
    table, settings = result.table, result.settings
    middle = settings["length"] // 2

    def values(measure: str, curve: str) -> np.ndarray:
        return rows_where(table, measure=measure, curve=curve)["value"]

    def noticed(curve: str) -> str:
        after = np.flatnonzero(values("switch", curve)[middle + 1 :] > 0.5)
        return f"token {middle + 1 + after[0]}" if len(after) else "no token"

    orders = [values("order", f"order {order}")[-1] for order in range(3)]
    excess = {
        x: (values(f"{x} loss", "transformer") - values(f"{x} loss", "Bayes reader")).mean()
        for x in ("order", "switch")
    }
    return Section(
        "Finding the order of a chain, and the place of a switch",
        "A Bayes reader weighs kinds of explanation as it weighs tasks. It should find how much "
        "context a new chain uses, and notice a switch late, but place it well in hindsight.",
        f"The true order ends with a mean posterior of {np.mean(orders):.2f}. A switch at token "
        f"{middle + 1} is noticed at {noticed('so far')}, and placed at {noticed('in hindsight')} "
        "in hindsight.",
        f"The texts have {settings['length']} tokens of 4 kinds, and each point is a mean over "
        f"{settings['num']:,} of them, or over a third of them for one order. A switch counts as "
        "noticed where the mean belief passes 1/2. Each transformer is trained once, for "
        f"{settings['steps']:,} steps.",
        [
            Chart(result, "A new chain in every text: the posterior of its order."),
            Chart(result, "The loss on those texts.", {"measure": "order loss"}),
            Chart(result, "A switch in the middle: who wrote each token?", {"measure": "switch"}),
            Chart(result, "The loss around that switch.", {"measure": "switch loss"}),
        ],
        figures={
            f"The transformer's excess loss in nats, {k}": f"{x:.3f}" for k, x in excess.items()
        },
    )


def circuit(result: Result) -> Section:
    table, settings = result.table, result.settings

    def best(run: int, block: int, score: str) -> list[float]:
        rows = rows_where(table, run=run, block=block)
        return [rows[name][np.argmax(rows[score])] for name in (score, "kl", "ablated_kl")]

    runs = distinct(table, "run")
    previous, intact, without = np.transpose([best(run, 0, "previous") for run in runs])
    induction, _, without_other = np.transpose([best(run, 1, "induction") for run in runs])
    return Section(
        "The induction circuit, found and broken",
        "To count pairs, a head of the first block should copy each token to the next position, "
        "and a head of the second should attend to what followed the present token (Edelman et "
        "al., 2024).",
        f"One head gives {previous.mean():.0%} of its attention to the previous token. Without it, "
        f"the KL from the Bayes reader goes from {intact.mean():.3f} to {without.mean():.3f} nats.",
        "The model is attention-only, with two blocks of two heads, and takes "
        f"{settings['steps']:,} steps on a new chain of 4 tokens in every text. Uniform attention "
        f"would have an induction score of about 1/4. {_runs(len(runs))} The figures show the "
        "first.",
        [
            Chart(result, "Attention to the previous token.", {"y": "previous"}),
            Chart(result, "Attention to what followed the present token.", {"y": "induction"}),
            Chart(result, "The KL from the Bayes reader, with one head's output set to zero."),
        ],
        figures={
            "The best previous-token score of block 0": _spread(previous),
            "The best induction score of block 1": _spread(induction),
            "KL of the whole model": _spread(intact),
            "KL without that previous-token head": _spread(without),
            "KL without that induction head": _spread(without_other),
        },
    )


def phases(result: Result) -> Section:
    table, settings = across_seeds(result.table), result.settings
    pools, last = distinct(table, "pool"), max(table["step"])
    ends = {pool: rows_where(table, pool=pool, step=last) for pool in pools}

    def leader(pool: int) -> str:
        return ends[pool]["strategy"][np.argmax(ends[pool]["weight"])]

    def weights(pool: int) -> list[str]:
        rows = rows_where(result.table, pool=pool, step=last)
        return [_spread(rows_where(rows, strategy=x)["weight"], 2) for x in ends[pool]["strategy"]]

    return Section(
        "The phases of training",
        "Park et al. (2025) find that a model passes through four strategies. It retrieves one of "
        "the pool's chains or infers a new one, from single tokens or from pairs.",
        f"With {pools[0]} chains the model ends nearest to {leader(pools[0])}, and with "
        f"{pools[-1]} to {leader(pools[-1])}.",
        f"The weights are those of the nearest mixture, on {settings['num']:,} texts from fresh "
        f"chains. The KL that it leaves says how far the four fall short. At step 0 the model "
        f"follows none of them. {_runs(settings['runs'])} The table is for step {last:,}.",
        [
            Chart(result, "Each cell is divided among the strategies by their weights."),
            Chart(result, f"The same for a pool of {pools[-1]}.", {"pool": pools[-1]}),
        ],
        [
            ["Pool", *(name.capitalize() for name in ends[pools[0]]["strategy"]), "KL left"],
            *([str(x), *weights(x), f"{ends[x]['kl'][0]:.3f}"] for x in pools),
        ],
    )


def regression(result: Result) -> Section:
    table, pools = result.table, distinct(result.table, "pool")

    def distances(pool: int) -> list[float]:
        rows = rows_where(table, pool=pool, tasks="fresh")
        return [cell(rows, "distance", reader=name) for name in ("pool", "ridge")]

    ridge = [str(pool) for pool in pools if distances(pool)[1] < distances(pool)[0]]
    return Section(
        "Regression: the threshold of task diversity",
        "A model trained on a pool of linear tasks should become that pool's Bayes reader, but "
        "Raventós et al. (2023) find that past a threshold it does ridge regression instead.",
        "On fresh tasks, the model is nearer to ridge than to the pool's reader for "
        + (f"these pool sizes: {', '.join(ridge)}." if ridge else "no pool."),
        "The tasks have 3 dimensions, a prompt has 8 points, and the noise has a deviation of 0.5. "
        "The model has two blocks, and is trained once for each pool, on the posterior mean. The "
        "threshold grows with the model and its training: theirs lies between 2^14 and 2^15.",
        [
            Chart(result, f"The squared distance from each reader, on {x} tasks.", {"tasks": x})
            for x in ("seen", "fresh")
        ],
        [
            ["Pool", "From the pool's reader", "From ridge"],
            *([str(pool), *(f"{x:.3f}" for x in distances(pool))] for pool in pools),
        ],
    )


def _runs(runs: int) -> str:
    return "It is trained once." if runs == 1 else f"Ranges are over {runs} training runs."


def _spread(values: np.ndarray, digits: int = 3) -> str:
    mean, low, high = (f"{x:.{digits}f}" for x in (values.mean(), values.min(), values.max()))
    return mean if len(values) == 1 else f"{mean} ({low} to {high})"

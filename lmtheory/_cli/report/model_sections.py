"""The report's sections on trained transformers."""

from ..._text.columns import cell, distinct, rows_where
from .page import Chart, Section
from .results import Result

_BOTH = "Bayes reader", "transformer"
_ONE_SEED = "Each model is trained once, so the bands leave out the spread over training runs."


def pretraining(result: Result) -> Section:
    table, settings = result.table, result.settings
    names, sizes = distinct(table, "predictor"), distinct(table, "documents")

    def slope(name: str, column: str) -> str:
        return f"{rows_where(table, predictor=name)[f'{column}_exponent'][0]:.2f}"

    def sup(name: str) -> str:
        return f"{cell(table, 'sup', predictor=name, documents=sizes[-1]):.3f}"

    return Section(
        "Pretraining error against the number of documents",
        "By Theorem 10, the largest error of a model pretrained on N documents falls at least as "
        "fast as N to the power -1/4, while plain counting is known to reach -1/2.",
        f"A transformer's error falls as N to the power {slope(names[1], 'sup')}, and that of "
        f"counting as N to the power {slope(names[0], 'sup')}.",
        "The language is 3 chains on 3 tokens, a document has 4 tokens, and the bands span "
        f"{settings['repeats']} corpora. A transformer of one block takes {settings['steps']:,} "
        "steps on the corpus's own next-token laws, which brings it near the minimiser that the "
        "theorem is about.",
        [
            Chart(result, "The largest error in probability, over all histories.", {"y": "sup"}),
            Chart(result, "The total variation distance, averaged over histories.", {"y": "tv"}),
        ],
        [
            ["Exponent", "Largest error", "Total variation"],
            *([name, slope(name, "sup"), slope(name, "tv")] for name in names),
            ["Theorem 10", "-0.25", ""],
        ],
        figures={f"Largest error at {sizes[-1]:,} documents, {name}": sup(name) for name in names},
    )


def trained(few: Result, chain: Result) -> Section:
    most, longest = max(few.table["demonstrations"]), max(chain.table["demonstrations"])
    errors = [cell(few.table, "error", predictor=name, demonstrations=most) for name in _BOTH]

    def accuracy(leak: float) -> str:
        rows = rows_where(chain.table, leak=leak, demonstrations=longest)
        return " and ".join(f"{cell(rows, 'accuracy', predictor=name):.0%}" for name in _BOTH)

    return Section(
        "A trained transformer beside the Bayes reader",
        "The theorems treat a pretrained model as the Bayes reader plus a pretraining error, so it "
        "should succeed and fail where the reader does.",
        f"On chains of thought, the reader and the transformer are right {accuracy(1)} of the time "
        f"if pretraining has compositions, and {accuracy(0)} if it has none.",
        "Transformers of two blocks are trained on the reader's own laws, with "
        f"{few.settings['steps']:,} updates for the {few.settings['num']:,} few-shot prompts and "
        f"{chain.settings['steps']:,} for the {chain.settings['num']:,} chains, whose steps each "
        f"predictor writes greedily. {_ONE_SEED}",
        [
            Chart(
                few, "Few-shot prompts: the largest gap from the true task's law.", {"y": "error"}
            ),
            Chart(few, "Few-shot prompts: KL from the reader to the transformer.", {"y": "kl"}),
            Chart(chain, "Chain of thought, with compositions in pretraining.", {"leak": 1}),
            Chart(chain, "Chain of thought, without compositions in pretraining.", {"leak": 0}),
        ],
        figures={
            f"Mean error after {most} Einstein demonstrations, {name}": f"{error:.3f}"
            for name, error in zip(_BOTH, errors, strict=True)
        },
    )


def diversity(result: Result) -> Section:
    table, settings = result.table, result.settings
    pools = distinct(table, "pool")

    def nats(pool: int, chains: str) -> list[float]:
        rows = rows_where(table, pool=pool, chains=chains)
        return [cell(rows, "kl", reader=name) for name in ("pool", "Dirichlet")]

    def pair(pool: int) -> str:
        return "{:.2g} and {:.2g}".format(*nats(pool, "seen"))

    def counting(chains: str) -> str:
        nearer = [str(x) for x in pools if nats(x, chains)[1] < nats(x, chains)[0]]
        if len(nearer) < 2:
            return f"a pool of {nearer[0]}" if nearer else "no pool"
        return f"pools of {', '.join(nearer[:-1])} and {nearer[-1]}"

    return Section(
        "Task diversity: memorise the pool, or learn to count",
        "A model trained on a pool of Markov chains should become that pool's Bayes reader, but "
        "Park et al. (2025) find that a large pool makes it act like the Dirichlet reader, which "
        "counts transitions and knows no pool.",
        "On fresh chains, the model is nearer to counting than to the pool's reader for "
        f"{counting('fresh')}.",
        f"The chains have {settings['vocab_size']} tokens, and each point is a mean over "
        f"{settings['num']:,} texts of {settings['length']}. Every model has the same size and "
        f"{settings['steps']:,} steps, so the crossing also depends on that budget. {_ONE_SEED}",
        [
            Chart(result, f"KL from each reader to the model, on {x} chains.", {"chains": x})
            for x in ("seen", "fresh")
        ],
        figures={
            f"KL from the pool's and the Dirichlet reader, {x} seen chains": pair(x) for x in pools
        },
    )


def beliefs(result: Result) -> Section:
    before, after = (rows_where(result.table, model=name) for name in ("untrained", "trained"))
    return Section(
        "Beliefs in the residual stream",
        "The exact beliefs of the Mess3 process form a fractal, which Shai et al. (2024) expect to "
        "be an affine function of a trained transformer's activations.",
        f"An affine map reads {after['r2'][0]:.1%} of the beliefs' variance off the trained model, "
        f"but {before['r2'][0]:.1%} off an untrained one and "
        f"{after['next_token_r2'][0]:.1%} off the exact next-token law, which are the baselines.",
        f"The model takes {result.settings['steps']:,} steps. The map reads its last residual "
        f"stream, and is scored on held-out prefixes of {result.settings['num']:,} sequences. "
        "Each point is a position, coloured by its exact belief. The next-token law of Mess3 "
        "determines the belief, so any good predictor must carry it in some form.",
        [
            Chart(result, "The exact beliefs.", {"model": None}),
            Chart(result, "Read from the trained model.", {"model": "trained"}),
            Chart(result, "Read from the model before training.", {"model": "untrained"}),
        ],
        figures={
            "Variance explained, trained": f"{after['r2'][0]:.2%}",
            "Untrained": f"{before['r2'][0]:.2%}",
            "From the exact next-token law": f"{after['next_token_r2'][0]:.2%}",
            "Trained, with the beliefs shuffled": f"{after['shuffled_r2'][0]:.2%}",
        },
    )

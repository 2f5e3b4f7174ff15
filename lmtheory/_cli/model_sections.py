"""The report's sections on trained transformers."""

import numpy as np

from .. import experiments
from .page import Chart, Section, Simplex, cell, rows_where

_BOTH = "Bayes reader", "transformer"


def pretraining(seed: int) -> Section:
    repeats = 4
    table = experiments.pretraining_error(repeats=repeats, seed=seed)
    names, sizes = ("count estimator", "transformer"), np.unique(table["documents"])

    def slope(name: str, column: str) -> str:
        return f"{rows_where(table, predictor=name)[f'{column}_exponent'][0]:.2f}"

    def sup(name: str) -> str:
        return f"{cell(table, 'sup', predictor=name, documents=sizes[-1]):.3f}"

    return Section(
        "Pretraining error against the number of documents",
        [
            "Theorem 10 bounds the largest error of a pretrained model, over all histories, by a "
            "multiple of N to the power -1/4, for N documents. The count estimator, which is what "
            "a model that memorises would learn, is known to reach -1/2. The language is 3 chains "
            f"on 3 tokens, documents have 4 tokens, and the bands are over {repeats} corpora.",
            f"From {sizes[0]:,} to {sizes[-1]:,} documents, the largest error falls with exponent "
            f"{slope(names[0], 'sup')} for the count estimator and {slope(names[1], 'sup')} for a "
            f"one-block transformer, and ends at {sup(names[0])} and {sup(names[1])}. The "
            "transformer is trained on the corpus's own next-token laws, which brings it near the "
            "minimiser that the theorem is about.",
        ],
        [
            Chart(
                f"pretraining_{column}",
                caption,
                table,
                column,
                label,
                by="predictor",
                x="documents",
                x_label="documents N",
                log_y=True,
            )
            for column, label, caption in (
                ("sup", "largest error", "The largest error in probability, over all histories."),
                ("tv", "mean TV", "The total variation distance, averaged over histories."),
            )
        ],
        [
            ["Exponent", "Largest error", "Mean TV"],
            *([name, slope(name, "sup"), slope(name, "tv")] for name in names),
            ["Theorem 10", "-0.25", ""],
        ],
    )


def trained(seed: int) -> Section:
    few, chain = (
        experiments.trained_few_shot(seed=seed),
        experiments.trained_chain_of_thought(seed=seed),
    )
    most, longest = few["demonstrations"].max(), chain["demonstrations"].max()
    errors = [f"{cell(few, 'error', predictor=name, demonstrations=most):.3f}" for name in _BOTH]

    def accuracy(leak: float) -> str:
        each = (
            cell(chain, "accuracy", leak=leak, predictor=name, demonstrations=longest)
            for name in _BOTH
        )
        return " and ".join(f"{value:.0%}" for value in each)

    return Section(
        "A trained transformer beside the Bayes reader",
        [
            "The theorems treat a pretrained model as the Bayes reader plus a pretraining error. "
            "Here two-block transformers are trained for a few seconds on the reader's own laws, "
            "one seed each. On chain-of-thought prompts, each predictor writes its steps greedily.",
            f"On the Einstein prompts with {most} demonstrations, the mean error is {errors[0]} "
            f"for the reader and {errors[1]} for the transformer. On prompts that compose "
            f"different maps, with {longest} demonstrations, the reader and the transformer are "
            f"right {accuracy(1)} of the time if pretraining has compositions, and {accuracy(0)} "
            f"if it has none. Chance is {1 / 7:.0%}.",
        ],
        [
            Chart(
                "trained_error",
                "Few-shot prompts: the largest gap from the true task's law of the answer.",
                few,
                "error",
                "mean error in probability",
                by="predictor",
                log_y=True,
            ),
            Chart(
                "trained_kl",
                "Few-shot prompts: KL from the Bayes reader to the transformer.",
                rows_where(few, predictor="transformer"),
                "kl",
                "mean KL (nats)",
                y_range=(0, None),
            ),
            *(
                Chart(
                    f"trained_leak_{leak}",
                    f"Chain of thought, {words} compositions in pretraining.",
                    rows_where(chain, leak=leak),
                    "accuracy",
                    f"accuracy, {words} compositions",
                    by="predictor",
                    y_range=(0, 1.04),
                )
                for leak, words in ((1, "with"), (0, "without"))
            ),
        ],
    )


def diversity(seed: int) -> Section:
    table = experiments.task_diversity(seed=seed)
    pools, readers = np.unique(table["pool"]).tolist(), ("pool", "Dirichlet")

    def nats(pool: int, chains: str) -> list[float]:
        return [cell(table, "kl", pool=pool, chains=chains, reader=name) for name in readers]

    def verdict(chains: str) -> str:
        nearer = [str(pool) for pool in pools if np.argmin(nats(pool, chains)) == 1]
        which = f"pools of {' and '.join(nearer)}" if nearer else "no pool"
        return f"On {chains} chains, the model is nearer the Dirichlet reader for {which}."

    return Section(
        "Task diversity: memorise the pool, or learn to count",
        [
            "A transformer is trained on a pool of Markov chains. The theory says that it should "
            "become the Bayes reader of that pool. Park et al. (2025) find that with a large pool "
            "it acts instead like the Dirichlet reader, which counts transitions and knows no "
            "pool.",
            f"{verdict('seen')} {verdict('fresh')} Every model has the same size and number of "
            "steps, so the crossing point also depends on that budget.",
        ],
        [
            Chart(
                f"diversity_{chains}",
                f"KL from each reader to the model, on {chains} chains.",
                rows_where(table, chains=chains),
                "kl",
                f"mean KL on {chains} chains (nats)",
                by="reader",
                x="pool",
                x_label="chains in the pool",
                log_y=True,
            )
            for chains in ("seen", "fresh")
        ],
    )


def beliefs(seed: int) -> Section:
    table = experiments.belief_probe(seed=seed)
    before, after = (rows_where(table, model=name) for name in ("untrained", "trained"))
    return Section(
        "Beliefs in the residual stream",
        [
            "The exact beliefs of the Mess3 process form a fractal, and Shai et al. (2024) find it "
            "in a transformer's activations. Here an affine map is fitted from the last residual "
            "stream to the beliefs, and scored on other sequences.",
            f"It explains {after['r2'][0]:.2%} of their variance, and "
            f"{after['shuffled_r2'][0]:.2%} once the beliefs are shuffled. Before any training it "
            f"explains {before['r2'][0]:.2%}, which is the fairer baseline. The next-token law of "
            "Mess3 is an affine function of the belief and determines it, so any good predictor "
            "must carry the belief in some form.",
        ],
        [
            Simplex("beliefs_exact", "The exact beliefs.", after, "exact"),
            Simplex("beliefs_trained", "Read from the trained model.", after, "read"),
            Simplex("beliefs_untrained", "Read from the model before training.", before, "read"),
        ],
    )

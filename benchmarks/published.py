"""Agreement with other groups' published code and figures.

    python benchmarks/published.py FOLDER

The folder holds inputs and the outputs that their code gave, as .npz files. They are not part of
this project: docs/coming-from.md names the code.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from harness import print_row

import lmtheory as lt

jax.config.update("jax_enable_x64", True)
KEY = jax.random.key(0)


def gap(name, ours, theirs):
    print_row(name, f"{np.abs(np.asarray(ours) - theirs).max():.0e}")


def figure(name, ours, theirs):
    print_row(name, ours, theirs)


def context_trees(data):
    for key in (x for x in data if x.endswith("_tokens")):
        name, tokens = key.removesuffix("_tokens"), data[key]
        alphabet, depth = name.split("_")[-2:]
        size = {"binary": 2, "ternary": 3, "v16": 16}[alphabet]
        language = lt.Language(
            lt.ContextTreeTasks(size, int(depth[1:]), max_length=tokens.shape[1])
        )
        gap(
            f"Context trees, {name}, evidence",
            language.log_prob(tokens),
            data[f"{name}_exact_log_marginal"],
        )
        if f"{name}_peer_log_probs" in data:
            rows = language.next_log_probs(tokens)[:, :-1]
            gap(f"Context trees, {name}, predictions", rows, data[f"{name}_peer_log_probs"])


def change_points(data):
    hazards = 0.5 / np.arange(1, 300)
    language = lt.Language(lt.ChangePointTasks(lt.DirichletTasks(2, 0, 0.5), hazards))
    rows = language.next_log_probs(data["tokens"])[:, :-1]
    gap("Change points, probabilities", np.exp(rows), np.exp(data["peer_log_probs"]))
    after = np.exp(language.next_log_probs([1] * 256)[-1, 0])
    figure("Change points, a 0 after 256 ones", f"{after:.4f}", 0.0039)


def tree_regret(num=4000, depth=24, length=256):
    """Against the source that wrote each text, whose nodes are drawn as they are first reached."""
    rng, tokens, told = np.random.default_rng(0), np.zeros((num, length), int), np.zeros(num)
    for i in range(num):
        nodes, past = {}, (0,) * depth
        for t in range(length):
            for size in range(depth + 1):
                if past[:size] not in nodes:
                    splits = size < depth and rng.random() < 0.5
                    nodes[past[:size]] = None if splits else rng.beta(0.5, 0.5)
                if (p := nodes[past[:size]]) is not None:
                    break
            tokens[i, t] = bit = int(rng.random() < p)
            told[i] += np.log(p if bit else 1 - p)
            past = (bit, *past[:-1])
    regret = told - lt.Language(lt.ContextTreeTasks(2, depth, max_length=length)).log_prob(tokens)
    figure(
        "Context trees, regret",
        f"{regret.mean():.2f} +- {regret.std() / num**0.5:.2f}",
        "5.8 +- 0.2",
    )


def processes():
    for name, tenth in (("mess3", 0.79346), ("rrxor", 0.51582), ("even", 0.47109)):
        figure(
            f"{name}, tenth token", f"{lt.bayes_loss(getattr(lt.zoo, name)(), 10)[9]:.5f}", tenth
        )
    for name, thirds in (("rrxor", 2), ("zero_one_random", 1), ("golden_mean", 2)):
        rate = lt.bayes_loss(getattr(lt.zoo, name)(), 1000)[-1]
        figure(f"{name}, rate", f"{rate:.5f}", f"{thirds / 3 * np.log(2):.5f}")
    figure("rrxor, beliefs", len(lt.belief_tree(lt.zoo.rrxor(), 100).beliefs), 36)
    chains = lt.zoo.markov_pool(400_000, 2, start="stationary")
    repeats = np.exp(chains.log_prob([[0, 0], [1, 1]])).sum()
    figure("A stationary chain repeats its first token", f"{repeats:.4f}", 0.5909)


def markov_readers(data):
    pool = lt.Language(lt.NGramTasks(data["transitions"], data["stationary"]), data["prior"])
    for name, reader in lt.zoo.markov_readers(pool).items():
        if (key := name.replace(" ", "_")) in data:
            gap(
                f"Markov readers, {name}",
                np.exp(reader.next_log_probs(data["tokens"])[:, -1]),
                data[key],
            )


RIDGE_RISKS = [1000, 881, 763, 646, 533, 425, 333, 247, 181, 135, 102, 77, 62, 52, 44, 38]


def regression(data):
    ridge, pool = lt.regression.Gaussian(8, 0.5), lt.regression.Pool(data["pool"], 0.5)
    for tasks in ("pool", "fresh"):
        for name, prior in (("ridge", ridge), ("dmmse", pool)):
            means = prior.predict(data[f"{tasks}_x"], data[f"{tasks}_y"]).mean
            gap(f"Regression, {name} on {tasks} tasks", means, data[f"{tasks}_peer_{name}"])

    def risks(prior, num, points):
        sample = prior.sample(KEY, num, points)
        return lt.regression.error_curves(prior, {"": prior}, sample, against="noiseless")["error"]

    found = risks(ridge, 200_000, 16)
    gap("Ridge, each of 16 risks", found, np.array(RIDGE_RISKS) / 1000)
    figure("Ridge, mean risk", f"{found.mean():.4f}", "0.3448 +- 0.0004")
    found = risks(lt.regression.Gaussian(20, 0), 20_000, 41)
    gap("No noise, each of 41 risks", found, np.maximum(1 - np.arange(41) / 20, 0))
    found = risks(lt.regression.Sparse(20, 3, 0), 40_000, 6)[1:].round(2)
    figure("Sparse, risks after 1 to 5 pairs", found, "0.94, 0.85, 0.72, 0, 0")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print_row("What", "Ours, or the largest difference", "Theirs")
    context_trees(np.load(folder / "context_tree.npz"))
    change_points(np.load(folder / "change_points.npz"))
    markov_readers(np.load(folder / "markov_readers.npz"))
    regression(np.load(folder / "regression.npz"))
    tree_regret()
    processes()

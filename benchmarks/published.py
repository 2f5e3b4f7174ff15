"""Agreement with other groups' published code and figures.

    python benchmarks/published.py FOLDER

The folder holds inputs and the outputs that their code gave, as .npz and .json files. They are not
part of this project: docs/coming-from.md names the code.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import jax
import numpy as np
from grammars import notation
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


def classification(data):
    cl, (x, y) = lt.classification, (data["pairs"][..., :-1], data["pairs"][..., -1])

    def readers(pool):
        return {
            "memorizing": cl.Memorizing(pool),
            "generalizing": cl.Generalizing(pool),
            "exact": pool,
        }

    for name, reader in readers(cl.Pool(data["pool"][:, :-1], data["pool"][:, -1], 0.5)).items():
        theirs = data["exact_probs"] if name == "exact" else np.exp(data[f"{name}_log_probs"])
        gap(f"Classification, {name}", reader.predict(x, y).probs[:, -1], theirs)
    # The quoted figures are for one pool of each size. Pools differ, so we take 8.
    quoted = {16: "0.165, 0.305, 0.161", 256: "0.453, 0.544, 0.416", 1024: "0.591, 0.592, 0.506"}
    for size, theirs in quoted.items():
        losses = []
        for seed in range(8):
            pool = cl.Pool.random(size, seed=seed)
            x, y, _ = pool.sample(jax.random.key(seed), 1000, 129)
            losses.append(
                [-z.predict(x, y).log_prob(y)[:, -1].mean() for z in readers(pool).values()]
            )
        ours = zip(np.mean(losses, axis=0), np.std(losses, axis=0, ddof=1), strict=True)
        ours = ", ".join(f"{mean:.3f} (sd {sd:.3f})" for mean, sd in ours)
        figure(f"Classification, those three losses with {size} items", ours, theirs)


def grammars(small, layered, texts):
    for name, own in small.items():
        language = lt.grammar(notation(own), max_length=64)
        words = [" ".join(text) for text in own["texts"]]
        columns = [language.vocabulary.index(x) for x in (*own["terminals"], "<eos>")]
        rows = np.exp(language.next_log_probs(words))[..., columns]
        ours = np.concatenate([x[: len(y)] for x, y in zip(rows, own["next"], strict=True)])
        gap(f"Grammars, {name}, next tokens", ours, np.concatenate(own["next"]))
        whole = language.log_prob([f"{text} <eos>" for text in words])
        gap(f"Grammars, {name}, sentences", whole, np.array(own["log_string"]))
    for name in (x.removesuffix("_tokens") for x in texts if x.endswith("_tokens")):
        language = lt.grammar(notation(layered[name.split("_")[0]]), max_length=1024)
        tokens = texts[f"{name}_tokens"] - 1
        rows = np.roll(np.exp(language.next_log_probs(tokens)), 1, axis=1)
        gap(f"Grammars, {name}, next tokens", rows, texts[f"{name}_next"])
        if f"{name}_log_prob" in texts:
            whole = language.log_prob([*tokens, language.eos])
            gap(f"Grammars, {name}, sentence", whole, texts[f"{name}_log_prob"])


def hierarchy(data):
    levels, size = data["rules"].shape[:2]
    rules = {"S": [[f"0_{i}"] for i in range(size)]}
    for level, i in np.ndindex(levels, size):
        named = np.vectorize(lambda x, n=level + 1: f"{n}_{x}" if n < levels else x)
        rules[f"{level}_{i}"] = named(data["rules"][level, i]).tolist()
    language = lt.Language(lt.GrammarTasks(rules, vocab_size=size + 1, max_length=9), eos=size)
    tokens = data[f"level{levels}"]
    gap(
        "Hierarchy, next tokens", np.exp(language.next_log_probs(tokens))[:, :-1, :-1], data["next"]
    )
    trees = lt.parse(language, tokens)
    for level in range(levels):
        ours = [[int(x[2:]) for x in y.ancestors(level + 1)[:: 8 >> level]] for y in trees]
        gap(
            f"Hierarchy, parsed symbols of level {level}",
            ours,
            data[f"level{level}"].reshape(16, -1),
        )


def signed(data):
    for name in (x.removesuffix("_tokens") for x in data if x.endswith("_tokens")):
        tables = (f"{name}_{x}" for x in ("initial", "matrices", "final"))
        language = lt.Language(lt.SignedTasks(*(data[x][None] for x in tables if x in data)))
        tokens = data[f"{name}_tokens"]
        gap(f"Signed, {name}, laws", np.exp(language.next_log_probs(tokens)), data[f"{name}_next"])
        beliefs = language.beliefs(tokens)[:, 1:, 0]
        gap(f"Signed, {name}, beliefs", beliefs, data[f"{name}_states"][:, 1:])
        if f"{name}_log_prob" in data:
            gap(f"Signed, {name}, texts", language.log_prob(tokens), data[f"{name}_log_prob"])
    gap("zoo.tom_quantum", lt.zoo.tom_quantum().tasks.edges[0], data["tom_quantum_matrices"])


def factored(data):
    for name in "independent", "chain", "noisy":
        families = []
        for i in range(5):
            initial, edges, final = (
                data[f"{name}_{x}{i}"] for x in ("initial", "matrices", "final")
            )
            families.append(lt.SignedTasks(np.tile(initial, (len(edges), 1)), edges, final))
        language = lt.Language(lt.ProductTasks(*families, chained=name == "chain"))
        tokens, noise = data[f"{name}_tokens"], data[f"{name}_noise"]
        # Their noisy form blurs the law, and then reads the token as if it were clean.
        laws = (1 - noise) * np.exp(language.next_log_probs(tokens)) + noise / 432
        gap(f"Factored, {name}, laws", laws, data[f"{name}_next"])
        beliefs = np.concatenate(
            [language.beliefs(tokens, factor=i)[:, 1:, 0] for i in range(5)], 2
        )
        gap(f"Factored, {name}, beliefs", beliefs, data[f"{name}_states"][:, 1:])


class Trigram:
    """RegBench's baseline. It counts within the text, and backs off where a context ended."""

    def next_log_probs(self, tokens):
        with np.errstate(divide="ignore"):
            return np.log([list(self.laws(text)) for text in np.asarray(tokens).tolist()])

    def laws(self, text):
        counts, past = defaultdict(Counter), (None, None)
        for token in [*text, 18]:
            law = np.zeros(20)
            for context in (), past[1:], past:
                seen = np.array([counts[context][x] * (x < 18) for x in range(20)])
                rest = np.where(seen > 0, 0, law)
                law = seen + (1 + counts[context][18]) * rest / (rest.sum() or 1)
                law = law / (law.sum() or 1)
            yield law if law.any() else np.full(20, 1 / 20)
            for context in (), past[1:], past:
                counts[context][token] += 1
            past = (past[1], token) if token < 18 else (None, None)


def regbench(data):
    items, stats = data["items"], data["stats_of_200"]
    starts = [{str(x["initial"]): None} | x["transitions"] for x in items]
    pool, edges, trigram = lt.zoo.regbench(starts), [], []
    for task, item in enumerate(items):
        states = np.asarray(pool.with_prior(np.eye(len(items))[task]).beliefs(item["text"]))
        moves = np.asarray(pool.tasks.moves)[task, states[1:, task].argmax(axis=1)]
        edges.append(np.sum(moves >= 0, axis=1)[: len(item["out_degree"])] - item["out_degree"])
        laws = np.exp(Trigram().next_log_probs([pool.encode(item["text"])]))[0, 1:41, :18]
        trigram.append(laws - np.array(item["trigram_first_40"])[:, 1:19])
    gap("RegBench, the oracle's edges after each token", np.concatenate(edges), 0)
    gap("RegBench, the trigram's first laws", trigram, 0)
    pool = lt.zoo.regbench(1000)
    sample = pool.sample(KEY, 400, 950)
    lengths = np.sum(np.asarray(sample.tokens) >= 0, axis=1) - 1
    figure(
        "RegBench, mean length",
        f"{lengths.mean():.0f} +- {lengths.std() / 20:.0f}",
        f"{stats['mean_length']:.0f}",
    )
    table = lt.zoo.regbench_scores(pool, Trigram(), sample)
    for name in "tv", "accuracy":
        ours = np.average(table[name], weights=table["letters"])
        figure(
            f"RegBench, the trigram's {name}",
            f"{ours:.3f}",
            f"{stats[f'trigram_{name}_12_texts']:.3f} on 12 texts",
        )
    told = np.asarray(pool.next_log_probs(sample.tokens, task=sample.tasks))[:, :-1, :18]
    choices = np.isfinite(told).sum(axis=2)[(sample.tokens >= 0) & (sample.tokens < 18)]
    figure(
        "RegBench, the oracle's loss",
        f"{np.log(choices).mean():.3f}",
        f"{stats['oracle_nats_12_texts']:.3f} on 12 texts",
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print_row("What", "Ours, or the largest difference", "Theirs")
    context_trees(np.load(folder / "context_tree.npz"))
    change_points(np.load(folder / "change_points.npz"))
    markov_readers(np.load(folder / "markov_readers.npz"))
    regression(np.load(folder / "regression.npz"))
    classification(np.load(folder / "wurgaft.npz"))
    small, layered, automata = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("pcfg", "cfg3_rules", "regbench")
    )
    grammars(small, layered, np.load(folder / "cfg3.npz"))
    hierarchy(np.load(folder / "rhm.npz"))
    signed(np.load(folder / "signed.npz"))
    factored(np.load(folder / "factored.npz"))
    regbench(automata)
    tree_regret()
    processes()

"""Random Bayes nets, reported in local or in whole texts."""

import numpy as np
from jaxtyping import Bool, Float

from .._arguments.limits import check_size, count, positive
from .._language.language import Language
from .._tasks.bayes_net import BayesNetTasks
from .._tasks.elimination import MOST_ENTRIES, Parents

_MOST_NODES = 256
_DRAWS = 2**14


def bayes_net(
    nodes: int = 100,
    edges: int | None = None,
    *,
    radius: int | None = 1,
    held_out: int | None = None,
    dropout: float = 0.2,
    alpha: float = 0.2,
    seed: int = 0,
) -> Language:
    """Texts that report nearby nodes of a random Bayes net of bits (Prystawski et al., 2023).

    The text `X5 X17 0 X92 1 X5 1 .` names its target X5, reports other nodes in a random order,
    and ends with the target. Its values are one draw from the net. A task is a node, and its texts
    keep within `radius` edges of that node. The reader infers each value by variable elimination.

    The net depends on `nodes`, `edges`, `alpha` and `seed` alone. So with `radius=None` and
    `held_out=0` you get a reader of the same net who allows a prompt about any nodes.

    Args:
        nodes: The number of nodes, at most 256.
        edges: The number of edges, by default as many as nodes. Each points to the higher id.
        radius: How far a text reaches. With None there is one task, which reports the whole net.
        held_out: How many pairs of nodes never stand in one text, by default a quarter of `nodes`.
            They are the most dependent pairs that no edge joins, and are `.tasks.held_out`.
        dropout: The probability that a text leaves out each node but its target.
        alpha: Each probability in the net is drawn from Beta(alpha, alpha).
        seed: Fixes the net.

    Returns:
        The language. Node i has the id i + 2, and "." is its `eos`.

    Example:
        ```python
        net = lt.zoo.bayes_net(20, radius=None, held_out=0)
        print(net.next_log_probs("X5 X17 0 X5")[-1].argmax() < 2)
        # True
        ```
    """
    nodes, rng = count(nodes, "nodes", 2), np.random.default_rng(count(seed, "seed"))
    if nodes > _MOST_NODES:
        raise ValueError(f"nodes is {nodes:,}, and the limit is {_MOST_NODES}.")
    pairs = np.transpose(np.triu_indices(nodes, 1))
    edges = min(nodes, len(pairs)) if edges is None else count(edges, "edges")
    if edges > len(pairs):
        raise ValueError(f"edges is {edges:,}, but {nodes} nodes have only {len(pairs):,} pairs.")
    joined = np.zeros((nodes, nodes), bool)
    joined[*pairs[rng.choice(len(pairs), edges, replace=False)].T] = True
    parents = tuple(tuple(np.flatnonzero(column).tolist()) for column in joined.T)
    shape = nodes, 2 ** max(map(len, parents)), 2
    check_size(shape, "The net's tables", "Use fewer edges.", MOST_ENTRIES)
    # Each side is drawn for itself, as 1 - p would round the smaller to 0.
    tables = rng.dirichlet(np.full(2, positive(alpha, "alpha")), shape[:2])

    apart = pairs[~joined[*pairs.T]]
    hidden = min(nodes // 4, len(apart)) if held_out is None else count(held_out, "held_out")
    if hidden > len(apart):
        raise ValueError(f"held_out is {hidden:,}, but only {len(apart):,} pairs have no edge.")
    information = _mutual_information(parents, tables, rng)[*apart.T]
    # Rounded, so that pairs which tie up to rounding keep their order.
    chosen = apart[np.argsort(-information.round(12), kind="stable")[:hidden]]
    names = [f"X{node}" for node in range(nodes)]
    return Language(
        BayesNetTasks(parents, tables, _regions(joined, radius), chosen.tolist(), dropout),
        vocabulary=["0", "1", *names, "."],
        task_names=["all"] if radius is None else [f"near {name}" for name in names],
        eos=".",
    )


def _regions(joined: Bool[np.ndarray, "node node"], radius: int | None) -> np.ndarray:
    from scipy.sparse import csgraph

    if radius is None:
        return np.ones((1, len(joined)), bool)
    return csgraph.shortest_path(joined, directed=False) <= count(radius, "radius")


def _mutual_information(
    parents: Parents, tables: Float[np.ndarray, "node row 2"], rng: np.random.Generator
) -> Float[np.ndarray, "node node"]:
    """An estimate from draws, which is enough to rank the pairs."""
    from scipy import special

    values = np.zeros((len(parents), _DRAWS), int)
    for node, own in enumerate(parents):
        rows = 2 ** np.arange(len(own))[::-1] @ values[list(own)]
        values[node] = rng.random(_DRAWS) < tables[node, rows, 1]
    sides = np.stack([1.0 - values, values])
    joint, alone = sides[:, None] @ sides[None].swapaxes(2, 3) / _DRAWS, sides.mean(axis=2)
    return special.rel_entr(joint, alone[:, None, :, None] * alone[None, :, None]).sum(axis=(0, 1))

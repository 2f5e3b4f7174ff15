"""The spectral gap.

Rounding can move the eigenvalues of a chain with a drift far more than it moves the entries. So a
reversible chain is made symmetric, and any other's gap is found twice, with different rounding.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ._chain import Analysis
from ._shift import MAX_DENSE, MAX_WORK, NotConverged, sparse_matrix
from ._stationary import gth

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ALWAYS_DENSE = 1024
_KRYLOV = 60
_AGREEMENT = 1e-4
"""The relative difference between two runs up to which a gap is returned."""


class _Block(NamedTuple):
    """States that all lead to each other. A chain's eigenvalues are those of its blocks."""

    moves: "csr_array"
    """Q between different states."""
    leaving: Float[np.ndarray, " state"]
    """1 - Q's diagonal, as the sum of the other entries, so that rounding scales with them."""
    right: Float[np.ndarray, " state"] | None
    """The unit eigenvector for the eigenvalue 1, in the block that cannot be left."""


def spectral_gap(analysis: Analysis) -> float:
    from scipy.sparse import csgraph, diags_array

    if not analysis.mixes:
        return 0.0
    table = _shortest_context(analysis.table)
    if len(table) == 1:
        return 1.0
    matrix = sparse_matrix(table)
    moves = (matrix - diags_array(matrix.diagonal())).tocsr()
    leaving = np.asarray(moves.sum(axis=1))
    labels = csgraph.connected_components(moves, connection="strong")[1]
    sizes = np.bincount(labels)
    # A state that is a block by itself has one eigenvalue, its chance of staying.
    alone = leaving[(sizes[labels] == 1) & (leaving > 0)]
    found = [(float(alone.min(initial=1.0)), True)]
    for states in _members(labels, sizes):
        rows = moves if len(states) == len(table) else moves[states]
        inner = moves if rows is moves else rows[:, states]
        # A block that loses no move is closed, and its rows sum to 1.
        right = np.full(len(states), len(states) ** -0.5) if inner.nnz == rows.nnz else None
        found.append(_gap(_Block(inner, leaving[states], right)))
    gap, trusted = min(found)
    if not trusted:
        raise NotConverged(
            f"The spectral gap came out as {gap:.3g}, but rounding hides it: it is too small, or "
            "the chain is too far from reversible. Use mixing_time."
        )
    return gap


def _members(labels: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    order, ends = np.argsort(labels, kind="stable"), np.cumsum(sizes)
    return [order[ends[i] - sizes[i] : ends[i]] for i in np.flatnonzero(sizes > 1)]


def _shortest_context(table: Float[np.ndarray, "context token"]) -> np.ndarray:
    """Tokens that make no difference only add zero eigenvalues, which rounding scatters widely."""
    while len(table) > 1:
        by_oldest = table.reshape(table.shape[1], -1, table.shape[1])
        if not np.allclose(by_oldest, by_oldest[0], rtol=1e-15, atol=0):
            break
        table = by_oldest[0]
    return table


def _gap(block: _Block) -> tuple[float, bool]:
    """1 minus the largest modulus but 1, and whether to trust it."""
    size = len(block.leaving)
    log_scales = _balance(block.moves)
    if log_scales is not None:
        block = _scaled(block, log_scales)
        if size <= MAX_DENSE:
            gap = _least_gap(block, np.linalg.eigvalsh(_generator(block)))
            return gap, gap >= 1e-12 * block.leaving.max()
    gap, trusted = _twice(block)
    if trusted or size > MAX_DENSE:
        return gap, trusted
    # Scaled by the root of its stationary law, a chain is a contraction, and far better behaved.
    law = np.maximum(gth(block.moves.toarray()), np.finfo(np.float64).tiny)
    return _twice(_scaled(block, np.log(law) / 2))


def _balance(moves: "csr_array") -> Float[np.ndarray, " state"] | None:
    """Half the log of the stationary law, which may itself underflow, if Q is reversible."""
    from scipy.sparse import csgraph

    back = moves.T.tocsr().sorted_indices()
    moves = moves.sorted_indices()
    if not (np.array_equal(moves.indptr, back.indptr) and (moves.indices == back.indices).all()):
        return None
    ratios = moves.copy()
    ratios.data = (np.log(moves.data) - np.log(back.data)) / 2
    # Detailed balance fixes the law along a spanning tree. The other moves then test it.
    order, parents = csgraph.breadth_first_order(moves, 0)
    logs, later = np.zeros(len(order)), order[1:]
    for state, step in zip(later, ratios[parents[later], later], strict=True):
        logs[state] = logs[parents[state]] + step
    skew = np.repeat(logs, np.diff(moves.indptr)) + ratios.data - logs[moves.indices]
    return logs if np.abs(skew).max() <= 1e-14 * (1 + np.abs(logs).max()) else None


def _scaled(block: _Block, log_scales: Float[np.ndarray, " state"]) -> _Block:
    """D Q / D, which has the same eigenvalues."""
    moves, right = block.moves.copy(), None
    shifts = np.repeat(log_scales, np.diff(moves.indptr)) - log_scales[moves.indices]
    moves.data = moves.data * np.exp(shifts)
    if block.right is not None:
        right = block.right * np.exp(log_scales - log_scales.max())
        right /= np.linalg.norm(right)
    return _Block(moves, block.leaving, right)


def _generator(block: _Block) -> Float[np.ndarray, "state state"]:
    return block.moves.toarray() - np.diag(block.leaving)


def _twice(block: _Block) -> tuple[float, bool]:
    runs = _leading(block) if len(block.leaving) > _ALWAYS_DENSE else None
    if runs is None:
        generator, scale = _generator(block), block.leaving.max()
        # Noise of the size of rounding shows how far rounding itself has moved the eigenvalues.
        noise = np.random.default_rng(0).normal(0, 1e-15 * scale, generator.shape)
        gaps = [_least_gap(block, np.linalg.eigvals(x)) for x in (generator, generator + noise)]
        least, slack = 1e-12 * scale, 1e-14 * scale
    else:
        gaps, least, slack = [_least_gap(None, run) for run in runs], 1e-10, 1e-12
    return gaps[0], gaps[0] >= least and abs(gaps[0] - gaps[1]) <= _AGREEMENT * gaps[0] + slack


def _least_gap(block: _Block | None, shifted: Complex[np.ndarray, " some"] | np.ndarray) -> float:
    """From eigenvalues of Q - I. Those of a closed `block` include the stationary law's 0."""
    if block is not None and block.right is not None:
        shifted = np.delete(shifted, np.argmin(np.abs(shifted)))
    # 1 - |1 + s|, written so that a small s does not cancel against the 1.
    return float(np.min(-(2 * np.real(shifted) + np.abs(shifted) ** 2) / (1 + np.abs(1 + shifted))))


def _leading(block: _Block) -> list[Complex[np.ndarray, " few"]] | None:
    """The largest eigenvalues but 1, each minus 1, by ARPACK on Q and on its transpose.

    None if a dense solver should try.
    """
    from scipy.sparse import linalg

    size, staying = len(block.leaving), 1 - block.leaving
    right = np.zeros(size) if block.right is None else block.right
    restarts = min(max(MAX_WORK // (_KRYLOV * (block.moves.nnz + _KRYLOV * size)), 3), 300)
    rng = np.random.default_rng(0)

    def run(moves: "csr_array") -> np.ndarray:
        def deflated(x: np.ndarray) -> np.ndarray:
            # Wielandt's deflation moves the eigenvalue 1 to 0, and leaves the others as they are.
            return moves @ x + staying * x - right * (right @ x)

        operator = linalg.LinearOperator(moves.shape, deflated, dtype=float)  # pyright: ignore[reportCallIssue]
        start = rng.normal(size=size)
        return linalg.eigs(operator, 6, v0=start, ncv=_KRYLOV, maxiter=restarts, tol=1e-12)[0] - 1  # pyright: ignore[reportArgumentType]

    try:
        return [run(block.moves), run(block.moves.T.tocsr())]
    except linalg.ArpackError:
        if size <= MAX_DENSE:
            return None
        raise NotConverged(
            f"The leading eigenvalues of {size:,} contexts have not converged after {restarts} "
            "restarts, as many are of nearly equal size. mixing_time does not need them."
        ) from None

"""The spectral gap."""

import numpy as np
from jaxtyping import Complex, Float

from ._chain import Analysis
from ._shift import MAX_DENSE, MAX_WORK, NotConverged, sparse_matrix

_ALWAYS_DENSE = 1024
_KRYLOV = 60


def spectral_gap(analysis: Analysis) -> float:
    if not analysis.mixes:
        return 0.0
    table = _shortest_context(analysis.table)
    if len(table) == 1:
        return 1.0
    shifted = _leading(table) if len(table) > _ALWAYS_DENSE else None
    least = 1e-10
    if shifted is None:
        # In Q - I, with a diagonal made from the other entries, rounding scales with the moves.
        generator = sparse_matrix(table).toarray()
        np.fill_diagonal(generator, 0.0)
        np.fill_diagonal(generator, -generator.sum(axis=1))
        shifted, least = np.linalg.eigvals(generator), 1e-12 * np.abs(generator).max()
        shifted = np.delete(shifted, np.argmin(np.abs(shifted)))
    gaps = -(2 * np.real(shifted) + np.abs(shifted) ** 2) / (1 + np.abs(1 + shifted))
    if gaps.min() < least:
        raise NotConverged(
            f"The spectral gap is below {least:.0e}, where rounding hides it. Use mixing_time."
        )
    return float(gaps.min())


def _shortest_context(table: Float[np.ndarray, "context token"]) -> np.ndarray:
    """Tokens that make no difference only add zero eigenvalues, which rounding scatters widely."""
    while len(table) > 1:
        by_oldest = table.reshape(table.shape[1], -1, table.shape[1])
        if not np.allclose(by_oldest, by_oldest[0], rtol=1e-15, atol=0):
            break
        table = by_oldest[0]
    return table


def _leading(table: Float[np.ndarray, "context token"]) -> Complex[np.ndarray, " few"] | None:
    """The largest eigenvalues but 1, each minus 1, by ARPACK. None if a dense solver should try."""
    from scipy.sparse import linalg

    matrix, size = sparse_matrix(table), len(table)
    deflated = linalg.LinearOperator(matrix.shape, lambda x: matrix @ x - x.mean(), dtype=float)  # pyright: ignore[reportCallIssue]
    restarts = min(max(MAX_WORK // (_KRYLOV * (matrix.nnz + _KRYLOV * size)), 3), 300)
    start = np.random.default_rng(0).normal(size=size)
    try:
        found = linalg.eigs(deflated, 6, v0=start, ncv=_KRYLOV, maxiter=restarts, tol=1e-12)[0]  # pyright: ignore[reportArgumentType]
    except linalg.ArpackError:
        if size <= MAX_DENSE:
            return None
        raise NotConverged(
            f"The leading eigenvalues of {size:,} contexts have not converged after {restarts} "
            "restarts, as many are of nearly equal size. mixing_time does not need them."
        ) from None
    return found - 1

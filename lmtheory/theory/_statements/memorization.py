"""The steps of Appendix F of Jiao et al. (2026), from positioned tokens to Theorem 42."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ...nn import ContextualMapping, FeedForward, interpolate, paper_mapping, separation
from ...nn._construction.contextual import all_sequences
from ...nn._construction.paper_scales import PaperMapping
from ...nn._construction.separation import Separation, Tokenwise
from .._trial import Evidence, Trial

_CASES = 1000

_MAPPINGS = (2, 2, 3), (3, 1, 2)
"""The (tokens, width, length) of Lemma 40's cases. They are few, as each is compiled."""

_FITS = (3, 1, 2), (4, 3, 2)
"""The (tokens, rank, length) of Theorem 42's constructions."""

_TOLERANCE = 1e-6
"""How far float64 may move a probability that Theorem 42's construction gets exactly."""


def widened_units(hidden: int, width: int) -> int:
    """r + 2 d: Lemma 37."""
    return hidden + 2 * width


def printed_constants(found: Separation) -> Tokenwise:
    """alpha, (2 n + 1) alpha and 2 alpha - beta: Section F.2.1."""
    return found.printed


def corrected_constants(found: Separation) -> Tokenwise:
    """s - alpha, n s + alpha and min(beta, s - 2 alpha), for positions that are s apart."""
    return found.corrected


def largest_id(constants: Tokenwise) -> float:
    """r = r_max + eta / 4: Lemma 40."""
    return constants.greatest_norm + constants.least_gap / 4


def log10_gamma(paper: PaperMapping) -> float:
    """The gap that Lemma 40 promises, which is far below the least float64."""
    return paper.log10_gamma


def largest_rank(width: int) -> int:
    """d: the highest rank of the logits that a linear map gives from d numbers."""
    return width


def enough_width(rank: int) -> int:
    """The d from which Theorem 42 holds: the rank of the centred log-probabilities."""
    return rank


def lemma_37(seed: int) -> Evidence:
    """A layer with a residual is a wider one without, and the other way round.

    Weights and inputs are small integers, so float64 is exact and no error is allowed.
    """
    rng = np.random.default_rng(seed)
    absorbed, cancelled = [], []
    for width, hidden in (1, 2), (4, 7):
        shapes = (width, hidden), (hidden,), (hidden, width), (width,), (width,)
        *weights, x = (rng.integers(-9, 10, (_CASES // 2, *s)).astype(float) for s in shapes)
        units = np.maximum(np.einsum("cw,cwh->ch", x, weights[0]) + weights[1], 0)
        plain = np.einsum("ch,chw->cw", units, weights[2]) + weights[3]
        for trials, widen, target in (
            (absorbed, FeedForward.absorb_residual, plain + x),
            (cancelled, FeedForward.cancel_residual, plain - x),
        ):
            outputs, sizes = map(np.asarray, _widened(widen, weights, x))
            mutants = {"with no residual": (np.abs(outputs - plain).max(axis=1), 0.0)}
            trials.append(Trial.of(np.abs(outputs - target).max(axis=1), 0.0, mutants, input=x))
            most, mutants = sizes.max(), {"with d more units": (sizes.max(), hidden + width)}
            trials.append(Trial.of(most, widened_units(hidden, width), mutants, width=[width]))
    return Evidence([Trial.merge(*absorbed)], Trial.merge(*cancelled))


def section_f21(seed: int) -> Evidence:
    """Positioned tokens have norms from r_min to r_max, and are at least eta apart."""
    rng = np.random.default_rng(seed)
    witness = [(np.eye(2), 3)]
    aligned = [(np.outer([1, -1], np.ones(width)), 3) for width in range(1, 7)]
    shapes = rng.integers([2, 1, 1], [7, 7, 9], (_CASES, 3))
    drawn = aligned + [(_vocabulary(rng, size, width), int(n)) for size, width, n in shapes]
    printed, corrected = [], []
    for group in witness, drawn:
        cases = [(tokens, length, separation(tokens, length)) for tokens, length in group]
        # In one dimension, the measured positions are already the corrected ones.
        printed.append(_tokenwise([x for x in cases if x[0].shape[1] > 1], printed_constants))
        corrected.append(_tokenwise(cases, corrected_constants))
    return Evidence([Trial.merge(*printed)], Trial.merge(*corrected))


def lemma_40(seed: int) -> Evidence:
    """With the paper's weights, ids have norms up to r and lie at least gamma apart.

    The constants are the corrected ones, and gaps are compared as their log10. The corrected trial
    is the clause that Definition 39 lacks: equal columns after different prefixes are apart.
    """
    rng = np.random.default_rng(seed)
    drawn = [(_vocabulary(rng, size, width), n) for size, width, n in _MAPPINGS * 25]
    norms, radii, gammas, columns, prefixes = [], [], [], [], []
    for tokens, length in [(np.eye(2), 3), *drawn]:
        paper = paper_mapping(tokens, length, constants="corrected", seed=seed)
        norms.append(paper.mapping.radius)
        radii.append(largest_id(corrected_constants(separation(tokens, length))))
        gammas.append(log10_gamma(paper))
        columns.append(_log10_column_gap(paper.mapping))
        prefixes.append(paper.log10_least_gap)
    tokens, lengths = zip((np.eye(2), 3), *drawn, strict=True)
    root = {"with the eighth root of gamma": (np.array(gammas) / 8, prefixes)}
    bounded, apart, contextual = (
        Trial.of(
            np.array(left),
            np.array(right),
            wrong,
            tokens=tokens,
            length=lengths,
            claim=[claim] * len(tokens),
        )
        for claim, left, right, wrong in (
            ("norm <= r", norms, radii, {"with nine tenths of r": (norms, 0.9 * np.array(radii))}),
            ("log10 gamma <= log10 gap between columns", gammas, columns, None),
            ("log10 gamma <= log10 gap between prefixes", gammas, prefixes, root),
        )
    )
    return Evidence([Trial.merge(bounded, apart, contextual)], contextual)


def theorem_42(seed: int) -> Evidence:
    """One block and a linear output map give every history its target law.

    No weights can unless rank <= d, for the rank of the centred log-probabilities, so that is the
    printed trial. The corrected one builds the weights at d = rank and measures their error.
    """
    rng = np.random.default_rng(seed)
    sizes = rng.integers([2, 1], [7, 7], (_CASES, 2)).tolist()
    drawn = [(np.exp(_logits(rng, size, size, size)), width) for size, width in sizes]
    needed = [_rank_fits([(0.1 + 0.6 * np.eye(4), 2)]), _rank_fits(drawn)]
    built = [_memorized(rng, size, rank, length) for size, rank, length in _FITS]
    return Evidence([Trial.merge(*needed)], Trial.merge(*built))


def _widened(
    widen: Callable[[FeedForward], FeedForward],
    weights: Sequence[np.ndarray],
    x: Float[np.ndarray, "case width"],
) -> tuple[Float[Array, "case width"], Int[Array, " case"]]:
    """Each widened layer's output, and its number of units."""

    def run(weights: Sequence[Array], x: Array) -> tuple[Array, int]:
        layer = widen(FeedForward(*weights))
        return layer(x), len(layer.first_bias)

    return jax.jit(jax.vmap(run))(weights, x)


def _vocabulary(
    rng: np.random.Generator, size: int, width: int
) -> Float[np.ndarray, "token width"]:
    """Distinct points of a lattice, so that no gap is small enough for rounding to matter."""
    points = np.unravel_index(rng.choice(9**width, size, replace=False), (9,) * width)
    return 10 ** rng.uniform(-1, 1) * (np.stack(points, axis=1) - 4)


def _tokenwise(
    cases: Sequence[tuple[np.ndarray, int, Separation]], claim: Callable[[Separation], Tokenwise]
) -> Trial:
    """Definition 38's three inequalities, for each vocabulary and length."""
    tokens, lengths, found = zip(*cases, strict=True)
    claimed, measured = np.transpose([[claim(x), x.measured] for x in found], (1, 2, 0))
    return Trial.merge(
        *(
            Trial.of(
                errors,
                bounds,
                {f"with {constant} tighter by 1%": (1.01 * errors, bounds)},
                tokens=tokens,
                length=lengths,
                claim=[name] * len(cases),
            )
            for constant, name, errors, bounds in (
                ("r_max", "norm <= r_max", measured[1], claimed[1]),
                ("eta", "eta <= gap", claimed[2], measured[2]),
                ("r_min", "r_min <= norm", claimed[0], measured[0]),
            )
        )
    )


def _log10_column_gap(mapping: ContextualMapping) -> float:
    """The least distance between two ids that differ in their last token or its position."""
    length, size, _ = mapping.inputs.shape
    sequences = all_sequences(size, length)[-1]
    columns = (sequences + size * np.arange(length)).ravel()
    ids = np.asarray(mapping(sequences)).reshape(len(columns), -1)
    distances = np.linalg.norm(ids[:, None] - ids[None], axis=-1)
    least = distances[columns[:, None] != columns[None]].min()
    return math.log10(least) if least else -math.inf


def _logits(
    rng: np.random.Generator, histories: int, size: int, rank: int
) -> Float[np.ndarray, "history token"]:
    """A table of at most this rank, in sixteenths so that the rank is never in doubt."""
    return rng.integers(-4, 5, (histories, rank)) @ rng.integers(-4, 5, (rank, size)) / 16


def _centred(logits: Float[np.ndarray, "history token"]) -> Float[np.ndarray, "history token"]:
    return logits - logits.mean(axis=1, keepdims=True)


def _laws(logits: Float[np.ndarray, "history token"]) -> Float[np.ndarray, "history token"]:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _rank_fits(cases: Sequence[tuple[np.ndarray, int]]) -> Trial:
    """rank <= d, for targets that are given as positive weights."""
    logits, widths = [np.log(weights) for weights, _ in cases], [width for _, width in cases]
    ranks = [np.linalg.matrix_rank(_centred(table), tol=1e-9) for table in logits]
    reached = np.array([largest_rank(width) for width in widths])
    mutants = {"with d - 1 for d": (np.array(ranks), reached - 1)}
    return Trial.of(
        np.array(ranks), reached, mutants, targets=list(map(_laws, logits)), width=widths
    )


def _memorized(rng: np.random.Generator, size: int, rank: int, length: int) -> Trial:
    """The largest error in probability, for tables that give a law to every history."""
    width = enough_width(rank)
    mapping = ContextualMapping(_vocabulary(rng, size, width), length, tries=50)
    ids = np.concatenate([np.asarray(mapping(x))[:, -1] for x in all_sequences(size, length)])
    tables = [_centred(_logits(rng, len(ids), size, rank)) for _ in range(100)]
    errors = []
    for logits in tables:
        output = np.linalg.svd(logits, full_matrices=False).Vh[:width]
        stream = np.asarray(_fed(interpolate(ids, logits @ output.T), ids))
        laws = (_laws(stream[:, :used] @ output[:used]) for used in (width, width - 1))
        errors.append([np.abs(law - _laws(logits)).max() for law in laws])
    (whole, narrower), targets = np.transpose(errors), list(map(_laws, tables))
    mutants = {"with d below the rank": (narrower, _TOLERANCE)}
    return Trial.of(whole, _TOLERANCE, mutants, targets=targets, width=[width] * len(tables))


@jax.jit
def _fed(layer: FeedForward, ids: Float[Array, "history width"]) -> Float[Array, "history width"]:
    """Definition 2's layer, residual included, with the weights that make it equal `layer`."""
    return ids + layer.cancel_residual()(ids)

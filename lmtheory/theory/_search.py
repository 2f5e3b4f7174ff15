"""Looking for a counterexample to an inequality."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._arguments.limits import check_size, count, require_float64
from ._draw import REACH, Draw, Noise, sampler
from ._precise import Machine
from ._trial import Trial, ratio

Sides = tuple[ArrayLike, ArrayLike]

_AT_ONCE = 4096
_CLIMBERS = 48
_RECHECKED = 3
_NOISE = 1e-12
"""A difference this small may be float64's rounding, so it is not worth climbing toward."""


class Finding(NamedTuple):
    """The case that comes nearest to breaking `left <= right`, or that breaks it most."""

    violated: bool
    """Whether `left > right` in mpmath, by more than rounded constants could explain."""
    left: float
    right: float
    ratio: float
    """`left / right` where both are positive. In any case it is above 1 just if `left > right`."""
    case: Any
    """What the generator returned, as NumPy arrays."""
    cases: int
    """How many of the drawn cases met the hypotheses."""
    undefined: int
    """How many gave NaN, and were left out."""
    climbed: bool
    """Whether the inequality had a gradient to follow."""


def search(
    generate: Callable[[Draw], Any],
    inequality: Callable[[Any], Sides],
    *,
    cases: int = 4096,
    steps: int = 150,
    seed: int = 0,
) -> Finding:
    """Try `left <= right` on random cases, climb from the tightest, and recheck them in mpmath.

    Both functions are ordinary JAX, for one case. The recheck interprets their jaxpr with 60
    digits, so it needs no second version of them. Finding no violation proves nothing.

    Args:
        generate: From a `Draw` to a case, which is any pytree of arrays.
        inequality: From a case to `(left, right)`. Arrays stand for one inequality an entry.
            Where a hypothesis fails, let `right` be `inf`.
        cases: How many to draw.
        steps: The steps of gradient ascent from each of 48 cases, the tightest among them.
        seed: The seed of the draws.

    Returns:
        The worst case, its two sides, and whether it is a violation.
    """
    found = search_each(generate, lambda case: {"": inequality(case)}, cases, steps, seed)
    return found[""]


def search_each(
    generate: Callable[[Draw], Any],
    inequalities: Callable[[Any], Mapping[str, Sides]],
    cases: int,
    steps: int,
    seed: int,
) -> dict[str, Finding]:
    """`search` for several inequalities on the same cases, which then share their programs."""
    require_float64("lt.theory")
    cases, steps, seed = count(cases, "cases", 1), count(steps, "steps"), count(seed, "seed")
    size, sample = sampler(generate)
    check_size((cases, size), "The cases", "Draw fewer, and try several seeds.", 2**27)
    noise = sample(seed, cases)

    @jax.jit
    def sides(noise: Noise) -> tuple[dict[str, tuple[Array, Array]], Any]:
        case = generate(Draw(noise))
        return {name: _checked(pair) for name, pair in inequalities(case).items()}, case

    judge = _Judge(sides, (noise[0][0], noise[1][0]))

    def scores(noise: Noise) -> Float[Array, "inequality 2"]:
        each = sides(noise)[0].values()
        return jnp.stack([jnp.stack([_score(x, y, _NOISE), _score(x, y, 0.0)]) for x, y in each])

    def height(noise: Noise) -> Float[Array, " inequality"]:
        return jnp.stack([_score(x, y, _NOISE) for x, y in sides(noise)[0].values()])

    drawn = np.asarray(
        jax.jit(lambda x: lax.map(scores, x, batch_size=min(cases, _AT_ONCE)))(noise)
    )
    ranks = np.argsort(-np.nan_to_num(drawn, nan=-np.inf), axis=0, kind="stable")
    starts = np.stack([_starts(ranks[:, i, 0], drawn[:, i, 0]) for i in range(drawn.shape[1])])
    tops = _climb(height, (noise[0][starts], noise[1][starts]), steps)

    findings = {}
    for index, name in enumerate(judge.names):
        damped, bare = drawn[:, index].T
        if not (damped > -np.inf).any():
            raise ValueError(
                f"In all {cases:,} cases the right side is inf or a side is NaN, so nothing was "
                "tried. Draw cases that meet the hypotheses."
            )
        # Sides that are both tiny have no score when damped, so the bare order has its turn too.
        rows = [starts[index, 0], *(row for row in ranks[:_RECHECKED, index, 1] if bare[row] > 0)]
        candidates = [(noise[0][row], noise[1][row]) for row in dict.fromkeys(rows)]
        if tops is not None:
            reals, heights = tops[0][index], tops[1][index]
            best = np.argsort(-heights, kind="stable")[:_RECHECKED]
            rows = [row for row in best if row == best[0] or heights[row] > 0]
            candidates = [(reals[row], noise[1][starts[index, row]]) for row in rows] + candidates
        counts = int((damped > -np.inf).sum()), int(np.isnan(damped).sum())
        findings[name] = Finding(*judge.worst(name, candidates), *counts, tops is not None)
    return findings


def search_trials(
    generate: Callable[[Draw], Any],
    inequalities: Callable[[Any], Mapping[str, Sides]],
    cases: int,
    steps: int,
    seed: int,
) -> dict[str, Trial]:
    found = search_each(generate, inequalities, cases, steps, seed)
    return {name: as_trial(finding) for name, finding in found.items()}


def as_trial(finding: Finding) -> Trial:
    """A statement must be defined wherever its hypotheses hold, so here a NaN is an error."""
    if finding.undefined:
        raise FloatingPointError(f"{finding.undefined} cases gave NaN.")
    witness = {"error": finding.left, "bound": finding.right} if finding.violated else None
    return Trial(finding.cases, finding.ratio, finding.violated, witness)


def _checked(pair: Any) -> tuple[Array, Array]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("The inequality must return (left, right), and not a comparison of them.")
    left, right = jnp.broadcast_arrays(*(jnp.asarray(side, jnp.float64) for side in pair))
    if not left.size:
        raise ValueError(
            "The sides of the inequality are empty arrays, so there is nothing to try."
        )
    return left.ravel(), right.ravel()


@jax.jit
def _score(left: Array, right: Array, damping: float) -> Float[Array, ""]:
    """It grows with left / right from -1 to 1, and beyond those with left - right.

    A ratio tells nothing where the sides have no sign in common, as in `f(x) <= 0`. Where there is
    nothing to try the score is `-inf`.
    """
    finite = jnp.isfinite(left) & jnp.isfinite(right)
    x, y = (jnp.where(finite, side, 0.0) for side in (left, right))
    scale = jnp.abs(x) + jnp.abs(y) + damping
    score = (x - y - damping) / jnp.where(scale == 0, 1.0, scale)
    apart = (jnp.minimum(x, y) <= 0) & (jnp.maximum(x, y) >= 0)
    score += jnp.where(apart, (x - y) / (1 + jnp.abs(x - y)), 0.0)
    score = jnp.where(finite, score, jnp.where(left > right, 2.0, -2.0))
    score = jnp.where(jnp.isnan(left) | jnp.isnan(right), jnp.nan, score)
    return jnp.max(jnp.where(jnp.isposinf(right), -jnp.inf, score))


def _starts(order: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Ranks that thin out, because the tightest cases tend to sit on one and the same plateau."""
    usable = max(int((scores > -np.inf).sum()), 1)
    return order[(np.linspace(0, 1, _CLIMBERS, endpoint=False) ** 3 * usable).astype(int)]


def _climb(
    scores: Callable[[Noise], Array], starts: Noise, steps: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The best point of each climb and its score, or None if there is no gradient."""
    if not steps or not starts[0].size:
        return None
    gradient = jax.jit(jax.value_and_grad(lambda x, integers, i: scores((x, integers))[i]))
    try:
        gradient.trace(starts[0][0, 0], starts[1][0, 0], np.int64(0))
    except (ValueError, NotImplementedError) as error:
        if "differentiation" in str(error).lower():  # As for a while loop.
            return None
        raise
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, steps, 0.02), b2=0.9, eps=1e-100)

    def ascend(reals: Array, integers: Array, index: Array) -> tuple[Array, Array]:
        def step(carry: tuple, _: None) -> tuple[tuple, None]:
            now, state, best, top = carry
            height, slope = gradient(now, integers, index)
            with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to its step count.
                move, state = optimizer.update(-jnp.where(jnp.isfinite(slope), slope, 0.0), state)
            best, top = jnp.where(height > top, now, best), jnp.fmax(height, top)
            # A step that leaves the hypotheses is taken back by half.
            now = jnp.where(height > -jnp.inf, now + move, (now + best) / 2)
            return (jnp.clip(now, -REACH, REACH), state, best, top), None

        start = reals, optimizer.init(reals), reals, jnp.float64(-jnp.inf)
        return lax.scan(step, start, length=steps)[0][2:]

    shape = starts[0].shape[:2]
    flat = [x.reshape(shape[0] * shape[1], x.shape[2]) for x in starts]
    reals, heights = jax.jit(jax.vmap(ascend))(*flat, np.arange(shape[0]).repeat(shape[1]))
    return np.asarray(reals).reshape(starts[0].shape), np.asarray(heights).reshape(shape)


class _Judge:
    """The same function in mpmath."""

    def __init__(self, sides: Callable[[Noise], Any], example: Noise) -> None:
        self._jaxpr, shapes = jax.make_jaxpr(sides, return_shape=True)(example)
        self._structure, self.names = jax.tree.structure(shapes), list(shapes[0])
        self._machines = Machine(60), Machine(80, salt=1), Machine(100, salt=2)
        if missing := self._machines[0].unsupported(self._jaxpr):
            raise ValueError(
                f"The recheck in mpmath has no rule for {', '.join(sorted(missing))}. "
                "Write that part with elementary operations."
            )

    def worst(self, name: str, candidates: list[Noise]) -> tuple[bool, float, float, float, Any]:
        """The first candidate that violates the inequality, or else the tightest."""
        results = []
        for noise in candidates:
            pairs, case = self._run(self._machines[0], noise)
            sides = list(zip(*pairs[name], strict=True))
            excesses = {entry: x - y for entry, (x, y) in enumerate(sides) if x > y}
            for machine in self._machines[1:]:
                if excesses:
                    left, right = self._run(machine, noise)[0][name]
                    excesses = {
                        i: x for i, x in excesses.items() if _confirms(x, left[i] - right[i])
                    }
            violated = bool(excesses)
            x, y = max([sides[entry] for entry in excesses] or sides, key=_tightness)
            tightness = float(min(_tightness((x, y))[0], math.inf if violated else 1))
            case = jax.tree.map(lambda a: np.asarray(a, float if a.dtype == object else None), case)
            results.append((violated, float(x), float(y), tightness, case))
            if violated:
                break
        return max(results, key=lambda result: (result[0], result[3]))

    def _run(self, machine: Machine, noise: Noise) -> Any:
        results = machine.run(self._jaxpr, *map(machine.exactly, noise))
        return jax.tree.unflatten(self._structure, results)


def _tightness(sides: tuple[Any, Any]) -> tuple[Any, Any]:
    """The ratio, and the difference to break its ties. What was not tried comes last."""
    x, y = sides
    return (ratio(x, y), x - y if x != y else 0) if x == x and y < math.inf else (-math.inf, 0)


def _confirms(excess: Any, again: Any) -> bool:
    """Whether other digits and other rounding of the constants leave an excess as it is."""
    return bool(again == excess or abs(again - excess) < excess / 1000)

"""Trying thousands of cases at once in JAX, climbing by gradient, and rechecking in mpmath."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ..._arguments.limits import check_size
from .._trial import Mutant, Trial, ratio
from .choices import REACH, Kind, Random, Sizes, as_fraction
from .draw import Draw
from .plain import NOISE, as_sides
from .precise import Machine
from .precise_rules import each

Sides = tuple[ArrayLike, ArrayLike]
Noise = tuple[Any, Any]
"""The standard normal numbers and the integers behind one case, or behind a batch."""

MUTATED = ": "
"""An inequality named "17: without c" is a mutant of the one named "17"."""

_AT_ONCE = 4096
_CLIMBERS = 48
_RECHECKED = 3
_CLEARLY = 1e-4
"""A mutant is not rechecked in mpmath, so its score must be this far above a tie's."""


class UntraceableError(Exception):
    """The functions need values, or use an operation that mpmath has no rule for."""


class Worst(NamedTuple):
    """The case that comes nearest to breaking an inequality, or that breaks it most."""

    violated: bool
    left: float
    right: float
    ratio: float
    case: Any
    noise: Noise
    cases: int
    undefined: int
    climbed: bool
    mutants: tuple[Mutant, ...]


class Tape:
    """Hands out one case's noise in order. With none, it counts what a generator draws."""

    def __init__(self, noise: Noise | None) -> None:
        self.noise, self.reals = noise, 0
        self.ranges: list[tuple[int, int]] = []
        self.values: list[Any] = []

    def normal(self, sizes: Sizes) -> Array:
        first, self.reals = self.reals, self.reals + math.prod(sizes)
        if self.noise is None:
            return jnp.zeros(sizes)
        return self.noise[0][first : self.reals].reshape(sizes)

    def integers(self, low: int, high: int, sizes: Sizes) -> Array:
        first = len(self.ranges)
        self.ranges += [(low, high)] * math.prod(sizes)
        if self.noise is None:
            return jnp.full(sizes, low, jnp.int32)
        return self.noise[1][first : len(self.ranges)].reshape(sizes)

    def draw(self) -> Draw:
        def choose(kind: Kind) -> Any:
            self.values.append(kind.fresh(self))
            return self.values[-1]

        return Draw(choose)

    def sample(self, seed: int, num: int) -> Noise:
        """The noise of many cases like the one that was counted."""
        size = self.reals + len(self.ranges)
        check_size((num, size), "The cases", "Draw fewer, and try several seeds.", 2**27)
        low, high = np.array(self.ranges, np.int64).reshape(-1, 2).T
        noise = Random(np.random.default_rng(seed))
        return noise.normal((num, self.reals)), noise.integers(low, high, (num, len(low)))


def counted(generate: Callable[[Draw], Any]) -> Tape:
    tape = Tape(None)

    def dry_run() -> None:  # Its case need not be a result for JAX.
        generate(tape.draw())

    jax.eval_shape(dry_run)
    return tape


def search_each(
    generate: Callable[[Draw], Any],
    inequalities: Callable[[Any], Mapping[str, Sides]],
    cases: int,
    steps: int,
    seed: int,
) -> dict[str, Worst]:
    """The search for several inequalities on the same cases, which then share their programs.

    A mutant has no climb of its own. It meets only the cases that the true statements met.
    """

    @jax.jit
    def all_sides(noise: Noise) -> tuple[dict[str, tuple[Array, Array]], Any]:
        case = generate(Tape(noise).draw())
        return {name: as_sides(pair, jnp) for name, pair in inequalities(case).items()}, case

    def sides(noise: Noise) -> tuple[dict[str, tuple[Array, Array]], Any]:
        pairs, case = all_sides(noise)
        return {name: pair for name, pair in pairs.items() if MUTATED not in name}, case

    try:
        tape = counted(generate)
        example = jax.tree.map(lambda x: x[0], tape.sample(seed, 1))
        judge, names = _Judge(sides, example), list(jax.eval_shape(all_sides, example)[0])
    except Exception as error:  # One that is not due to tracing comes again in plain Python.
        raise UntraceableError from error
    noise = tape.sample(seed, cases)

    def scores(noise: Noise) -> Float[Array, "inequality 2"]:
        pairs = all_sides(noise)[0].values()
        return jnp.stack([jnp.stack([_score(x, y, NOISE), _score(x, y, 0.0)]) for x, y in pairs])

    def height(noise: Noise) -> Float[Array, " inequality"]:
        return jnp.stack([_score(x, y, NOISE) for x, y in sides(noise)[0].values()])

    score_all = _run_once(lambda x: lax.map(scores, x, batch_size=min(cases, _AT_ONCE)))
    # [case, inequality, damped or bare]. Damping keeps sides lost in rounding from ranking first.
    everything = np.asarray(score_all(noise))
    drawn = everything[:, [names.index(name) for name in judge.names]]
    ranks = np.argsort(-np.nan_to_num(drawn, nan=-np.inf), axis=0, kind="stable")
    starts = np.stack([_starts(ranks[:, i, 0], drawn[:, i, 0]) for i in range(drawn.shape[1])])
    tops = _climb(height, (noise[0][starts], noise[1][starts]), steps)
    # The mutants also meet the cases that the climbs ended at.
    if tops is not None and names != judge.names:
        rows = np.arange(cases) % starts.size  # A batch of the same shape shares the program.
        climbed = tops[0].reshape(starts.size, -1)[rows], noise[1][starts.ravel()[rows]]
        everything = np.concatenate([everything, score_all(climbed)])
    caught = {name: bool((everything[:, i, 0] > _CLEARLY).any()) for i, name in enumerate(names)}

    findings = {}
    for index, name in enumerate(judge.names):
        damped, bare = drawn[:, index].T
        # Sides that are both tiny have no score when damped, so the bare order has its turn too.
        # A recheck runs every inequality, so where there are several each gets one such turn.
        turns = _RECHECKED if len(judge.names) == 1 else 1
        rows = [row for row in ranks[:turns, index, 1] if bare[row] > 0]
        rows += [starts[index, 0]] * (tops is None)  # A climb ends no lower than it starts.
        # At a tie, rounding can put false violations above all the true ones. So try lower down.
        above = ranks[: (damped > 0).sum(), index, 0]
        rows += above[:: len(above) // (2 * _RECHECKED) + 1].tolist()
        candidates = [(noise[0][row], noise[1][row]) for row in dict.fromkeys(rows)]
        if tops is not None:
            reals, heights = tops[0][index], tops[1][index]
            best = np.argsort(-heights, kind="stable")[:_RECHECKED]
            rows = [row for row in best if row == best[0] or heights[row] > 0]
            candidates = [(reals[row], noise[1][starts[index, row]]) for row in rows] + candidates
        counts = int((damped > -np.inf).sum()), int(np.isnan(damped).sum())
        prefix = name + MUTATED
        mutants = (Mutant(x.removeprefix(prefix), caught[x]) for x in names if x.startswith(prefix))
        findings[name] = Worst(
            *judge.worst(name, candidates), *counts, tops is not None, tuple(mutants)
        )
    return findings


def search_trials(
    generate: Callable[[Draw], Any],
    inequalities: Callable[[Any], Mapping[str, Sides]],
    cases: int,
    steps: int,
    seed: int,
) -> dict[str, Trial]:
    """A statement must be defined wherever its hypotheses hold, so here a NaN is an error."""
    trials = {}
    for name, found in search_each(generate, inequalities, cases, steps, seed).items():
        if found.undefined:
            raise FloatingPointError(f"{found.undefined} cases of {name!r} gave NaN.")
        witness = {"error": found.left, "bound": found.right} if found.violated else None
        closest = found.ratio if found.cases else 0.0
        trials[name] = Trial(found.cases, closest, found.violated, witness, mutants=found.mutants)
    return trials


def confirms(
    generate: Callable[[Draw], Any],
    inequality: Callable[[Any], Sides],
    values: Sequence[np.ndarray],
) -> bool:
    """Whether the case with these values, taken as exact fractions, is a violation in mpmath."""

    def sides(values: Sequence[Array]) -> tuple[dict[str, tuple[Array, Array]], None]:
        return {"": as_sides(inequality(generate(Draw(values))), jnp)}, None

    return _Judge(sides, values, fractions=True).worst("", [values])[0]


def _run_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for a long program on small arrays, whose machine code is not worth tuning."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@jax.jit
def _score(left: Array, right: Array, damping: float) -> Float[Array, ""]:
    """It grows with left / right from -1 to 1, and beyond those with left - right.

    A ratio tells nothing where the sides have no sign in common, as in `f(x) <= 0`. Where there is
    nothing to try the score is `-inf`.
    """
    finite = jnp.isfinite(left) & jnp.isfinite(right)
    # Masked before any arithmetic, as an inf in a branch not taken still makes the gradient NaN.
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
        # Traced once alone, to learn whether there is a gradient before the climb is compiled.
        gradient.trace(starts[0][0, 0], starts[1][0, 0], np.int64(0))
    except (ValueError, NotImplementedError) as error:
        if "differentiation" in str(error).lower():  # As for a while loop.
            return None
        raise
    # The climb moves the noise behind the draws, so a law stays a law. The tiny eps lets Adam take
    # whole steps where the score is nearly flat.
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
    reals, heights = _run_once(jax.vmap(ascend))(*flat, np.arange(shape[0]).repeat(shape[1]))
    return np.asarray(reals).reshape(starts[0].shape), np.asarray(heights).reshape(shape)


class _Judge:
    """The same function in mpmath."""

    def __init__(self, sides: Callable[[Any], Any], example: Any, fractions: bool = False) -> None:
        self._jaxpr, shapes = jax.make_jaxpr(sides, return_shape=True)(example)
        self._fractions = fractions
        self._structure, self.names = jax.tree.structure(shapes), list(shapes[0])
        # The first finds an excess. The others have more digits and move the rounded constants, so
        # an excess that is due to either kind of rounding does not survive them.
        self._machines = Machine(60), Machine(80, salt=1), Machine(100, salt=2)
        if missing := self._machines[0].unsupported(self._jaxpr):
            raise NotImplementedError(f"mpmath has no rule for {', '.join(sorted(missing))}.")

    def worst(self, name: str, candidates: list[Any]) -> tuple[bool, float, float, float, Any, Any]:
        """The first candidate that violates the inequality, or else the tightest."""
        results = []
        for noise in candidates:
            pairs, case = self._run(self._machines[0], noise)
            sides = list(zip(*pairs[name], strict=True))
            excesses = {entry: x - y for entry, (x, y) in enumerate(sides) if x > y}
            for machine in self._machines[1:]:
                if excesses:
                    left, right = self._run(machine, noise)[0][name]
                    excesses = {i: x for i, x in excesses.items() if _agrees(x, left[i] - right[i])}
            violated = bool(excesses)
            x, y = max([sides[entry] for entry in excesses] or sides, key=_tightness)
            tightness = float(min(_tightness((x, y))[0], math.inf if violated else 1))
            case = jax.tree.map(lambda a: np.asarray(a, float if a.dtype == object else None), case)
            results.append((violated, float(x), float(y), tightness, case, noise))
            if violated:
                break
        return max(results, key=lambda result: (result[0], result[3]))

    def _run(self, machine: Machine, noise: Any) -> Any:
        def exact(x: float) -> Any:
            simple = as_fraction(x)
            return (
                machine.mp.mpf(x)
                if simple is None
                else machine.mp.mpf(simple.numerator) / simple.denominator
            )

        inputs = [
            each(exact, x) if self._fractions and x.dtype.kind == "f" else machine.exactly(x)
            for x in noise
        ]
        results = machine.run(self._jaxpr, *inputs)
        return jax.tree.unflatten(self._structure, results)


def _tightness(sides: tuple[Any, Any]) -> tuple[Any, Any]:
    """The ratio, and the difference to break its ties. What was not tried comes last."""
    x, y = sides
    return (ratio(x, y), x - y if x != y else 0) if x == x and y < math.inf else (-math.inf, 0)


def _agrees(excess: Any, again: Any) -> bool:
    """Whether other digits and other rounding of the constants leave an excess as it is."""
    return bool(again == excess or abs(again - excess) < excess / 1000)

"""What is read, what is asked of a solver, and what it answers."""

from typing import Any, Literal, NamedTuple, TypeAlias

from jaxtyping import Array, Bool, Float, Int

from .._text.tokens import PAD

State: TypeAlias = Any
"""A pytree of fixed shape. In a process that gives `subfamily`, it has a leading task axis."""

Texts: TypeAlias = Int[Array, "batch time"]
"""Tokens that are in range, and padded on the right."""

Want: TypeAlias = Literal[
    "scores", "states", "trajectory", "predictions", "beliefs", "smoothed", "best"
]


class Steps(NamedTuple):
    """Inputs and observations. A solver gets arrays `[batch, time, ...]`, a process one step."""

    x: Any
    """The input, which is given and not predicted. Text has None."""
    y: Any
    """The observation. For text it is the token, and `lt.PAD` where the mask is False."""
    mask: Any
    """False at a step that is not learned from. In text, such steps come only at the end."""
    eps: Any = None
    """For real numbers, the rounding error of the dtype in which they were given."""

    @classmethod
    def of_tokens(cls, tokens: Texts) -> "Steps":
        """The steps of texts that are padded on the right."""
        return cls(None, tokens, tokens != PAD)


class Request(NamedTuple):
    """What a solver is asked for. `Solution` says what answers each `want`."""

    want: Want
    steps: Steps
    log_prior: Float[Array, " task"] | None = None
    """Only for "predictions". It need not sum to 1, and may be all `-inf`."""
    start: State = None
    """Only for "states": a state for each sequence to go on from, or None for the initial one."""


class Solution(NamedTuple):
    """A solver's answer. A field with a time axis has a row *before* each step.

    The reader appends a masked step where it needs the row after the last one.

    | `want` | `log_likelihoods` | And |
    |---|---|---|
    | "scores" | `[batch, task]` | |
    | "states" | `[batch, task]` | `state` |
    | "trajectory" | `[batch, time, task]` | |
    | "predictions" | | `law`, and perhaps `log_probs` |
    | "beliefs" | `[batch, time, task]` | `hidden`: laws `[batch, time, task, hidden]` |
    | "smoothed" | `[batch, task]` | `hidden`: the same, given all the steps |
    | "best" | `[batch, task]`, with the best path | `hidden`: that path, `[batch, time, task]` |
    """

    log_likelihoods: Any = None
    """A `RunningSum` of log q(observations | task)."""
    state: State = None
    """Each sequence's state after its steps."""
    hidden: Any = None
    law: Any = None
    """The law of each observation, mixed over the tasks, with the leading axes `[batch, time]`."""
    log_probs: Any = None
    """A `RunningSum` with the log-probability of each observation, if `law.log_prob` lacks it."""
    ok: Bool[Array, " batch"] | None = None
    """False for a sequence that the solver's `fallback` must read again. None vouches for all."""

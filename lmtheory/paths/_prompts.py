"""From prompts to likelihoods: what a world knows apart from its prior."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from jaxtyping import Array, Float

from .._arguments.digits import rearranged
from .._language import naming
from .._language.language import Language
from .._text.prompt import Prompt
from . import _scoring
from ._layout import HOLE, Layout, Lengths, count_steps, hides_steps, step_lengths
from ._roles import DELIMITER, IGNORED, QUERY, Roles, without_queries


@final
class PromptScorer:
    """Lays prompts out in a language's tokens, and scores them under the roles' tasks."""

    def __init__(self, language: Language, roles: Roles) -> None:
        self.language, self.roles = language, roles
        self._structure = language.tasks.text_structure()  # Once: it may gather sharded tasks.

    def step_tables(self, prompt: Any, *, with_queries: bool) -> Float[Array, "*prompt steps task"]:
        if isinstance(prompt, list | tuple) and not prompt:
            raise ValueError("The list of prompts is empty.")
        prompts, roles = as_prompts(prompt), self.roles
        count_steps(prompts, roles.steps)
        if roles.by_path and with_queries:
            raise ValueError(
                "Queries that depend on the whole path fit in no step table. World.posterior takes "
                "them one prompt at a time, and lt.paths.step_log_likelihoods leaves them out."
            )
        if roles.by_path:
            roles = Roles(roles.families, None, 0, roles.steps)
        layouts = []
        for one in prompts:
            if hides_steps(one):
                raise ValueError(
                    "A hidden step ties the steps together, so this prompt has no step table. "
                    "World.posterior sums it out for each path, one prompt at a time."
                )
            tokens, labels = Layout.join(self._examples(one, ()))
            layouts.append(Layout(tokens, labels if with_queries else without_queries(labels)))
        tables = _scoring.tables(roles, layouts)
        return rearranged(tables, lambda x: x[0]) if isinstance(prompt, Prompt) else tables

    def log_likelihoods(self, prompt: Prompt, paths: np.ndarray) -> Float[np.ndarray, " path"]:
        """log q(prompt | path), with every step shown."""
        (text,) = self.pieces(prompt, 1)
        return np.asarray(_scoring.path_log_likelihoods(self.roles, text, paths)[0])

    def response_laws(
        self, prompt: Prompt, lengths: Sequence[int], paths: np.ndarray
    ) -> Float[np.ndarray, "path response"]:
        """q(y | prompt, path) with every step shown, also if the path cannot give the prompt."""
        (text,) = self.pieces(prompt, lengths)
        # The prompt moves the tasks' states but is not scored, so no division by its likelihood is
        # needed.
        whole = self.with_response(Layout.of(text.tokens, IGNORED), prompt, lengths)
        kept = range(sum(lengths))
        return np.exp(_scoring.path_log_likelihoods(self.roles, whole, paths, kept)).T

    def pieces(self, prompt: Prompt, lengths: Lengths) -> list[Layout]:
        """The prompt in parts whose holes can be summed out apart. The last ends with the query."""
        steps = count_steps([prompt], self.roles.steps)
        examples = self._examples(prompt, step_lengths(lengths, steps))
        if not self.roles.resets:
            return [Layout.join(examples)]
        # After a reset, examples are independent given the path. So each one's holes cost a sum of
        # their own, and not a factor in one joint sum.
        whole = [example for example in examples if not len(example.holes)]
        return [*(example for example in examples if len(example.holes)), Layout.join(whole)]

    def with_response(self, text: Layout, prompt: Prompt, lengths: Sequence[int]) -> Layout:
        """The text, and then a hole for each token of the response."""
        query = self.language.encode(prompt.query)
        self.roles.check_example_length(len(query) + sum(lengths), "The query with its response")
        return Layout.join([text, *(Layout.of([HOLE] * n, j) for j, n in enumerate(lengths))])

    def _examples(self, prompt: Prompt, lengths: Sequence[int]) -> list[Layout]:
        """Each demonstration with its delimiter, then the query. A hidden step is holes."""
        layouts, words = [], self.language.vocabulary
        ends = naming.encode_delimiters(prompt, self._structure, words, self.language.delimiter)
        for index, (query, *steps) in enumerate(naming.encode_demonstrations(prompt, words)):
            parts = [Layout.of(() if query is None else query, QUERY)]
            parts += [
                Layout.of([HOLE] * lengths[j] if x is None else x, j) for j, x in enumerate(steps)
            ]
            length = sum(len(part.tokens) for part in parts)
            self.roles.check_example_length(length, f"Demonstration {index}")
            layouts.append(Layout.join([*parts, Layout.of([ends[index]], DELIMITER)]))
        return [*layouts, Layout.of(words.encode_part(prompt.query), QUERY)]


def as_prompts(prompt: Any) -> list[Any]:
    return list(prompt) if isinstance(prompt, list | tuple) and prompt else [prompt]

"""A causal language model, as a law of texts after headers."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, final

import numpy as np
from jaxtyping import Float

from .._arguments.limits import choice
from .._text.names import quote
from . import _chat, _config, _loading
from ._predictor import ModelPredictor
from ._tokens import Ids, Pieces, Speller, Spelling, TooLong

DEFAULT = "HuggingFaceTB/SmolLM2-360M"


class Scores(NamedTuple):
    """One text under each header."""

    ids: list[list[Ids]]
    """By header and piece. A header can change how the piece after it is spelt."""
    log_probs: list[list[Float[np.ndarray, " token"]]]

    @property
    def totals(self) -> Float[np.ndarray, "piece header"]:
        return np.array([[piece.sum() for piece in pieces] for pieces in self.log_probs]).T


@final
class Model:
    """A causal language model from Hugging Face, which scores texts after headers.

    The model reads its start token, the header and the text. Their ids are those of the whole
    text, and decode to exactly what you wrote, also for SentencePiece tokenizers.

    - A demonstration gets a newline, and is spelt as if more text followed it.
    - A space at the end of a header, a step or a query is scored with the word after it.
    - Where one token would straddle two parts, as for "walk" and "ing", the text is cut there.
    - Accents are composed, and the spelling of a special token is read as that token.
    - A tokenizer that cannot spell a text gets a warning, or an error if it lacks a character.
    - Mistral's tokenizers get transformers' correction of their pattern, whether or not
      `mistral-common` is installed.

    No code of the model's repository is run. An MXFP4 or FP8 checkpoint is unpacked into plain
    weights, so it takes the memory of `dtype`. For FP8, transformers needs the package
    `accelerate`.

    Args:
        name: A name on the Hub, or a local folder.
        dtype: What to compute in, whatever the checkpoint is stored in.
        device: A torch device. By default it is a GPU if torch has one.
        start: The token to read first, as text or an id, or "" for none. By default it is the one
            that the tokenizer opens texts with, or else its end-of-text token. It is left out
            before a header that opens with it, or with the special token of a chat template.

    Attributes:
        context: The most tokens that the model can read, or None if it states no limit.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT,
        *,
        dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32",
        device: str | None = None,
        start: str | int | None = None,
    ) -> None:
        choice(dtype, "dtype", "float32", "float64", "bfloat16", "float16")
        # torch is optional, so `_forward`, which imports it, is loaded only after this check.
        _loading.require_extra()
        import torch

        from . import _forward

        if device != "cpu":  # When JAX starts it takes most of a GPU, unless it is told not to.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if device is None:
            apple = torch.backends.mps.is_available() and dtype != "float64"
            device = "cuda" if torch.cuda.is_available() else "mps" if apple else "cpu"
        try:
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}"
            ) from None
        self.name = os.fspath(name)
        network, self.tokenizer = _loading.load(name, dtype)
        self.network = network.to(device).eval()
        try:
            with _loading.without_kernels():  # Some layers ask for theirs at the first pass.
                looks_ahead = _forward.looks_ahead(self.network)
        except (RuntimeError, ImportError, OSError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"{quote(self.name)} cannot run in {dtype} on {device}: {cause}"
            ) from error
        if looks_ahead:
            raise ValueError(f"{quote(self.name)} is not causal: it reads later tokens too.")
        self.context: int | None = _config.context(network.config)
        size = network.get_input_embeddings().weight.shape[0]
        self._speller = Speller(self.tokenizer, self.name, size, self.context, start)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.network.dtype}, {self.network.device})"

    def log_probs(
        self, headers: Sequence[str], texts: Sequence[str]
    ) -> Float[np.ndarray, "text header"]:
        """log q(text | header) for every pair. An empty text has log-probability 0.

        Each header is run once, and the texts follow its cache in batches. A long opening that
        several texts share is run once too. A model with a recurrent state, or with LongRoPE past
        its switch, rereads the header for each batch.

        Args:
            headers: What the model reads first.
            texts: What is scored after each.

        Returns:
            `[text, header]`.
        """
        for name, strings in (("headers", headers), ("texts", texts)):
            if isinstance(strings, str) or not all(isinstance(x, str) for x in strings):
                raise TypeError(f"{name} must be a list of strings.")
        scores = self._scores(headers, [(text,) for text in texts], goes_on=False)
        return np.array([x.totals for x in scores]).reshape(len(texts), len(headers))

    def as_predictor(
        self, vocabulary: Sequence[str], *, prefix: str = "", separator: str = ""
    ) -> ModelPredictor:
        """This model as a predictor of a language's tokens, to hold against its Bayes reader.

        Args:
            vocabulary: One text for each of the language's tokens, in order, such as
                `[" a", " b"]`. Each must be one token of the model.
            prefix: Text that the model reads before every sequence.
            separator: Text that the model reads after every token, and does not have to predict.
                With `["H", "T"]` and `", "`, it reads "H, T, H, ".

        Returns:
            A `Predictor` whose laws are the model's, renormalised over those tokens.

        Example:
            ```py
            predictor = lt.pretrained.Model("distilbert/distilgpt2").as_predictor([" a", " b"])
            language = lt.zoo.markov_pool(8, 2)
            lt.kl(language, predictor, language.sample(jax.random.key(0), 4, 32).tokens).mean()
            ```
        """
        texts = vocabulary, prefix, separator
        return ModelPredictor(self.network, self._speller, self.context, *texts)

    def _scores(
        self,
        headers: Sequence[str],
        texts: Sequence[Pieces],
        *,
        chat: Mapping[str, Any] | None = None,
        goes_on: bool = True,
        answers: bool = False,
    ) -> list[Scores]:
        """Every text under every header.

        `chat` has the options of the chat template, if that is to be used. A text that `goes_on`
        is spelt as if a word followed. With `answers`, only each one's last piece is scored.
        """
        from . import _forward

        if chat is None:
            lay_out = _as_one_text(self._speller, goes_on=goes_on and not answers)
        else:
            lay_out = _chat.Chat(self._speller, chat, answers=answers).lay_out
        layouts = {(header, text): lay_out(header, text) for header in headers for text in texts}
        if answers:
            layouts = {key: [Spelling(x[-1].ids, x[-1].spans[-1:])] for key, x in layouts.items()}
        # Texts are grouped by all that comes before their first scored token, which is run once.
        wanted: dict[Ids, dict[Ids, None]] = {}
        for (_, text), passes in layouts.items():
            for ids, spans in passes:
                self._require_room(len(ids), text)
                if rest := ids[spans[0].start :]:
                    wanted.setdefault(ids[: spans[0].start], {})[rest] = None
        if () in wanted:
            raise ValueError(
                "With no start token and an empty header, nothing comes before a text's first "
                "token, so it has no probability. Give a header or a start token."
            )
        found = {}
        for context, rests in wanted.items():
            log_probs = _forward.token_log_probs(self.network, context, list(rests))
            for rest, values in zip(rests, log_probs, strict=True):
                # The zeros line the scores up with the ids, so that the spans index both.
                found[context, rest] = np.concatenate([np.zeros(len(context)), values])

        def pieces(ids: Ids, spans: list[slice]) -> list[np.ndarray]:
            values = found.get((ids[: spans[0].start], ids[spans[0].start :]), np.zeros(0))
            return [values[span] for span in spans]

        def scores(row: list[list[Spelling]]) -> Scores:
            return Scores(
                [[x.ids[span] for x in passes for span in x.spans] for passes in row],
                [[piece for x in passes for piece in pieces(*x)] for passes in row],
            )

        return [scores([layouts[header, text] for header in headers]) for text in texts]

    def _require_room(self, length: int, text: Pieces) -> None:
        if self.context is not None and length > self.context:
            raise TooLong(
                f"A header and {quote(''.join(text))} take {length:,} tokens, and the model's "
                f"context is {self.context:,}. Nothing is cut: shorten them."
            )


def _as_one_text(speller: Speller, *, goes_on: bool) -> Callable[[str, Pieces], list[Spelling]]:
    """How to lay out a header and pieces that simply follow one another."""
    context = functools.cache(speller.header)
    opening, within = functools.cache(speller.opening), functools.cache(speller.within)

    def lay_out(header: str, pieces: Pieces) -> list[Spelling]:
        # What follows a text can change only how its last white space is spelt.
        word = ("a",) if goes_on and "".join(pieces)[-1:].isspace() else ()
        texts = _spaces_moved((header, *pieces, *word))
        ids, opens = context(texts[0])
        apart = [ids]
        for piece in texts[1:]:
            apart.append(opening(piece) if opens else within(piece))
            opens = opens and not piece
        each = speller.together(texts, apart)[: 1 + len(pieces)]
        places = itertools.pairwise(itertools.accumulate(map(len, each)))
        return [Spelling(tuple(itertools.chain(*each)), [slice(*place) for place in places])]

    return lay_out


def _spaces_moved(texts: Pieces) -> Pieces:
    """Each space that ends a piece, at the start of the word after it, where tokenizers put it."""
    moved = list(texts)
    for one, other in itertools.pairwise(i for i, text in enumerate(texts) if text):
        if moved[one].endswith(" ") and not moved[other][0].isspace():
            moved[one], moved[other] = moved[one][:-1], " " + moved[other]
    return tuple(moved)

"""Reading rules in NLTK's notation."""

import re
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from .._arguments.tables import SUM_TOLERANCE
from .._text.names import canonical, quote, suggest


class Terminal(NamedTuple):
    name: str


Body: TypeAlias = tuple[str | Terminal, ...]
Written: TypeAlias = dict[str, dict[Body, float]]
"""Each symbol's bodies with their probabilities. The start comes first."""

_PIECE = re.compile(
    r"""\s*+(?:
      (?P<comment>\#.*)
    | (?P<arrow>--?>|→|⟶|::=)
    | (?P<bar>\|)
    | (?P<more>\\(?=\s*+(?:\#|$)))
    | \[(?P<weight>[^\[\]]*+)\]
    | '(?P<a>[^']*+)' | "(?P<b>[^"]*+)"
    | [\u2018\u2019](?P<c>[^\u2019]*+)\u2019 | [\u201c\u201d](?P<d>[^\u201d]*+)\u201d
    | (?P<symbol>[\w/](?:(?!--?>)[\w/^<>-])*+(?:['\u2019]++(?=[\s|\[→]|->|$))?)
    | (?P<other>\S)
    )""",
    re.VERBOSE,
)
# The second form is the first line of a grammar that NLTK has printed.
_START = re.compile(
    r"%\s*start\s+(\S+)\s*(?:#.*)?"
    r"|Grammar with \d+ productions \(start state = (\S+)\)"
)
# The digits are bounded, since `Fraction` would work out a number such as 1e999999999 in full.
_NUMBER = re.compile(
    r"\d{1,40}\s*/\s*\d{1,40}|(?:\d{1,40}\.?\d{0,99}|\.\d{1,99})(?:[eE][-+]?\d{1,3})?"
)
_EMPTY = "ε", "ϵ"


class _Piece(NamedTuple):
    kind: str
    text: str
    line: int


class _Rule(NamedTuple):
    body: list[_Piece]
    weight: float | None
    line: int


class NotationError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_rules(text: str) -> Written:
    """The checked rules. Those of a symbol may be spread over several lines."""
    rules: dict[str, list[_Rule]] = {}
    start = None
    for first, *rest in _statements(text):
        if first.kind == "start":
            if start is not None and start.text != first.text:
                raise NotationError(first.line, f"The start is {start.text} already.")
            start = first
        elif first.kind != "symbol" or not rest or rest[0].kind != "arrow":
            raise NotationError(
                first.line, "A rule starts with one symbol and an arrow, as in S -> A 'b' [0.5]."
            )
        else:
            rules.setdefault(first.text, []).extend(_alternatives(rest[1:], first.line))
    if not rules:
        raise NotationError(1, "There are no rules. One looks like S -> A 'b' [0.5].")
    used = [x for own in rules.values() for rule in own for x in rule.body if x.kind == "symbol"]
    for piece in [start] * (start is not None) + used:
        if piece and piece.text not in rules and (piece is start or piece.text not in _EMPTY):
            raise NotationError(
                piece.line,
                f"The symbol {piece.text} has no rules. If it is a terminal, put it in quotes. "
                + suggest(piece.text, rules),
            )
    if start is None:
        _warn_of_start(rules)
    # A dict keeps a key where it first came, so naming the start twice moves it to the front.
    heads = [start.text, *rules] if start else rules
    return {head: _weighed(head, rules) for head in heads}


def _warn_of_start(rules: dict[str, list[_Rule]]) -> None:
    """People often write the words first, and the rule for a whole sentence last."""
    uses = {
        head: {x.text for rule in own for x in rule.body if x.kind == "symbol"}
        for head, own in rules.items()
    }
    start = next(iter(rules))
    reached = [start]
    for symbol in reached:  # The list grows as it is read.
        reached += uses.pop(symbol, ())
    if above := [head for head, children in uses.items() if start in children]:
        warnings.warn(
            f"The start is {start}, whose rule comes first, and it never leads to {above[0]}. For "
            f"another start, add a line such as %start {above[0]}. To keep it, add %start {start}.",
            stacklevel=5,
        )


def _statements(text: str) -> Iterator[list[_Piece]]:
    """The pieces of each rule. It goes on after a backslash, and on a line that starts with |."""
    pieces: list[_Piece] = []
    goes_on = printed = False
    for number, line in enumerate(re.split(r"\r\n?|\n", canonical(text).lstrip("\ufeff")), 1):
        if start := _START.fullmatch(line.strip()):
            yield [_Piece("start", start[1] or start[2], number)]
            printed = bool(start[2])
            continue
        new = [
            _piece(x, number, printed) for x in _PIECE.finditer(line.rstrip()) if not x["comment"]
        ]
        if not new:
            continue
        is_rule = len(new) > 1 and new[1].kind == "arrow"
        if pieces and not (goes_on or new[0].kind == "bar"):
            # A last | is an empty body, unless the next line can only be the body that it awaits.
            if is_rule or pieces[-1].kind != "bar":
                yield pieces
                pieces = []
        elif pieces and pieces[-1].kind == new[0].kind == "bar":
            raise NotationError(
                number,
                "It is unclear whether an empty body stands between this "
                "| and the one before it. Write '' for one, or drop a |.",
            )
        goes_on = new[-1].kind == "more"
        pieces += new[:-1] if goes_on else new
    if pieces:
        yield pieces


def _piece(match: re.Match[str], line: int, printed: bool) -> _Piece:
    kind = match.lastgroup or "other"
    if kind == "other":
        unclosed = match[kind] in "'\"[\u2018\u201c"
        advice = "Put a terminal in quotes, and a probability in square brackets"
        cause = "is never closed" if unclosed else f"is no part of a rule. {advice}"
        raise NotationError(line, f"The {quote(match[kind])} in column {match.end()} {cause}.")
    if len(kind) > 1:
        return _Piece(kind, match[kind], line)
    # NLTK reads a backslash as it is, but prints a terminal as Python does.
    escaped = match[kind].encode("latin-1", "backslashreplace")
    text = escaped.decode("unicode_escape", "replace") if printed else match[kind]
    if len(text) > 1 and any(map(str.isspace, text)):
        raise NotationError(line, f"{quote(text)} holds white space, which parts tokens. Split it.")
    return _Piece("terminal", text, line)


def _alternatives(pieces: list[_Piece], line: int) -> Iterator[_Rule]:
    body, weight = [], None
    for piece in pieces:
        if piece.kind == "bar":
            yield _Rule(body, weight, line)
            body, weight = [], None
        elif piece.kind == "arrow":
            raise NotationError(piece.line, "There is a second arrow. Give each rule its own line.")
        elif weight is not None:
            raise NotationError(piece.line, "A probability ends its body. Is a | missing after it?")
        elif piece.kind == "weight":
            weight = _number(piece)
        else:
            body.append(piece)
        line = piece.line
    yield _Rule(body, weight, line)


def _number(piece: _Piece) -> float:
    text = piece.text.strip()
    try:
        if _NUMBER.fullmatch(text):
            return float(Fraction("".join(text.split())))
    except ArithmeticError:
        pass
    raise NotationError(
        piece.line, f"{quote(f'[{text}]')} must be a probability, such as [0.25] or [1/4]."
    )


def _weighed(head: str, rules: dict[str, list[_Rule]]) -> dict[Body, float]:
    own = rules[head]
    bare = [rule for rule in own if rule.weight is None]
    if 0 < len(bare) < len(own):
        raise NotationError(
            bare[0].line,
            f"A rule of {head} has no probability, though others have. Give one to all or to none.",
        )
    weights = [1 / len(own) if rule.weight is None else rule.weight for rule in own]
    if abs((total := sum(weights)) - 1) > SUM_TOLERANCE:
        scaled = " ".join(f"[{x / total:.6g}]" for x in weights[:8]) if total else ""
        raise NotationError(
            own[0].line,
            f"The probabilities of {head} sum to {total:.6g}, not 1. "
            + f"Divided by that, they are {scaled}{' ...' * (len(own) > 8)}. " * bool(total)
            + "With none at all, its rules are equally likely.",
        )
    found: dict[Body, float] = {}
    for rule, weight in zip(own, weights, strict=True):
        body = tuple(
            x.text if x.kind == "symbol" else Terminal(x.text)
            for x in rule.body
            # This drops the two marks of an empty body: '', and an ε that has no rules of its own.
            if (x.text in rules if x.kind == "symbol" else x.text)
        )
        found[body] = found.get(body, 0.0) + weight / total
    return found

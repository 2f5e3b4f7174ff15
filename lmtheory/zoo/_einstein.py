"""The example of Jiao et al. (2026), "Albert Einstein was ...", as a language."""

import numpy as np

from .._arguments.limits import count, real
from .._arguments.tables import Table, is_traced, probability
from .._language.language import Language
from .._tasks.delimited import Delimited
from .._tasks.ngram import NGramTasks

_TASKS = ("profession", "nationality", "trait")

_FACTS = {
    "Einstein": ("physicist", "German", "wise"),
    "Tesla": ("inventor", "Serbian", "eccentric"),
    "Newton": ("mathematician", "English", "solitary"),
    "Curie": ("chemist", "Polish", "persistent"),
    "Darwin": ("naturalist", "English", "patient"),
    "Noether": ("mathematician", "German", "generous"),
    "Galileo": ("astronomer", "Italian", "bold"),
    "Pasteur": ("chemist", "French", "persistent"),
    "Bohr": ("physicist", "Danish", "patient"),
    "Edison": ("inventor", "American", "bold"),
}

_VAGUE = {
    "famous": ("profession", "nationality", "trait"),
    "thinker": ("profession", "trait"),
    "cosmopolitan": ("nationality", "trait"),
    "academician": ("profession", "nationality"),
}
"""Answers that suit anyone, and the tasks that give them."""


def einstein(
    *, prior_imbalance: float = 1.0, carry: float = 0.0, noise: float = 0.02, seed: int = 0
) -> Language:
    """Sentences such as `Tesla was inventor ;`, about a profession, a nationality or a trait.

    There are ten people. Some answers, such as `famous`, fit several tasks, so one demonstration
    helps and a few settle the matter.

    Args:
        prior_imbalance: The prior of the first task over that of the last: c in Assumption 16.
        carry: As in `Delimited`. What carries over is a habit of repeating the last answer half
            of the time, which makes phi of Assumption 15 positive.
        noise: The probability that a word is replaced by a uniform one.
        seed: Draws how often each task gives each person's own answer, from 55% to 80%.

    Returns:
        A language of three tasks.
    """
    if not 1 <= real(prior_imbalance, "prior_imbalance") < np.inf:
        raise ValueError(f"prior_imbalance must be finite and at least 1, not {prior_imbalance}.")
    answers = [facts[task] for task in range(len(_TASKS)) for facts in _FACTS.values()]
    words = [*_FACTS, "was", *dict.fromkeys(answers), *_VAGUE]
    people, was, size = len(_FACTS), words.index("was"), len(words)

    rng = np.random.default_rng(count(seed, "seed"))
    replies = np.zeros((len(_TASKS), people, size))
    for task, name in enumerate(_TASKS):
        vague = [words.index(word) for word, tasks in _VAGUE.items() if name in tasks]
        for person, facts in enumerate(_FACTS.values()):
            own = rng.uniform(0.55, 0.8)
            replies[task, person, words.index(facts[task])] = own
            replies[task, person, vague] = (1 - own) / len(vague)

    anyone = (np.arange(size) < people) / people
    after_one = np.tile(anyone, (len(_TASKS), size, 1))  # The law of a word given the one before.
    after_one[:, :people] = np.arange(size) == was
    after_one[:, was] = replies.mean(axis=1)
    after_two = np.repeat(after_one[:, None], size, axis=1)
    after_two[:, :people, was] = replies

    def noisy(law: np.ndarray) -> Table:
        share = probability(noise, "noise")
        return (1 - share) * law + share / size

    first_two = noisy(anyone[None, :, None]) * noisy(after_one)
    if not is_traced(carry) and probability(carry, "carry") == 0:
        sentences = NGramTasks(noisy(after_two), first_two)
    else:  # Only a state that outlives the delimiter can see the last answer, three words back.
        after_three = np.repeat(after_two[:, None], size, axis=1)
        echoes = np.eye(size)[None, was + 1 :, None]
        after_three[:, was + 1 :, :people, was] = (replies[:, None] + echoes) / 2
        sentences = NGramTasks(noisy(after_three), first_two[..., None] * noisy(after_two))
    prior = np.geomspace(1, 1 / prior_imbalance, len(_TASKS))
    return Language(
        Delimited(sentences, every=3, carry=carry),
        prior / prior.sum(),
        vocabulary=words,
        task_names=_TASKS,
    )

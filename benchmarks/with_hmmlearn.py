"""What a user of hmmlearn would write: python benchmarks/with_hmmlearn.py TABLES.npz TEXTS.json.

It prints each text's posterior, and imports neither JAX nor lmtheory.
"""

import json
import sys
from pathlib import Path

import numpy as np
from hmmlearn.hmm import CategoricalHMM
from scipy.special import softmax


def hmmlearn_scores(initial, transitions, emissions, texts):
    def score(model, text):
        try:
            return model.score(np.asarray(text)[:, None])
        except ValueError:  # How its scaling mode reports a sequence of probability zero.
            return -np.inf

    columns = []
    for tables in zip(initial, transitions, emissions, strict=True):
        model = CategoricalHMM(len(tables[0]), implementation="scaling")
        model.startprob_, model.transmat_, model.emissionprob_ = tables
        columns.append([score(model, text) for text in texts])
    return np.array(columns).T


if __name__ == "__main__":
    saved, lines = np.load(sys.argv[1]), Path(sys.argv[2]).read_text().splitlines()
    ids = {name: index for index, name in enumerate(saved["names"])}
    texts = [[ids[name] for name in json.loads(line)["text"].split()] for line in lines]
    found = hmmlearn_scores(saved["initial"], saved["transitions"], saved["emissions"], texts)
    for probs in softmax(found, axis=1):
        print(json.dumps({"probs": probs.tolist()}))

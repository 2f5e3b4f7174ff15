"""Hold `lt.zoo.ginc` to the published data: python benchmarks/ginc_published.py FOLDER.

FOLDER holds `val.json` from Xie et al.'s repository p-lambda/incontext-learning (the data set with
50 symbols). It may also hold their models as `hmms.npz` (initial, transitions, emissions,
vocabulary) and reference scores [document, concept] as `val_log_likelihoods.npy`.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import lmtheory as lt

jax.config.update("jax_enable_x64", True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    language = lt.zoo.ginc()
    records = [json.loads(line) for line in (folder / "val.json").read_text().splitlines()]
    tokens = language.encode([record["text"] for record in records])

    posterior = language.posterior(tokens)
    right = np.asarray(posterior.dominant) == [record["hmm_idx"] for record in records]
    print(f"right concept: {right.sum()} of {len(right)}")
    print(
        f"Bayes loss: {-posterior.log_evidence.sum() / (tokens != lt.PAD).sum():.6f} nats a token"
    )
    assert right.all()

    if (folder / "hmms.npz").exists():
        published = np.load(folder / "hmms.npz")
        names = "initial", "transitions", "emissions"
        gap = max(np.abs(getattr(language.tasks, name) - published[name]).max() for name in names)
        print(f"largest difference in the tables: {gap:.1e}")
        assert gap < 1e-12
        assert list(language.vocabulary) == published["vocabulary"].tolist()

    if (folder / "val_log_likelihoods.npy").exists():
        stored = np.load(folder / "val_log_likelihoods.npy")
        ours, finite = np.asarray(language.task_log_likelihoods(tokens)), np.isfinite(stored)
        gap = np.abs(ours[finite] - stored[finite]).max()
        print(
            f"largest difference in the log-likelihoods: {gap:.1e}; -inf: {np.isneginf(ours).sum()}"
        )
        np.testing.assert_allclose(ours, stored, rtol=0, atol=1e-10)


if __name__ == "__main__":
    main()

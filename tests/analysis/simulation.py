"""Synthetic runs whose truth is known."""

import numpy as np
import pandas as pd
import torch

from anchorlens import Settings, probes
from anchorlens.stats.pathways import effects_table


def make_examples(correct, rng, *, dataset="set"):
    n = len(correct)
    return pd.DataFrame(
        {
            "dataset": dataset,
            "id": [f"{i:05}" for i in range(n)],
            "question": [f"What is w{k} of s{i // 2}?" for i, k in enumerate(rng.integers(20, size=n))],
            "relation": rng.choice(["capital", "author", "genre"], n),
            "popularity": 10 ** rng.normal(3, 1, n),
            "answer": [f"a{k}" for k in rng.integers(50, size=n)],
            "correct": pd.array(correct, dtype="boolean"),
            "truncated": False,
            "retokenized": False,
            "skipped": None,
            "group": [f"s{i // 2}" for i in range(n)],
            "token_ids": [rng.integers(99, size=size) for size in rng.integers(11, 14, n)],
            "prompt_length": 10,
            "question_length": 8,
            "question_positions": [[2, 3]] * n,
            "blocked_positions": [[2, 3]] * n,
            "random_positions": [[5, 6]] * n,
            "answer_positions": [[10]] * n,
            "probe_position": 10,
            "min_logprob": -rng.exponential(size=n),
            "mean_logprob": -rng.exponential(size=n),
        }
    )


def simulate(kind, *, n=600, seed=0, dataset="set", n_layers=4, d_model=12):
    """Examples, effects and scores from real probes on made-up activations.

    Feature 0 tells right from wrong. In a `planted` run, knockout reverses it for a hidden kind of example
    that feature 1 marks, and that is more popular and more often right. A `shuffled` run has the labels
    permuted, and a knockout no different from the random one. In `verdict` and `wrong_verdict` runs,
    knockout reverses a random 80% of one verdict and none of the other.
    """
    rng = np.random.default_rng(seed)
    hidden = rng.random(n) < 0.4
    correct = rng.random(n) < (np.where(hidden, 0.75, 0.3) if kind == "planted" else 0.5)
    clean = rng.normal(size=(n, 1, d_model)) + 0.3 * rng.normal(size=(n, n_layers, d_model))
    # Layer 0, which is a baseline, has a weaker signal.
    clean[..., 0] += np.where(correct, 1.0, -1.0)[:, None] * np.where(np.arange(n_layers), 1, 0.5)
    clean[..., 1] += np.where(hidden, 1.0, -1.0)[:, None]
    noisy = [clean + rng.normal(size=clean.shape) * (0.7 if kind == "shuffled" else 0.1) for _ in range(2)]
    knockout, random = noisy
    if kind == "planted":
        knockout[hidden, :, 0] *= -3
    examples = make_examples(
        rng.permutation(correct) if kind == "shuffled" else correct, rng, dataset=dataset
    )
    if kind == "planted":
        examples["popularity"] *= np.where(hidden, 10, 1)

    def fit():
        states = {"clean": clean, "knockout": knockout}
        return probes.fit_set(
            examples,
            lambda condition, layer: torch.tensor(states[condition][:, layer]),
            Settings(),
            n_layers,
        )

    if kind.endswith("verdict"):
        chosen = ((fit().clean > 0.5) == (kind == "verdict")) & (rng.random((n, 1)) < 0.8)
        knockout = clean.copy()
        knockout[..., 0] = np.where(chosen, -9 if kind == "verdict" else 9, clean[..., 0])
    fitted = fit()
    examples["fold"] = pd.array(fitted.fold, dtype="Int64")
    by_layer = [fitted.probes.p_right(k, fitted.fold, torch.tensor(random[:, k])) for k in range(n_layers)]
    p = {"clean": fitted.clean, "knockout": fitted.knockout, "random": np.column_stack(by_layer)}
    effects = [
        effects_table(dataset, examples["id"], name, p["clean"], p[name], p["knockout"])
        for name in ("knockout", "random")
    ]
    return examples, pd.concat(effects, ignore_index=True), fitted.scores

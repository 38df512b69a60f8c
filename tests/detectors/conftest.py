from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from anchorlens.core.progress import Progress
from anchorlens.core.settings import Settings
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.runner import Runner

WIDTH = 12


@dataclass(frozen=True, eq=False)
class Planted(ExampleSet):
    """Its activations are made up, and it has no model to ask."""

    activations: dict | None = None

    def read(self, condition, layer):
        return self.activations[condition][layer]


def _planted(n=600, *, seed=0, meaningless=False, width=WIDTH, name="Planted"):
    """Two layers: noise, then two pathways that write the label along different directions.

    Feature 0 shows the pathway. Q-anchored examples carry the label in feature 1 and, weakly and reversed,
    in feature 2; A-anchored ones the other way round. Knockout reverses a Q-anchored example's evidence.
    """
    rng = np.random.default_rng(seed)
    correct, q = rng.random(n) < 0.35, rng.random(n) < 0.5
    sign = np.where(correct, 1.0, -1.0)
    clean = rng.normal(size=(2, n, width))
    clean[1, :, 0] += np.where(q, 2.5, -2.5)
    clean[1, :, 1] += np.where(q, 1.2, -0.4) * sign
    clean[1, :, 2] += np.where(q, -0.4, 1.2) * sign
    knockout = clean.copy()
    knockout[1, q, 1:] *= -1
    logprob = -np.exp(0.5 * rng.normal(size=n) - 0.2 * sign)
    rows = pd.DataFrame(
        {
            "dataset": name,
            "id": [str(index) for index in range(n)],
            "question": [f"{name} question {index}" for index in range(n)],
            "subject": None,
            "relation": rng.choice(["a", "b"], n),
            "group": [f"group {index}" for index in range(n)],
            "correct": rng.permutation(correct) if meaningless else correct,
            "fold": np.arange(n) % 4,
            "planted_q": q,
            "mean_logprob": logprob / 2,
            "min_logprob": logprob,
            "entropy": rng.random(n) - logprob,
            "question_length": rng.integers(4, 12, n),
            "prompt_length": 14,
            "token_ids": [[1] * length for length in rng.integers(16, 20, n)],
            "answer_positions": [[14, 15]] * n,
        }
    )
    activations = {"clean": torch.tensor(clean).float(), "knockout": torch.tensor(knockout).float()}
    model = SimpleNamespace(record={"n_layers": 2}, device="cpu")
    return Planted(name, rows, [], Runner(Settings(), model, Progress(False)), activations=activations)


@pytest.fixture(scope="session")
def planted():
    return _planted

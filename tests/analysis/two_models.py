"""Made-up runs of two models on the same questions, whose true differences are known.

`python -m analysis.two_models GROUPS TRIALS`, from tests/, prints how often the paired intervals hold them.
"""

import sys
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from analysis.simulation import make_examples
from scipy.special import expit, ndtr, ndtri

from anchorlens import Settings, Study
from anchorlens.analysis.comparison import pair_studies, paired_differences
from anchorlens.analysis.summary import summarise
from anchorlens.api.run_state import RunState
from anchorlens.core.results import Results
from anchorlens.stats.pathways import effects_table


class Model(NamedTuple):
    n_layers: int
    accuracy: float
    gap: float  # between the logits of right and of wrong answers, whose standard deviation is 1
    flip_rate: float  # in the later half of the layers; no verdict flips before
    answer: float
    question: float

    def truth(self):
        return {
            "accuracy": 100 * self.accuracy,
            "auc": ndtr(self.gap / np.sqrt(2)),
            "flip_rate": 100 * self.flip_rate,
            "answer": self.answer,
            "question": self.question,
            "match": 1 - self.answer - self.question,
        }


SMALL = Model(2, accuracy=0.4, gap=1.4, flip_rate=0.3, answer=0.6, question=0.1)
LARGE = Model(5, accuracy=0.6, gap=2.0, flip_rate=0.45, answer=0.3, question=0.2)


def simulate_runs(n_groups=80, seed=0):
    """Groups have 1 to 5 questions. Half of each variable's variance is its group's, and both models share 3/4."""
    rng = np.random.default_rng(seed)
    group = np.arange(n_groups).repeat(rng.integers(1, 6, n_groups))

    def normals():
        return (rng.normal(size=(5, n_groups))[:, group] + rng.normal(size=(5, len(group)))) / np.sqrt(2)

    common = normals()
    return [_run(model, group, (np.sqrt(3) * common + normals()) / 2, rng) for model in (SMALL, LARGE)]


def _run(model, group, normals, rng):
    difficulty, noise, firmness, answer_noise, question_noise = normals
    correct = difficulty < ndtri(model.accuracy)
    examples = make_examples(correct, rng)
    examples = examples.assign(
        question=[f"What is w{row} of s{subject}?" for row, subject in enumerate(group)],
        answers=[[f"a{row}"] for row in range(len(group))],
        response=np.where(correct, "right", "wrong"),
        subject=[f"s{subject}" for subject in group],
        group=[f"s{subject}" for subject in group],
        property=None,
        relation=None,
        fold=group % 5,
    )
    layers = np.arange(model.n_layers)
    is_later = layers >= model.n_layers // 2
    # The earlier layers have less signal.
    signal = model.gap * (correct[:, None] - 0.5) * np.where(is_later, 1, 0.3)
    clean = signal + noise[:, None]
    knockout = np.where((firmness < ndtri(model.flip_rate))[:, None] & is_later, -clean, clean)
    effects = effects_table("set", examples["id"], "knockout", expit(clean), expit(knockout), expit(knockout))
    keys = effects[["dataset", "id", "layer"]]
    scores = effects[[*keys, "p_clean", "pathway"]].assign(
        chosen=keys["layer"] == layers[-1],
        p_shuffled=0.5,
        shuffled_label=False,
        pathway_seed1="A",
        pathway_seed2="A",
        p_pathway=0.5,
    )
    source_scores = keys.assign(
        donor=np.roll(examples["id"].to_numpy(), 7).repeat(model.n_layers),
        skipped=None,
        z_clean=clean.ravel(),
        z_knockout=knockout.ravel(),
        z_own_answer=(model.answer * signal + (noise + answer_noise)[:, None] / 2).ravel(),
        z_own_question=(model.question * signal + question_noise[:, None] / 2).ravel(),
        z_donor=np.roll(clean, 7, axis=0).ravel(),
        cut="answer",
        crosses_cut=False,
    )
    record = {
        "settings": asdict(Settings()),
        "functions": {"grader": None, "extractor": None},
        "packages": {"anchorlens": "0.2.0"},
        "model": {"name": f"made-up/{model.n_layers}-layers", "n_layers": model.n_layers},
        "datasets": {"set": {"hash": "", "no_probe": None}},
    }
    extras = {"source_scores": source_scores}
    return Results(record=record, examples=examples, effects=effects, scores=scores, extras=extras)


def with_tables(results, change):
    """The results with `change` applied to each table of examples."""
    tables = {name: change(getattr(results, name)) for name in ("examples", "effects", "scores")}
    return replace(results, **tables, extras={"source_scores": change(results.extras["source_scores"])})


def as_study(results):
    return Study(RunState(summarise(results), None, None))


def coverage(n_groups, n_trials):
    """For each measure, the share of the paired intervals that hold the true difference."""
    holds = []
    for seed in range(n_trials):
        small, large = simulate_runs(n_groups, seed)
        [pairing] = pair_studies([("small", small), ("large", large)])["set"]
        trial = {}
        for measure, interval in paired_differences(pairing).items():
            truth = LARGE.truth()[measure] - SMALL.truth()[measure]
            trial[measure] = float(interval.low[0] <= truth <= interval.high[0])
        holds.append(trial)
    return pd.DataFrame(holds).agg(["mean", "count"])


if __name__ == "__main__":
    print(coverage(*map(int, sys.argv[1:])).round(3))

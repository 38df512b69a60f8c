"""Runs from simulated scores, with no model and no probe. Their tables come from the real statistics."""

from dataclasses import asdict

import numpy as np
import pandas as pd
from analysis.simulation import make_examples
from scipy.special import expit

from anchorlens import Settings
from anchorlens.analysis.sources import source_tables
from anchorlens.analysis.summary import analyse
from anchorlens.core.results import Results
from anchorlens.detectors.metrics import detector_table
from anchorlens.stats import tables
from anchorlens.stats.pathways import effects_table

N_LAYERS = 4


def simulated_set(
    name,
    *,
    signal=(2, 2, 2, 2),
    answer=0.5,
    question=0,
    n=160,
    rate=0.5,
    flips="planted",
    crosses_cut=False,
    probe=True,
    reads_relation=None,
):
    """One set's tables. `signal` is the gap in the logit by layer, and `answer` and `question` are shares of it.

    With `reads_relation`, the signal is that of an easy relation, which holds this share of the right answers.
    """
    rng = np.random.default_rng(list(name.encode()))
    correct = rng.permutation(n) < rate * n
    used = make_examples(correct, rng, dataset=name).assign(fold=np.arange(n) // 2 % 2, relation=None)
    read = correct
    if reads_relation:
        read = correct == (rng.random(n) < reads_relation)
        used["relation"] = np.where(read, "easy", "hard")
    used["response"] = used["answer"]
    used["min_logprob"] = rng.normal(size=n) + rng.choice([0, 1.5]) * correct
    unanswered = used.head(rng.choice([0, 30])).assign(skipped="no answer", correct=False, answer=None)
    examples = pd.concat([used, unanswered.assign(id="x" + unanswered["id"])], ignore_index=True)
    if not probe:
        no_rows = tables.empty(tables.EFFECT_COLUMNS), tables.empty(tables.SCORE_COLUMNS)
        return _tables_of(examples, *no_rows)

    gap = (read[:, None] - 0.5) * np.array(signal)
    logit = gap + rng.normal(size=(n, 1)) + 0.3 * rng.normal(size=gap.shape)
    chance_of_flip = {
        "planted": np.where(correct, 0.8, 0.2)[:, None],
        "verdict": np.where(logit > 0, 0.7, 0.05),
        "none": 0,
    }[flips]
    knocked_out = np.where(rng.random((n, 1)) < chance_of_flip, -logit, logit)
    p, p_knockout = expit(logit), expit(knocked_out)
    knockout = effects_table(name, used["id"], "knockout", p, p_knockout, p_knockout)
    random = effects_table(name, used["id"], "random", p, p, p_knockout)
    best = int(np.argmax(signal))
    cells = knockout[["dataset", "id", "layer"]]
    scores = cells.assign(
        p_clean=p.ravel(),
        chosen=cells["layer"] == best,
        p_shuffled=rng.random(p.size),
        shuffled_label=correct.repeat(N_LAYERS),
        p_pathway=rng.random(p.size),
        **dict.fromkeys(["pathway", "pathway_seed1", "pathway_seed2"], knockout["pathway"]),
    )
    found = _tables_of(examples, pd.concat([knockout, random]), scores)
    detections = {"probe": p[:, best], "min_probability": expit(used["min_logprob"].to_numpy())}
    found["detectors"] = detector_table(name, used, detections)
    if answer is not None:
        logits = cells.assign(
            skipped=None,
            z_clean=logit.ravel(),
            z_knockout=knocked_out.ravel(),
            z_own_answer=(answer * gap + 0.5 * rng.normal(size=(n, 1))).ravel(),
            z_own_question=(question * gap).ravel() + 0.5 * rng.normal(size=p.size),
            z_donor=np.roll(logit, 7, axis=0).ravel(),
            cut="answer",
            crosses_cut=crosses_cut,
        )
        found["source_means"] = source_tables(examples, logits)["source_means"]
    return found


def _tables_of(examples, effects, scores):
    summaries = analyse(examples, effects, scores)
    return {
        "examples": examples,
        "effects": effects,
        "scores": scores,
        "overview": summaries.overview,
        "findings": summaries.findings,
        "auc": summaries.controls["auc"],
    }


def run_of(*sets, detect=False):
    """Sets are analysed apart, so any of them make a run."""
    stacked = {
        name: pd.concat([found[name] for found in sets if name in found], ignore_index=True)
        for name in set().union(*sets)
    }
    entries = {
        found["overview"]["dataset"][0]: {"no_probe": "Too few." if found["scores"].empty else None}
        for found in sets
    }
    extras = {"source_means", "detectors"} if detect else {"source_means"}
    return Results(
        record={
            "settings": asdict(Settings()),
            "model": {"name": "m", "n_layers": N_LAYERS},
            "datasets": entries,
        },
        controls={"auc": stacked["auc"]},
        extras={name: stacked[name] for name in extras & stacked.keys()},
        **{name: stacked[name] for name in ("examples", "effects", "scores", "overview", "findings")},
    )

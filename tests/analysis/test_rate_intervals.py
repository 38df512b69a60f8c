"""The intervals of flip rates and of agreement, against other ways of computing them."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score
from tiny import FORMAT_1

import anchorlens as al
from anchorlens.analysis.older_tables import with_all_intervals
from anchorlens.analysis.summary import analyse
from anchorlens.stats.agreement import agreement_rows
from anchorlens.stats.curves import regrouped
from anchorlens.stats.grid import Grid
from anchorlens.stats.pathways import effects_table


def examples_in(groups):
    ids = [f"{number:04}" for number in range(len(groups))]
    return pd.DataFrame(
        {"dataset": "d", "id": ids, "group": map(str, groups), "correct": True, "skipped": None}
    )


@pytest.mark.parametrize("copies", [1, 4])
def test_a_flip_rate_has_wilsons_interval_for_the_number_of_subjects(copies):
    """Copies of a subject flip together, so they must not narrow the interval."""
    n_subjects = 200
    n_flips = np.array([0, 12, 90, 200])
    subjects = np.repeat(np.arange(n_subjects), copies)
    examples = examples_in(subjects)
    p_after = np.where(subjects[:, None] < n_flips, 0.1, 0.8)
    effects = effects_table("d", examples["id"], "knockout", np.full(p_after.shape, 0.9), p_after, p_after)
    curves = regrouped(examples, effects, "knockout", "knockout").query("verdict == pathway == 'all'")
    expected = [binomtest(count, n_subjects).proportion_ci(method="wilson") for count in n_flips]
    np.testing.assert_allclose(
        curves[["flip_rate_low", "flip_rate_high"]], 100 * np.array(expected), atol=0.5
    )


def test_agreement_has_the_intervals_of_the_textbook():
    rng = np.random.default_rng(0)
    n = 1000
    first = rng.random(n) < 0.4
    second = np.where(rng.random(n) < 0.6, first, rng.random(n) < 0.4)
    examples = examples_in(range(n))
    pathways = np.where(np.concatenate([first, second]), "Q", "A")
    scores = pd.DataFrame({"id": [*examples["id"]] * 2, "layer": np.repeat([0, 1], n), "pathway": pathways})
    scores = scores.assign(pathway_seed1=pathways, pathway_seed2=pathways)
    row, _ = agreement_rows(Grid("d", examples, scores["layer"]), scores)

    same = np.mean(first == second)
    wilson = binomtest(round(n * same), n).proportion_ci(method="wilson")
    np.testing.assert_allclose(
        [*row["agreement_low"], *row["agreement_high"]], 100 * np.array(wilson), atol=0.3
    )
    kappa = cohen_kappa_score(first, second)
    chance = (same - kappa) / (1 - kappa)
    reach = 1.96 * np.sqrt(same * (1 - same) / n) / (1 - chance)  # Cohen's standard error
    drawn = [*row["kappa_low"], *row["kappa"], *row["kappa_high"]]
    np.testing.assert_allclose(drawn, [kappa - reach, kappa, kappa + reach], atol=0.008)


def test_an_older_folder_is_drawn_with_the_intervals_and_keeps_its_numbers():
    study = al.load(FORMAT_1 / "run")
    drawn = with_all_intervals(study._state.results)
    afresh = analyse(study.examples, study.effects, study.tables["scores"])
    pairs = {
        "curves": (drawn.curves, afresh.curves),
        "agreement": (drawn.controls["agreement"], afresh.controls["agreement"]),
    }
    for name, (loaded, computed) in pairs.items():
        stored = pd.read_parquet(FORMAT_1 / "run" / "tables" / f"{name}.parquet")
        assert len(loaded.columns) > len(stored.columns)
        pd.testing.assert_frame_equal(loaded[stored.columns], stored)
        pd.testing.assert_frame_equal(loaded, computed, atol=1e-4)
    flip_rates, _ = study.plot_control("flip_rates").axes
    assert len(flip_rates.collections) == 2  # a band for each knockout

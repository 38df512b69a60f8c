import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from analysis.simulation import simulate
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from anchorlens.analysis.summary import analyse
from anchorlens.core.errors import AnchorlensError
from anchorlens.report.caveats import about_overview
from anchorlens.stats import tables

pytestmark = pytest.mark.filterwarnings("error")
NO_PROBE = tables.empty(tables.EFFECT_COLUMNS), tables.empty(tables.SCORE_COLUMNS)


def all_tables(analysis):
    return [analysis.overview, analysis.curves, analysis.findings, *analysis.controls.values()]


def test_controls_equal_scikit_learn(planted):
    examples, _, scores = planted
    analysis = analyse(*planted)
    joined = scores.merge(examples[["id", "correct", "popularity"]]).astype({"correct": bool})
    rows, following, chosen = joined.query("layer == 1"), joined.query("layer == 2"), joined.query("chosen")
    at = {name: table[table["layer"].fillna(1) == 1] for name, table in analysis.controls.items()}
    auc = pd.concat([at["auc"], at["self_awareness"]]).set_index("predictor")["auc"]
    for predictor, labels, values in [
        ("probe", rows["correct"], rows["p_clean"]),
        ("shuffled", rows["shuffled_label"], rows["p_shuffled"]),
        ("probe_best_layer", chosen["correct"], chosen["p_clean"]),
        ("mean_token_probability", rows["correct"], examples["mean_logprob"]),
        ("pathway_probe", rows["pathway"] == "Q", rows["p_pathway"]),
    ]:
        assert auc[predictor] == pytest.approx(roc_auc_score(labels, values))
    assert analysis.overview["probe_auc"][0] == auc["probe_best_layer"]
    kappa = at["agreement"].set_index("compared_with")["kappa"]
    assert kappa["next_layer"] == pytest.approx(cohen_kappa_score(rows["pathway"], following["pathway"]))
    reseeded = [*rows["pathway_seed1"], *rows["pathway_seed2"]]
    assert kappa["probe_seed"] == pytest.approx(cohen_kappa_score([*rows["pathway"]] * 2, reseeded))
    knowledge, q = at["knowledge"].set_index(["measure", "pathway"])["value"], rows.query("pathway == 'Q'")
    assert knowledge["accuracy", "Q"] == pytest.approx(100 * q["correct"].mean())
    assert knowledge["log10_popularity", "Q"] == pytest.approx(np.log10(1 + q["popularity"]).mean())


def test_row_order_and_a_trip_through_parquet_change_nothing(planted, tmp_path):
    shuffled = []
    for table in planted:
        table.sample(frac=1, random_state=0).to_parquet(tmp_path / "table.parquet")
        shuffled.append(pd.read_parquet(tmp_path / "table.parquet"))
    for ours, theirs in zip(all_tables(analyse(*planted)), all_tables(analyse(*shuffled)), strict=True):
        pd.testing.assert_frame_equal(ours, theirs)


def test_several_sets_with_and_without_probes(planted):
    bare, effects, scores = simulate("planted", n=30, dataset="bare", n_layers=1)
    bare = bare.assign(relation=None, popularity=None, min_logprob=np.nan)
    lost = bare.assign(dataset="lost", skipped="no answer", answer=None, correct=pd.NA, fold=pd.NA)
    examples = pd.concat([planted[0], lost, bare, bare.assign(dataset="no probe", fold=pd.NA)])
    analysis = analyse(examples, pd.concat([effects, planted[1]]), pd.concat([scores, planted[2]]))
    assert analysis.overview["dataset"].tolist() == ["set", "lost", "bare", "no probe"]
    assert analysis.overview["probe_auc"].isna().tolist() == [False, True, False, True]
    for table, alone in zip(all_tables(analysis), all_tables(analyse(*planted)), strict=True):
        pd.testing.assert_frame_equal(table[table["dataset"] == "set"], alone)
    claims = analysis.findings.query("dataset == 'bare'")["claim"]
    assert len(claims) and not claims.str.contains("popular|relation").any()
    assert about_overview(analysis.overview) == [
        "lost: 30 of 30 rows were skipped, so the results may not hold for the whole set. "
        "The examples' `skipped` column gives the reasons."
    ]


def test_no_probe_at_all_keeps_every_column(planted):
    empty, full = all_tables(analyse(planted[0], *NO_PROBE)), all_tables(analyse(*planted))
    assert [len(table) for table in empty] == [1, 0, 0, 0, 0, 0, 0]
    assert all(a.dtypes.equals(b.dtypes) for a, b in zip(empty, full, strict=True))


def test_no_flips_at_all_is_too_few_examples(planted):
    examples, effects, scores = planted
    scores = scores.assign(pathway="A", pathway_seed1="A", pathway_seed2="A", p_pathway=np.nan)
    analysis = analyse(examples, effects.assign(flipped=False, pathway="A", delta_p=0.0), scores)
    status = analysis.findings.set_index("claim")["status"]
    assert status["knockout_beats_random"] == "not supported"
    assert set(status[status.index.str.match("q_|self_")]) == {"too few examples"}
    assert analysis.controls["agreement"]["kappa"].isna().all()


def test_overview_and_warnings(planted):
    examples = planted[0].head(10).copy()
    examples["answer"] = ["Paris", "paris", "PARIS ", "Paris", "a", "b", "c", "d", None, None]
    examples["skipped"] = [None] * 8 + ["no answer"] * 2
    examples["truncated"] = examples["retokenized"] = [True] * 3 + [False] * 7
    examples["random_positions"] = [[]] * 6 + [[5, 6]] * 4
    overview = analyse(examples, *NO_PROBE).overview
    counts = ["rows", "used", "skipped", "truncated", "blocked_share", "random_short", "top_answer_share"]
    assert overview.loc[0, counts].tolist() == [10, 8, 2, 3, 25, 75, 50]
    expected = ["50% of the answers are 'Paris'", "cut off", "skipped", "tokenised again"]
    assert all(part in text for part, text in zip(expected, about_overview(overview), strict=True))


def test_tables_that_do_not_match_are_refused(planted):
    examples, effects, scores = planted
    for mismatched in [
        (examples.iloc[1:], effects, scores),
        (examples, pd.concat([effects, effects.head(1)]), scores),
        (examples, effects, scores.iloc[1:]),
    ]:
        with pytest.raises(AnchorlensError, match="'set'"):
            analyse(*mismatched)


@pytest.mark.full
def test_the_statistics_need_no_torch():
    code = "import sys, anchorlens.stats.curves, anchorlens.stats.baselines; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

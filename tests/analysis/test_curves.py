import numpy as np
import pandas as pd
import pytest

from anchorlens.analysis.summary import analyse
from anchorlens.core.errors import AnchorlensError
from anchorlens.patching.anchored_patching import PatchSweep
from anchorlens.stats import tables
from anchorlens.stats.pathways import delta_p, effects_table


def test_delta_p_follows_the_first_verdict():
    np.testing.assert_allclose(
        delta_p([0.9, 0.9, 0.2, 0.2, 0.5], [0.1, 1, 0.7, 0.1, 0.6]), [-80, 10, -50, 10, -10]
    )


def test_the_pathway_always_comes_from_knockout():
    table = effects_table(
        "d", ["b", "a"], "random", [[0.9, 0.2]] * 2, [[0.4, 0.3]] * 2, [[0.8, 0.6], [0.1, 0.5]]
    )
    assert table[["id", "layer", "flipped", "pathway"]].to_numpy().tolist() == [
        ["b", 0, True, "A"],
        ["b", 1, False, "Q"],
        ["a", 0, True, "Q"],
        ["a", 1, False, "A"],
    ]
    nothing = effects_table("d", [], "random", *[np.empty((0, 3))] * 3)
    pd.testing.assert_frame_equal(nothing, tables.empty(tables.EFFECT_COLUMNS))


@pytest.mark.parametrize("bad", [[[np.nan]], [[1.5]], [[0.1, 0.2]], [0.1]])
def test_bad_probabilities_are_refused(bad):
    with pytest.raises(AnchorlensError):
        effects_table("d", ["a"], "knockout", [[0.5]], bad, [[0.5]])


def test_curves_equal_a_plain_filter_and_mean(planted):
    examples, effects, scores = planted
    effects = effects[(effects["condition"] == "knockout") | (effects["id"] > "00100")]
    curves = analyse(examples, effects, scores).curves
    assert len(curves) == 3 * 3 * 3 * 4 and (curves["n"] < 5).any()
    joined = effects.merge(examples[["id", "correct", "group"]])
    for curve in curves.itertuples():
        rows = joined[(joined["condition"] == curve.condition) & (joined["layer"] == curve.layer)]
        q = rows["flipped"] if curve.grouped_by == "random" else rows["pathway"] == "Q"
        right = rows["p_clean"] > 0.5
        keep = {"Q": q, "A": ~q, "right": right, "wrong": ~right, "all": q | ~q}
        rows = rows[keep[curve.pathway] & keep[curve.verdict]]
        assert curve.n == len(rows)
        assert curve.flip_rate == pytest.approx(100 * rows["flipped"].mean(), nan_ok=True)
        if rows["group"].nunique() < 5:
            assert np.isnan([curve.delta_p, curve.delta_p_low, curve.accuracy, curve.accuracy_high]).all()
        else:
            assert curve.delta_p == pytest.approx(rows["delta_p"].mean())
            assert curve.accuracy == pytest.approx(100 * rows["correct"].mean())
            assert curve.delta_p_low <= curve.delta_p <= curve.delta_p_high
            assert 0 <= curve.accuracy_low <= curve.accuracy <= curve.accuracy_high <= 100


def test_patch_curves_equal_a_plain_groupby():
    rng = np.random.default_rng(0)
    shared = {"dataset": "d", "span": "question", "site": "resid_post", "source": "donor"}
    rows = [
        shared
        | {"id": str(i), "group": str(i // 2), "patched_layer": layer, "delta": rng.normal(), "skipped": None}
        | sweep
        for i in range(40)
        for layer in (0, 2, 3)
        for sweep in (
            {"readout": "probe", "read_layer": 4, "pathway": "QA"[i % 2]},
            {"readout": "answer", "read_layer": None, "pathway": None},
        )
    ]
    patches = pd.DataFrame([*rows, shared | {"id": "x", "readout": "probe", "skipped": "no donor"}])
    curves = PatchSweep.mean_curves(patches)
    keys = ["readout", "pathway", "patched_layer"]
    both = pd.concat([patches, patches.assign(pathway="all")])
    expected = both.groupby(keys)["delta"].agg(["size", "mean"])
    np.testing.assert_allclose(curves.sort_values(keys)[["n", "delta"]], expected)
    assert curves["read_layer"].isna().tolist() == (curves["readout"] == "answer").tolist()
    assert ((curves["delta_low"] < curves["delta"]) & (curves["delta"] < curves["delta_high"])).all()
    pd.testing.assert_frame_equal(
        PatchSweep.mean_curves(patches.tail(1)), tables.empty(PatchSweep.curve_columns)
    )
    with pytest.raises(AnchorlensError, match="repeat"):
        PatchSweep.mean_curves(pd.concat([patches, patches]))

"""Probes that a run is given: another study's, or the user's own directions."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from matplotlib.legend import Legend
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.analysis.comparison_chart import comparison_chart
from anchorlens.analysis.control_charts import agreement_chart
from anchorlens.cli import main
from anchorlens.data.builtin import builtin_rows
from anchorlens.visual.building import PATHWAYS, line_panel, split_legend
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import Axis, Chart
from anchorlens.visual.drawing import draw

LAST = tiny.N_LAYERS - 1
ONES = np.ones(tiny.D_MODEL)


def answered(name, count):
    rows = builtin_rows(name)[::3][:count]
    return [row | {"response": row["answers"][0], "correct": tiny.coin(row["question"])} for row in rows]


TIED = {"question": "Who is Zed?", "subject": "Zed", "response": "Al", "correct": True, "fold_group": "pair"}
FIRST = [*tiny.answered(40), TIED | {"id": "zed"}]
SECOND = answered("Culture", 40)
NEW = answered("Science", 40)


def by_layer(study, column="p_clean", dataset=None):
    rows = study.effects.query("condition == 'knockout'")
    rows = rows if dataset is None else rows[rows["dataset"] == dataset]
    return rows.pivot(index="id", columns="layer", values=column).loc[rows["id"].unique()]


def by_numpy(activations, probe):
    return expit(activations.double().numpy() @ np.asarray(probe.direction, float) + probe.bias)


@pytest.fixture(scope="module", autouse=True)
def no_pictures():
    """Laying them out would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("anchorlens.report.publishing._pictures", lambda _: {})
        yield


@pytest.fixture(scope="module")
def source_folder(saved_run):
    return saved_run({"First": FIRST, "Second": SECOND}, site="mlp_out", folds=3)


@pytest.fixture(scope="module")
def source(source_folder):
    return al.load(source_folder, progress=False)


@pytest.fixture(scope="module")
def run(model_of):
    return lambda data, **options: al.run(model_of(), data, **{"sources": False, "progress": False} | options)


@pytest.fixture(scope="module")
def direction():
    return al.Probe(torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0)) / 20, 0.1)


def test_a_studys_own_data_get_its_own_scores_and_sources(run, source):
    again = run({"First": FIRST[::-1]}, probe=source, sources=True)
    columns = ["dataset", "id", "layer", "p_clean", "chosen", "pathway"]
    for table, kept in (("scores", columns), ("source_scores", slice(None))):
        ours = again.tables[table].loc[:, kept]
        theirs = ours[["dataset", "id", "layer"]].merge(source.tables[table].loc[:, kept])
        pd.testing.assert_frame_equal(ours, theirs, check_like=True, atol=1e-4)
    assert again.settings.site == "mlp_out"
    assert again.overview["probe_auc"][0] == pytest.approx(source.overview["probe_auc"][0])
    assert any("41 of 41 examples" in warning for warning in again.warnings)
    assert set(again.tables["agreement"]["compared_with"]) == {"next_layer"}
    assert "seed" not in repr(agreement_chart(again.tables["agreement"]).legend)


def test_a_row_is_scored_by_the_fold_that_never_saw_it_and_a_new_row_by_the_mean(run, source):
    fitted = source.examples.set_index("question")
    plain = {"response": "Lima", "correct": True}
    other_fold = next(
        row
        for row in FIRST
        if fitted.loc[row["question"], "fold"] != fitted.loc[FIRST[0]["question"], "fold"]
    )
    seen = {
        "recased": ({"question": FIRST[0]["question"].upper(), "fold_group": "chain"}, FIRST[0]),
        "other set": ({"question": SECOND[0]["question"]}, SECOND[0]),
        "subject": ({"question": f"Is {FIRST[9]['subject']} big?", "subject": FIRST[9]["subject"]}, FIRST[9]),
        "tie": ({"question": "Who is Yan?", "fold_group": "pair"}, TIED),
        "through a tie": ({"question": "Who is Xi?", "fold_group": "chain"}, FIRST[0]),
    }
    rows = [plain | row | {"id": name} for name, (row, _) in seen.items()]
    in_two_folds = {"question": FIRST[0]["question"], "subject": "What", "fold_group": "pair"}
    if fitted.loc[TIED["question"], "fold"] == fitted.loc[FIRST[0]["question"], "fold"]:
        in_two_folds["question"] = other_fold["question"]
    rows.append(plain | in_two_folds | {"id": "two folds"})
    study = run({"Mixed": [*rows, *NEW]}, probe=source)

    assert "every given probe" in study.examples.set_index("id").loc["two folds", "skipped"]
    assert study.record["datasets"]["Mixed"]["seen"] == {"First": 4, "Second": 1}
    assert any("5 of 45 examples" in warning for warning in study.warnings)
    assert "given, and not fitted" in study.methods() and "In 5 rows" in study.methods()
    assert "scored 40 rows" in study.methods() and "we fitted" not in study.methods()
    means = [source.probe(LAST, dataset=name) for name in ("First", "Second")]
    mean = al.Probe((means[0].direction + means[1].direction) / 2, (means[0].bias + means[1].bias) / 2)
    assert torch.allclose(study.probe(LAST).direction, mean.direction)
    for condition, column in (("clean", "p_clean"), ("knockout", "p_after")):
        activations = study.activations(LAST, condition=condition)
        expected = by_numpy(activations, mean)
        for index, (_, original) in enumerate(seen.values()):
            dataset, fold = fitted.loc[original["question"], ["dataset", "fold"]]
            expected[index] = by_numpy(activations[index], source.probe(LAST, dataset=dataset, fold=fold))
        np.testing.assert_allclose(by_layer(study, column)[LAST], expected, atol=1e-6)

    # This question is new to the run, and not to its probes.
    unasked = SECOND[20]
    typed = study.trace(question=unasked["question"], answer=unasked["response"], subject=unasked["subject"])
    np.testing.assert_allclose(
        typed.scores["p_clean"], source.trace(unasked["id"]).scores["p_clean"], atol=1e-4
    )


@pytest.mark.parametrize(("name", "options"), [("Second", {}), ("New", {"probe_dataset": "Second"})])
def test_one_sets_probes_are_chosen_by_name(run, source, name, options):
    study = run({name: [*NEW[:8], FIRST[0]]}, probe=source, **options)
    expected = by_numpy(study.activations(1), source.probe(1, dataset="Second"))
    np.testing.assert_allclose(by_layer(study)[1], expected, atol=1e-6)


def test_directions_for_some_layers_serve_the_tables_and_experiments(run, direction):
    study = run(NEW, probe={LAST: direction, 0: (direction.direction.numpy()[None], [0.1])}, sources=True)
    p = by_layer(study)
    for layer in (0, LAST):
        np.testing.assert_allclose(p[layer], by_numpy(study.activations(layer), direction), atol=1e-6)
    aucs = study.tables["auc"].query("predictor == 'probe'")["auc"]
    np.testing.assert_allclose(aucs, [roc_auc_score(study.examples["correct"], p[layer]) for layer in p])
    scores = study.tables["source_scores"].dropna(subset="z_clean").query("layer == @LAST")
    np.testing.assert_allclose(expit(scores["z_clean"]), p.loc[scores["id"], LAST], atol=1e-6)

    knocked_out = study.intervene(al.Knockout("question"), name="again").table
    np.testing.assert_allclose(
        knocked_out["p_after"], by_layer(study, "p_after").to_numpy().ravel(), atol=1e-4
    )
    assert set(study.knockout(limit=4).table["read_layer"].dropna()) == {LAST}
    typed = study.trace(question="Who is Zed?", answer="Al")
    for table in (study.curves, study.tables["sources"], study.answer_only(limit=4).table, typed.scores):
        assert set(table["layer"]) == {0, LAST}
    assert f"layers 0 and {LAST}" in study.methods() and f"This is for layer {LAST}." in study.summary()
    assert any("only for layers 0 and" in warning for warning in study.warnings)
    for call in (
        lambda: study.probe(1),
        lambda: study.saliency(layer=1),
        lambda: study.patch(read_layer=1),
        lambda: typed.head_map(show="effect", read_layer=1),
    ):
        with pytest.raises(al.AnchorlensError, match="No probe was given for layer 1"):
            call()
    for call in (study.detect, study.detector):
        with pytest.raises(al.AnchorlensError, match="fits probes of its own"):
            call()


def test_directions_are_never_called_held_out_and_their_layers_are_marked(run, source):
    directions = {layer: source.probe(layer, dataset="First") for layer in (0, LAST)}
    study = run({"First": FIRST}, probe=directions, site="mlp_out")
    comparison = al.compare({"fitted": source, "mine": study}, progress=False)
    assert "trained on these questions, its score is too high" in study.summary()
    for text in (study.to_latex(), comparison.to_latex(), " ".join(comparison.warnings)):
        assert "the AUC is too high" in text and f"stands for layer {LAST}." in text
        assert "held out" not in text and "given:" not in text
    assert "held out" in source.to_latex()

    chart = comparison_chart(comparison._pairings, comparison.table, ["fitted", "mine"])
    fitted, mine = chart.panels[1].series
    assert mine.steps.tolist() == [1 / 3, 1]
    assert mine.style.mark_every_step and not fitted.style.mark_every_step


def test_what_a_probe_at_layer_0_cannot_do_is_said(run, direction, capsys):
    study = run(NEW[:6], probe={0: direction}, progress=True)
    with pytest.raises(al.AnchorlensError, match="no layer below it to patch"):
        study.patch()
    with pytest.raises(al.AnchorlensError, match="a run with given probes lacks"):
        study.plot_control("transfer")
    study.intervene(al.Knockout("subject", layers=[1]))
    assert "at layer 0, and no later edit can reach it" in capsys.readouterr().err


def test_the_legend_of_a_single_layer_shows_its_dots():
    rows = pd.DataFrame({"dataset": "Set", "pathway": ["Q", "A"], "layer": 4, "delta_p": [-30.0, -2.0]})
    panel = line_panel("", rows, "delta_p", y=Axis(), by="pathway", styles=PATHWAYS)
    figure = draw(Chart([panel], legend=split_legend(["Set"], PATHWAYS)), Canvas())
    [legend] = figure.findobj(Legend)
    keys = legend.legend_handles[-2:]
    assert [key.get_marker() for key in keys] == ["o", "o"]
    assert [key.get_markerfacecolor() == key.get_color() for key in keys] == [True, False]


def test_a_direction_that_points_the_wrong_way_keeps_its_low_auc(run, direction):
    first = run(NEW, probe={0: direction})
    is_low = (
        first.activations(0) @ direction.direction < (first.activations(0) @ direction.direction).median()
    )
    rows = [row | {"correct": bool(label)} for row, label in zip(NEW, is_low, strict=True)]
    study = run(rows, probe={0: direction})
    assert study.overview["probe_auc"][0] == 0
    assert any("points towards wrong answers" in warning for warning in study.warnings)
    assert "This is for layer 0." in study.summary() and "paired" not in study.summary()


@pytest.mark.parametrize("count", [1, 12])
def test_a_set_with_no_wrong_answer_is_scored(run, direction, count):
    huge = al.Probe(direction.direction * 1e5, 1e7)
    study = run([row | {"correct": True} for row in NEW[:count]], probe={1: huge}, sources=True)
    assert len(by_layer(study)) == count and study.overview["probe_auc"].isna().all()
    assert "supported" not in set(study.findings["status"]) and study.summary()
    warnings = " ".join(study.warnings)
    assert "round to 0 or 1" in warnings and "verdicts are “right”" in warnings


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ({0: al.Probe(ONES[:5], 0)}, f"has 5 numbers, and this model needs {tiny.D_MODEL}"),
        ({0: (ONES, 0), 1: (ONES[:5], 0), 2: (ONES, 0)}, "layer 1 has 5 numbers"),
        ({0: al.Probe(ONES * np.nan, 0)}, "direction of layer 0 holds NaN"),
        ({0: al.Probe(ONES, None)}, "bias of layer 0 holds NaN"),
        ({0: al.Probe(ONES, ONES)}, "one number"),
        ({0: al.Probe(ONES.reshape(2, -1), 0)}, "one vector"),
        ({0: al.Probe("up", 0)}, "must be numbers"),
        ({0: al.Probe(ONES * 0, 0)}, "is 0"),
        ({0: ONES}, "must be a Probe"),
        ({LAST + 1: al.Probe(ONES, 0)}, f"from 0 to {LAST}"),
        ({-1: al.Probe(ONES, 0)}, "at least 0"),
        (al.Probe(ONES, 0), "needs its layer"),
        ({}, "empty"),
        ("no/such/run", "no folder"),
    ],
)
def test_bad_directions_are_refused_before_any_answer(run, probe, message, tmp_path):
    with pytest.raises(al.AnchorlensError, match=message):
        run(NEW, probe=probe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_what_cannot_go_with_a_studys_probes_is_refused(run, source, folder_of):
    for options, message in (
        ({"site": "resid_post"}, "fitted at the site 'mlp_out'"),
        ({"position": "last"}, "fitted at the position 'answer'"),
        ({"penalty": 1}, "penalty cannot change them"),
        ({"probe_dataset": "Third"}, "probe_dataset must be one of 'First', 'Second'"),
        ({"probe": "logistic", "probe_dataset": "First"}, "must be a study"),
    ):
        with pytest.raises(al.AnchorlensError, match=message):
            run(NEW, **{"probe": source} | options)
    with pytest.raises(al.AnchorlensError, match="this model is not that one: its weights differ"):
        al.run(tiny.load(folder_of(seed=1)), NEW, probe=source, progress=False)
    with pytest.raises(al.AnchorlensError, match="takes no given probes"):
        al.calibrate("never/loaded", probe=source)


def test_the_folder_needs_no_source_and_keeps_its_probes(
    run, source_folder, model_of, direction, tmp_path, monkeypatch
):
    copy = shutil.copytree(source_folder, tmp_path / "source")
    out = tmp_path / "run"
    data = {"New": [*NEW[:12], FIRST[0]]}
    with monkeypatch.context() as stopped, pytest.raises(ZeroDivisionError):
        stopped.setattr("anchorlens.pipeline.run.fit_set", lambda *_: 1 / 0)
        run(data, probe=copy, out=out)
    shutil.rmtree(copy)
    with pytest.raises(al.AnchorlensError, match="holds another run"):
        run(data, probe={0: direction}, site="mlp_out", out=out)
    expected = by_layer(run(data, probe=copy, out=out))

    study = al.load(out, model=model_of(), progress=False)
    assert len(study.answer_only().table) == expected.size
    edits = [{"id": NEW[0]["id"], "correct": not NEW[0]["correct"]}]
    relabelled = al.load(study.relabel(edits, out=tmp_path / "relabelled").folder, progress=False)
    pd.testing.assert_frame_equal(by_layer(relabelled), expected)
    assert relabelled.settings == study.settings

    (out / "given_probes.safetensors").write_bytes(b"damaged")
    with pytest.raises(al.AnchorlensError, match=r"given_probes\.safetensors is missing or damaged"):
        al.load(out)
    run(data, probe=relabelled, out=out)  # which hands on the same probes
    assert al.load(out).record["datasets"]["New"]["seen"] == {"First": 1}


def test_a_shell_takes_a_run_folder(source, folder_of, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(NEW[:12]).drop(columns="answers").to_csv("rows.csv", index=False)

    def status(*more):
        words = ["run", "--model", folder_of(), "--data", "rows.csv", "--probe", source.folder, *more]
        monkeypatch.setattr(sys, "argv", ["anchorlens", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    assert status("--site", "resid_post") == 2
    assert "Leave out --site" in capsys.readouterr().err
    assert status("--probe-dataset", "First", "--no-sources") == 0
    [folder] = (tmp_path / "runs").iterdir()
    study = al.load(folder, progress=False)
    expected = by_numpy(study.activations(0), source.probe(0, dataset="First"))
    np.testing.assert_allclose(by_layer(study)[0], expected, atol=1e-6)

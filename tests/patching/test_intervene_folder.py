"""An intervention's place in the run folder: it is saved, replaced and carried on, and a failure leaves no trace."""

import shutil

import pandas as pd
import pytest
import tiny

import anchorlens as al
from anchorlens import hooks
from anchorlens.engine.engine import Engine

ROWS = tiny.answered(100)
pytestmark = pytest.mark.usefixtures("quick_pictures")


@pytest.fixture(scope="module")
def finished(saved_run):
    return saved_run({"A": ROWS[:50], "B": ROWS[50:]}, small_shards=True, sources=False)


@pytest.fixture
def opened(finished, model_of, tmp_path):
    return al.load(shutil.copytree(finished, tmp_path / "run"), model=model_of(), progress=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_two_values_share_a_cache_entry(study_of):
    study = study_of()
    values = [
        *(al.Knockout(span) for span in ("subject", "question")),
        *(al.Knockout(layers=layers) for layers in (0, 1, [0, 1])),
        *(al.Knockout(heads=heads) for heads in (0, 1, [(0, 0)], [(1, 0)])),
        *(al.Knockout(queries=queries) for queries in ("answer", "last_prompt_token")),
        al.Knockout(mode="zero"),
        *(al.Patch(layers=0, source=source) for source in ("donor", "mean", "zero")),
        al.Patch(layers=1, source="zero"),
        al.Patch(layers=0, source="zero", site="mlp_out"),
    ]
    found = [study.intervene(value, name="x", limit=6).table["p_after"] for value in values]
    assert len({tuple(p.round(6)) for p in found}) == len(values)


@pytest.mark.full
@pytest.mark.parametrize("value", [al.Knockout(heads=[(0, 1)]), al.Patch(layers=0, source="mean"), al.Swap()])
def test_a_stopped_intervention_carries_on_and_a_finished_one_needs_no_model(
    opened, model_of, tmp_path, monkeypatch, value
):
    copy, calls, run = shutil.copytree(opened.folder, tmp_path / "copy"), [], Engine.run

    def counted(self, *given, **options):
        calls.append(0)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return run(self, *given, **options)

    monkeypatch.setattr(Engine, "run", counted)
    stop = None
    expected = al.load(copy, model=model_of(), progress=False).intervene(value, name="x")
    whole = stop = len(calls)
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        opened.intervene(value, name="x")
    assert "x" not in set(al.load(opened.folder).effects["condition"])
    pd.testing.assert_frame_equal(opened.intervene(value, name="x").table, expected.table)
    assert len(calls) == whole + 1
    unloadable = al.load(opened.folder, model=object(), progress=False)
    pd.testing.assert_frame_equal(unloadable.intervene(value, name="x").curves, expected.curves)
    assert unloadable.activations(2, dataset="B", condition="x").isfinite().any()


def test_a_name_stands_for_one_intervention(opened):
    def sizes():
        return (
            al.load(opened.folder)
            .effects.query("condition == 'x'")
            .groupby("dataset")["id"]
            .nunique()
            .to_dict()
        )

    opened.intervene(al.Knockout(layers=0), name="x", datasets="A", limit=7)
    opened.intervene(al.Knockout(layers=[0]), name="x", datasets="B", limit=9)
    assert sizes() == {"A": 7, "B": 9}
    opened.intervene(al.Knockout(layers=1), name="x", datasets="B", limit=5)
    assert sizes() == {"B": 5}
    assert al.load(opened.folder).record["interventions"]["x"]["fields"]["layers"] == [1]


def test_a_function_is_never_served_from_the_cache_but_its_activations_are_kept(opened):
    tables = [
        opened.intervene(
            lambda batch, k=k: hooks.knockout(batch.positions("subject"), layers=k), name="x"
        ).table
        for k in (0, 1)
    ]
    assert not tables[0]["p_after"].equals(tables[1]["p_after"])
    assert len(list(opened.folder.glob("cache/function-*"))) == 6  # only the second's shards
    found = al.load(opened.folder, model=object()).activations(2, dataset="A", condition="x")
    opened.intervene(al.Knockout("subject", layers=1), name="value")
    assert (found - opened.activations(2, dataset="A", condition="value")).abs().max() < 1e-4
    shutil.rmtree(opened.folder / "cache")
    with pytest.raises(al.AnchorlensError, match="Run intervene again"):
        opened.activations(2, dataset="A", condition="x")


@pytest.mark.parametrize("inside_hook", [False, True])
def test_a_function_that_raises_leaves_the_folder_and_the_model_as_they_were(opened, model_of, inside_hook):
    def fail(*_, **__):
        raise ZeroDivisionError

    def mine(batch):
        if batch.examples[0].dataset == "A":
            return hooks.knockout(batch.positions("subject"))
        return [("blocks.1.hook_resid_post", fail)] if inside_hook else fail()

    opened.intervene(lambda batch: [], name="x", limit=5)
    before, effects = contents(opened.folder), opened.effects
    with pytest.raises(ZeroDivisionError):
        opened.intervene(mine, name="x")
    assert contents(opened.folder) == before
    assert opened.effects.equals(effects)
    assert not any(point.fwd_hooks for point in model_of().hook_dict.values())


@pytest.mark.full
def test_it_outlives_other_additions_and_reaches_the_report_as_text(model_of, tmp_path, monkeypatch):
    rows = [*ROWS[:5], *(row | {"context": row["question"]} for row in ROWS[5:50])]
    opened = al.run(model_of(), {"A": rows}, out=tmp_path / "run", sources=False, progress=False)
    opened.intervene(al.Patch("context", layers=0), name="=<b>$x^$", datasets="A")
    curves = opened.curves.query("condition == '=<b>$x^$'").reset_index(drop=True)
    opened.answer_only(limit=10)
    study = al.run(model_of(), {"C": ROWS[:40]}, out=opened.folder, sources=False, progress=False)
    pd.testing.assert_frame_equal(
        study.curves.query("condition == '=<b>$x^$'").reset_index(drop=True), curves
    )
    assert ",'=<b>" in (study.folder / "curves.csv").read_text()
    monkeypatch.undo()
    page = study.report().read_text(encoding="utf-8")
    assert "<h3>=&lt;b&gt;$x^$</h3>" in page
    assert study.effects.query("condition == '=<b>$x^$'")["id"].nunique() == 45
    assert "A: 50 examples, 5 skipped (no token of the context up to the probed one" in page

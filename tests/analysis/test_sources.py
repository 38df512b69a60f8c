"""The sources of whole runs: against plain transformers, in the folder, and in the figure."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from sklearn.linear_model import LinearRegression

import anchorlens as al
from anchorlens.analysis.sources import Sources
from anchorlens.analysis.summary import summarise
from anchorlens.core.example import from_table
from anchorlens.data.builtin import builtin_rows
from anchorlens.pipeline.donors import source_donors


def learnable(count=120):
    """Two relations, and a label that shows in the answer: even a random model's probe finds it."""
    rows = builtin_rows("Countries")
    chosen = rows[: count // 2] + rows[160 : 160 + count // 2]
    return [
        row
        | {
            "response": "Paris" if tiny.coin(row["question"]) else "Lima",
            "correct": tiny.coin(row["question"]),
        }
        for row in chosen
    ]


def raw_gap(rows, column):
    """Mantel-Haenszel, by hand."""
    parts = []
    for _, own in rows.groupby("relation"):
        right, wrong = own[own["correct"]][column], own[~own["correct"]][column]
        parts.append((right.mean() - wrong.mean(), len(right) * len(wrong) / len(own)))
    return np.average([part for part, _ in parts], weights=[weight for _, weight in parts])


def gap(rows, column):
    """Less what the donors' own logits explain, with scikit-learn's slope."""
    cells = pd.get_dummies(rows["relation"] + rows["correct"].astype(str))
    slope = LinearRegression().fit(cells.assign(donor=rows["donor"]), rows[column]).coef_[-1]
    return raw_gap(rows, column) - slope * raw_gap(rows, "donor")


def in_sentences(rows, template="For {subject} it is {response}"):
    return [row | {"response": template.format(**row), "answer_span": row["response"]} for row in rows]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {}),
        pytest.param("gpt2", {"prompt": "raw", "site": "mlp_out"}, marks=pytest.mark.full),
        pytest.param("mistral", {"prompt": "chat", "position": "last"}, marks=pytest.mark.full),
    ],
)
def test_the_shares_equal_those_of_plain_transformers(model_of, folder_of, kind, family, settings):
    rows = learnable(80)
    if settings.get("prompt") != "raw":
        rows = in_sentences(rows)
    if "position" in settings:
        rows = [
            row
            | {
                "context": f"On {row['subject']}.",
                "response": row["response"] + " now",
            }
            for row in rows
        ]
    study = al.run(model_of(family, kind), {"Tiny": rows}, progress=False, **settings)
    plain, examples = tiny.plain(folder_of(family)), study.examples.set_index("id", drop=False)
    stored, found = study.tables["source_scores"].query("layer == 1").dropna(subset="donor"), []
    assert len(stored) > 70

    def start(example):
        """That of the exact answer, with any space that is a token of its own."""
        first = example.answer_positions[0]
        return first - (tiny.tokenizer().decode(example.token_ids[first - 1]) == " ")

    def z(own, asks, answers, edit=None):
        tokens = (
            asks.token_ids[: start(asks)] + answers.token_ids[start(answers) : answers.probe_position + 1]
        )
        direction, bias = study.probe(1, fold=own.fold)
        state = reference.forward(plain, tokens, site=study.settings.site, edit=edit)[1][1, -1]
        return float(state.double() @ direction.double() + bias)

    for row in stored.itertuples():
        own, donor = examples.loc[row.id], examples.loc[row.donor]
        assert (own.fold, own.relation) == (donor.fold, donor.relation) and own.group != donor.group
        blocked = reference.knocking_out(own.blocked_positions, range(3))
        logits = [z(own, own, own), z(own, own, own, blocked), z(own, donor, own), z(own, own, donor)]
        logits.append(z(own, donor, donor))
        found.append([own.relation, bool(own.correct), *logits])
    found = pd.DataFrame(
        found, columns=["relation", "correct", "clean", "knockout", "answer", "question", "donor"]
    )
    np.testing.assert_allclose(stored.filter(like="z_"), found.iloc[:, 2:], atol=1e-4)
    expected = {name: gap(found, name) / gap(found, "clean") for name in ("answer", "question")}
    shares = study.sources().table.query("layer == 1").set_index("source")
    assert shares["share"].to_dict() == pytest.approx(
        expected | {"match": 1 - sum(expected.values())}, abs=1e-4
    )
    assert shares["knockout_share"].iloc[0] == pytest.approx(
        1 - gap(found, "knockout") / gap(found, "clean"), abs=1e-4
    )


def test_donors_depend_on_no_label_and_not_on_the_order_of_the_rows(study):
    examples = from_table(study.examples)
    changed = [replace(one, correct=not one.correct) for one in reversed(examples)]
    first, second = source_donors(examples, 0), source_donors(changed, 0)
    assert [first(one).id for one in examples] == [second(one).id for one in reversed(changed)]


@pytest.mark.full
@pytest.mark.usefixtures("quick_pictures")
def test_sources_can_be_skipped_and_added_later_in_either_way(folder_of, tmp_path):
    options = {"model": folder_of(), "data": {"Tiny": learnable(60)}, "progress": False}
    whole = al.run(**options)
    without = al.run(**options, sources=False, out=tmp_path / "a")
    assert "sources" not in without.tables and not (tmp_path / "a/sources.png").exists()
    assert "not measured" in without.summary()
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    assert al.load(tmp_path / "a", progress=False).sources(limit=40).table["n"].max() <= 40
    assert any("a sample of 40" in text for text in al.load(tmp_path / "a").warnings)
    al.load(tmp_path / "a", progress=False).sources()
    al.run(**options, out=tmp_path / "b")
    for name in "ab":
        stored = al.load(tmp_path / name, model="no/such/model")
        assert stored.sources(limit=30).table["n"].max() <= 30  # needs no model, and replaces nothing
        pd.testing.assert_frame_equal(stored.sources().table, whole.tables["sources"], atol=1e-4)
        assert stored.summary() == whole.summary() and (tmp_path / name / "sources.png").exists()


@pytest.mark.usefixtures("quick_pictures")
def test_a_run_of_format_1_gets_sources_and_keeps_its_numbers(tmp_path):
    old = al.load(tiny.FORMAT_1 / "run")
    assert "not measured" in old.summary()
    folder = shutil.copytree(tiny.FORMAT_1 / "run", tmp_path / "run")
    al.load(folder, model=str(tiny.FORMAT_1 / "model"), progress=False).sources()
    new = al.load(folder)
    both = (
        new.tables["source_scores"].merge(old.effects.query("condition == 'knockout'")).dropna(subset="donor")
    )
    np.testing.assert_allclose(
        torch.tensor(both["z_knockout"].to_numpy()).sigmoid(), both["p_after"], atol=1e-4
    )
    assert len(both) > 100 and new.effects.equals(old.effects)


def test_relabelling_keeps_the_sources_of_unchanged_sets_alone(model_of):
    study = al.run(model_of(), {"Same": learnable(60), "Edited": learnable(80)}, progress=False)
    first = learnable()[0]
    new = study.relabel([{"dataset": "Edited", "id": first["id"], "correct": not first["correct"]}])
    assert new.tables["sources"].equals(study.tables["sources"].query("dataset == 'Same'"))
    assert "That is not measured yet on Edited" in new.summary()
    assert set(new.sources().table["dataset"]) == {"Same", "Edited"}


def test_examples_without_a_donor_are_counted(model_of):
    rows = [row | {"relation": row["id"]} for row in learnable(60)]
    study = al.run(model_of(), {"Tiny": rows}, progress=False)
    assert study.sources().table["share"].isna().all()
    assert any("rest on 0 of 60 examples (60 skipped: no donor" in text for text in study.warnings)
    assert "No layer" in study.sources().plot().axes[0].texts[0].get_text()


def test_a_pair_that_would_not_fit_the_context_is_skipped(model_of):
    rows = [
        row
        | (
            {"context": "Lima " * 40}
            if at % 2
            else dict.fromkeys(["response", "answer_span"], "Lima " * 40 + "Paris")
        )
        for at, row in enumerate(learnable(60))
    ]
    scores = al.run(model_of(), rows, prompt="raw", reader="rules", progress=False).tables["source_scores"]
    too_long = scores["skipped"].str.contains("context", na=False)
    assert 0 < too_long.mean() < 1 and scores.loc[too_long, "z_own_answer"].isna().all()


def test_a_lead_in_that_restates_the_question_is_no_reason_to_warn(model_of):
    study = al.run(model_of(), in_sentences(learnable(60)), progress=False)
    assert not any("includes their match" in text for text in study.warnings)
    assert "mislead" not in study.summary()
    assert set(study.sources().table["cut"]) == set(study.tables["source_scores"]["cut"]) == {"answer"}
    assert "began at the exact answer" in study.methods()


def test_responses_that_cross_the_cut_are_named_in_the_warnings_and_the_figure(model_of):
    rows = in_sentences(learnable(60), "{response} is the {property} of {subject}")
    study = al.run(model_of(), rows, position="last", progress=False)
    assert any("includes their match" in text for text in study.warnings)
    assert "repeat words" in " ".join(study.sources().plot().texts[-1].get_text().split())
    assert "Does “two pathways” hold? Cannot tell" in study.summary()


@pytest.mark.parametrize("limit", [None, 30])
def test_older_rows_get_the_same_shares_from_the_stored_tables_and_name_their_cut(model_of, limit):
    study = al.run(model_of(), in_sentences(learnable(60)), sources=False, progress=False)
    expected = study.sources(limit=limit).table
    results = study._state.results
    older = {
        "source_scores": results.extras["source_scores"].drop(columns=["z_donor", "cut", "crosses_cut"]),
        "sources": expected.drop(columns=["cut", "n_crossing"]).assign(share=9.0),
        "source_means": results.extras["source_means"].drop(columns=["cut", "n_crossing"]),
    }
    corrected = summarise(replace(results, extras=older))
    pd.testing.assert_frame_equal(
        corrected.extras["sources"], expected.assign(cut="response", n_crossing=limit or 60), atol=1e-6
    )
    assert "earlier release cut them" in " ".join(Sources.warnings(corrected))
    del older["source_scores"]  # with that file damaged, the stored shares cannot be corrected
    assert not summarise(replace(results, extras=older)).extras


def test_a_probe_before_the_answer_gives_the_answer_no_share_and_says_so(model_of):
    rows = [row | {"question": ("Hm. " if row["correct"] else "") + row["question"]} for row in learnable()]
    study = al.run(model_of(), rows, position="before_answer", progress=False)
    np.testing.assert_allclose(study.sources().table.query("source == 'question'")["share"], 1, atol=1e-4)
    assert "the probe cannot see the answer" in study.summary()


@pytest.mark.full
@pytest.mark.parametrize("through", ["rows", "csv", "label", "examples"])
def test_rows_that_share_a_fold_group_stay_in_one_fold(model_of, tmp_path, through):
    data = rows = [
        row | {"fold_group": at // 3 if at < 45 else None} for at, row in enumerate(tiny.answered(60))
    ]
    if through == "csv":
        pd.DataFrame(rows).to_csv(data := tmp_path / "rows.csv", index=False)
    elif through == "label":
        data = al.label(rows, progress=False)
    elif through == "examples":
        data = al.run(model_of(), rows, sources=False, progress=False).examples
    examples = al.run(model_of(), data, sources=False, progress=False).examples
    assert examples.groupby("fold_group")["fold"].nunique().tolist() == [1] * 15
    assert examples.loc[45:, "group"].nunique() == 15


@pytest.mark.full
def test_the_figure_draws_each_share_in_its_panel_and_a_row_for_each_model(model_of):
    first, second = (
        al.run(model_of(family), {"Tiny": learnable(80)}, progress=False) for family in ("llama3", "gpt2")
    )
    figure = al.plot_sources({"One": first, "Two": second})
    assert [axes.get_title() for axes in figure.axes[::4]] == [
        "One\nThe answer alone",
        "Two\nThe answer alone",
    ]
    for study, panels in ((first, figure.axes[:4]), (second, figure.axes[4:])):
        table = study.sources().table
        shares = [table.loc[table["source"] == source, "share"] for source in ("answer", "question", "match")]
        for axes, expected in zip(panels, [*shares, table["knockout_share"][:3]], strict=True):
            assert expected.notna().all() and axes.collections
            np.testing.assert_allclose(axes.lines[0].get_ydata(), expected)

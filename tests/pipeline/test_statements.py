"""Statements are read with no prompt. Twins and negations share a fold."""

import pandas as pd
import pytest
import reference
import tiny
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.core.example import from_table

LAYERS = range(tiny.N_LAYERS)


@pytest.fixture(scope="module")
def stated(model_of):
    sets = {"Plain": tiny.statements(), "Negated": tiny.statements(negated=True)}
    return al.run(model_of(), sets, progress=False)


def test_a_statement_is_read_alone_at_its_last_token_and_its_subject_is_hidden(model, plain):
    study = al.run(model, tiny.statements(), progress=False)
    assert any("1 is read as true" in warning for warning in study.warnings)
    for row, example in list(enumerate(from_table(study.examples)))[::5]:
        given = tiny.statements()[row]
        assert model.tokenizer.decode(example.token_ids) == "<s>" + given["statement"]
        assert example.correct == given["label"] and given["statement"].startswith(example.subject + " has")
        assert (
            model.tokenizer.decode([example.token_ids[at] for at in example.blocked_positions])
            == example.subject
        )
        assert set(example.random_positions).isdisjoint(example.blocked_positions)
        for condition, blocked in (("clean", []), ("knockout", example.blocked_positions)):
            _, expected = reference.forward(
                plain, example.token_ids, edit=reference.knocking_out(blocked, LAYERS)
            )
            assert study.activations(2, condition=condition)[row] == pytest.approx(expected[2, -1], abs=2e-4)


def test_a_grader_labels_the_statements_that_have_no_label(model_of):
    rows = [{"statement": row["statement"]} for row in tiny.statements()]
    examples = al.run(model_of(), rows, grader=tiny.coin, progress=False).examples
    assert examples["correct"].tolist() == [tiny.coin(row["statement"]) for row in rows]


def test_twins_and_negations_share_a_fold(model_of):
    pairs = [
        ("Bees make honey.", "Bees do not make honey."),
        ("Honey bees sting.", "Honey bees don't sting."),
    ]
    more = [{"statement": text, "label": 1 - index} for pair in pairs for index, text in enumerate(pair)]
    examples = al.run(
        model_of(), tiny.statements() + tiny.statements(negated=True) + more, progress=False
    ).examples
    groups = examples["group"].to_numpy()
    assert (groups[:40:2] == groups[1:40:2]).all() and (groups[:40] == groups[40:80]).all()
    assert (groups[80::2] == groups[81::2]).all() and len(set(groups)) == 22
    assert (examples.groupby("group")["fold"].nunique() == 1).all()


def test_transfer_to_negations_uses_the_fold_that_never_saw_the_subject(stated):
    stated.detect("probe")
    transfer = stated.tables["transfer"].set_index(["trained_on", "tested_on"])["auc"]
    assert transfer.notna().all() and len(transfer) == 4


def test_a_set_that_repeats_another_gets_its_held_out_scores(model_of):
    reversed_labels = [row | {"label": 1 - row["label"]} for row in tiny.statements()]
    study = al.run(model_of(), {"Plain": tiny.statements(), "Reversed": reversed_labels}, progress=False)
    study.detect("probe")
    held_out = study.tables["detections"].query("dataset == 'Plain'")["score"]
    expected = roc_auc_score([row["label"] for row in reversed_labels], held_out)
    transfer = study.tables["transfer"].set_index(["trained_on", "tested_on"])["auc"]
    assert transfer["Plain", "Reversed"] == pytest.approx(expected, abs=0.01)
    assert transfer["Plain", "Reversed"] == pytest.approx(1 - transfer["Plain", "Plain"], abs=0.01)


@pytest.mark.parametrize("analysis", ["idk", "generate", "steer", "answer_only", "sources"])
def test_what_needs_a_question_is_refused_with_the_reason(stated, analysis):
    with pytest.raises(al.AnchorlensError, match="needs a question, and a statement has none"):
        getattr(stated, analysis)()


def test_beside_questions_the_statements_are_skipped(model_of, capsys):
    study = al.run(model_of(), {"Asked": tiny.answered(), "Stated": tiny.statements()})
    assert set(study.sources().table["dataset"]) == set(study.answer_only().table["dataset"]) == {"Asked"}
    assert "Stated: answer_only is skipped: it needs a question" in capsys.readouterr().err


def test_a_typed_statement_and_a_detector_read_as_the_run_did(stated):
    example = stated.examples.iloc[3]
    stored = stated.effects.query("dataset == 'Plain' and id == @example.id and condition == 'knockout'")
    traced = stated.trace(question=example["question"], dataset="Plain").scores
    for column in ("p_clean", "p_after"):
        assert traced[column].to_numpy() == pytest.approx(stored[column].to_numpy(), abs=1e-4)
    scored = stated.detector("probe").score([{"statement": "Lima is in Peru."}], progress=False)
    assert scored["answer"].item() == "Lima is in Peru." and 0 < scored["p_right"].item() < 1


@pytest.mark.full
def test_the_other_analyses_use_the_subject(stated):
    options = {"limit": 4, "datasets": "Plain"}
    assert stated.knockout(span="subject", **options).table["after"].notna().any()
    assert stated.token_patch(**options).table["p_after"].notna().all()
    assert stated.saliency(**options).table["saliency"].gt(0).all()
    assert stated.detect(datasets="Plain").table["auc"].between(0, 1).all()


def test_corrections_and_the_runs_own_examples_keep_the_kind(model_of):
    study = al.run(model_of(), tiny.statements(), progress=False)
    columns = ["id", "answer_by", "token_ids", "blocked_positions", "correct", "fold"]
    again = al.run(model_of(), study.examples, progress=False).examples
    pd.testing.assert_frame_equal(again[columns], study.examples[columns])
    corrected = study.relabel([{"id": "0", "subject": "has"}]).examples.iloc[0]
    assert corrected["answer_by"] == "statement" and corrected["subject"] == "has"
    with pytest.raises(al.AnchorlensError, match="statement"):
        study.relabel([{"id": "0", "question": "Lima is in Peru."}])

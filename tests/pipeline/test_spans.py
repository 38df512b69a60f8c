"""What knockout blocks, what it leaves visible, its control, and the probed token."""

import random
import re

import numpy as np
import pytest
import tiny
import torch

import anchorlens as al
from anchorlens.core.example import from_table
from anchorlens.text.phrases import copies

FRANCE = {
    "question": "What is the capital of France?",
    "subject": "France",
    "response": "Paris",
    "correct": True,
}


@pytest.fixture
def model(model_of):
    return model_of()


def first(model, row, **options):
    study = al.run(model, [FRANCE | row], progress=False, **options)
    return from_table(study.examples)[0], " ".join(study.warnings)


def words(model, example, span):
    return model.tokenizer.decode([example.token_ids[at] for at in example.span(span)]).strip()


def texts(figure):
    return " ".join(
        " ".join(text.get_text().split()) for text in figure.findobj(lambda one: hasattr(one, "get_text"))
    )


@pytest.mark.parametrize("given", [{"subject": "Alien"}, {"subject": None}])
def test_every_copy_in_the_question_is_blocked_and_swapped(model, given):
    example, _ = first(model, given | {"question": "Who directed Alien, and who scored ALIEN?"})
    assert words(model, example, "subject") == "Alien ALIEN"
    assert example.subject.casefold() == "alien"
    assert not example.subject_visible
    assert not set(example.random_positions) & set(example.subject_positions)
    donor, _ = first(model, {})
    swapped = [
        model.tokenizer.decode(al.Swap("subject").swapped(*pair))
        for pair in [(example, donor), (donor, example)]
    ]
    assert swapped[0].endswith("Q: Who directed France, and who scored France?\nA: Paris")
    assert swapped[1].casefold().endswith("of alien?\na: paris")


@pytest.mark.parametrize("given", [{"subject": "Peru", "property": "capital"}, {"subject": None}])
def test_no_token_of_a_worked_example_is_blocked(model, given):
    shots = "Q: Is Lima the capital of Peru?\nA: Yes\nQ: "
    asked = "What is the capital of Peru?"
    example, _ = first(model, given | {"question": f"{shots}{asked}\nA:"}, prompt="raw")
    assert (words(model, example, "subject"), words(model, example, "property")) == ("Peru", "capital")
    assert example.random_positions
    for position in example.blocked_positions + example.random_positions:
        so_far = model.tokenizer.decode(example.token_ids[: position + 1], skip_special_tokens=True)
        assert len(shots) <= len(so_far) <= len(shots + asked)


def test_copies_are_found_wherever_they_were_planted():
    draw = random.Random(0)
    spellings = {
        "São Tomé": ["São Tomé", "SÃO TOMÉ", "Sa\u0303o\u00a0Tome\u0301"],
        "It": ["It"],
        "東京": ["東京"],
    }
    for _ in range(300):
        phrase, text, planted = draw.choice(list(spellings)), "", []
        for _ in range(draw.randrange(6)):
            text += draw.choice(["is it ", "Items of ", "(", "São ", "“"])
            copy = draw.choice(spellings[phrase])
            planted.append((len(text), len(text) + len(copy)))
            text += copy + draw.choice(["'s ", "? ", ", "])
        assert copies(text, phrase) == planted, text


def test_a_restated_subject_is_counted_and_the_run_blocks_it_too(model):
    rows = [
        row | {"response": f"Of {row['subject']}, it is Zed", "answer_span": "Zed"} for row in tiny.answered()
    ]
    rows[:15] = [row | {"response": "It is Zed"} for row in rows[:15]]
    study = al.run(model, {"Restated": rows, "Bare": tiny.answered()}, sources=False, progress=False)
    examples = from_table(study.examples)[15:60]
    assert all(words(model, one, "restated").casefold() == one.subject.casefold() for one in examples)
    found = study.intervene(al.Knockout(["question", "restated"]), name="both", datasets="Restated").table
    by_hand = study.intervene(
        lambda batch: al.hooks.knockout(
            [[*one.blocked_positions, *one.restated_positions] for one in batch.examples]
        ),
        datasets="Restated",
    ).table
    of_run = study.effects.query("condition == 'knockout_with_restated'")
    assert of_run["p_after"].tolist() == pytest.approx(by_hand["p_after"].tolist(), abs=1e-4)
    torch.testing.assert_close(
        *(
            study.activations(1, dataset="Restated", condition=name)
            for name in ("knockout_with_restated", "both")
        ),
        atol=1e-4,
        rtol=0,
    )
    flip_rate = 100 * by_hand.query("layer >= 1")["flipped"].mean()
    assert study.overview["restated_flip_rate"].tolist() == pytest.approx([flip_rate, np.nan], nan_ok=True)
    [warning] = [text for text in study.warnings if "45 of 60 responses restate the subject" in text]
    assert f"hidden too, {flip_rate:.1f}%" in warning
    drawn = [list(line.get_ydata()) for line in study.plot_control("flip_rates").axes[0].lines]
    assert pytest.approx((100 * by_hand.groupby("layer")["flipped"].mean()).tolist()) in drawn
    relabelled = study.relabel([{"dataset": "Bare", "id": rows[0]["id"], "correct": not rows[0]["correct"]}])
    assert relabelled.overview["restated_flip_rate"].equals(study.overview["restated_flip_rate"])
    assert found["p_after"].tolist() == pytest.approx(by_hand["p_after"].tolist(), abs=1e-4)
    inside, _ = first(
        model, {"question": "What is the capital of Mexico?", "subject": "Mexico", "response": "Mexico City"}
    )
    assert not inside.restated_positions


def test_a_subject_at_position_zero_is_counted_and_add_bos_moves_it(model_of):
    model, row = model_of("pythia"), {"question": "France has the capital"}
    example, said = first(model, row, prompt="raw")
    assert example.subject_visible
    assert "1 of 1 examples" in said and "add_bos" in said
    example, said = first(model, row, prompt="raw", add_bos=True)
    assert (example.token_ids[0], words(model, example, "subject"), example.subject_visible) == (
        0,
        "France",
        False,
    )
    assert "add_bos" not in said
    with pytest.warns(UserWarning, match="position 0"):
        al.trace(model, row["question"], subject="France", answer="Paris")
    assert (
        al.trace(model, row["question"], subject="France", answer="Paris", add_bos=True).question_positions[0]
        == 1
    )


def test_knockout_is_compared_with_random_on_spans_of_one_size(model):
    study = al.run(model, tiny.answered(120), sources=False, progress=False)
    examples = study.examples.set_index("id")
    fair = examples["random_positions"].map(len) == examples["blocked_positions"].map(len)
    assert 10 < fair.sum() < len(fair)
    later = study.effects[(study.effects["layer"] >= 1) & study.effects["id"].map(fair)]
    rates = 100 * later.groupby("condition")["flipped"].mean()
    finding = study.findings.set_index("claim").loc["knockout_beats_random"]
    assert (finding["effect"], finding["n"]) == (
        pytest.approx(rates["knockout"] - rates["random"]),
        fair.sum(),
    )
    assert f"same size in {fair.sum()} of 120 examples" in finding["statement"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("block", "label"), [("context", "Context knockout"), ("both", "Question and context knockout")]
)
def test_blocking_the_context_has_its_own_control_and_true_labels(
    model, tmp_path, quick_pictures, monkeypatch, block, label
):
    study = al.run(
        model, [row | {"context": "Lima is in Peru."} for row in tiny.answered()], block=block, progress=False
    )
    assert set(study.effects["condition"]) == {"knockout", "random"}
    assert "knockout_beats_random" in set(study.findings["claim"])
    assert "shuffled copy" in study.methods()
    for figure in (study.plot_delta_p(), study.plot_accuracy(), study.plot_control("flip_rates")):
        assert label in texts(figure)
        assert "Question knockout" not in texts(figure)
    if block == "context":
        monkeypatch.undo()
        page = study.report(tmp_path / "report.html").read_text()
        assert not re.search(r"(?i)question knockout|question&#39;s key words", page)


def test_answer_only_needs_the_answer_in_its_input(study_of):
    with pytest.raises(al.AnchorlensError, match="reads the token before"):
        study_of(position="before_answer").answer_only()


def test_answer_only_removes_the_given_positions_if_they_are_all_it_knows(model):
    given = {
        "token_ids": list(range(300, 312)),
        "prompt_length": 10,
        "question_positions": [2, 3, 7],
        "response": None,
    }
    example, _ = first(model, given | {"answer_positions": [11]})
    kept = al.Swap("whole_question", source="nothing").swapped(example, None)
    assert kept == tuple(token for token in range(300, 312) if token - 300 not in (2, 3, 7))


def test_the_probe_never_reads_an_end_token(model):
    endings = ["<|end|>", "<s><s>", "<|end|>\nQ: Who?", "</s>", " <|im_end|>\n", "\n\n", "<|user|>"]
    rows = [FRANCE | {"response": "Paris" + ending} for ending in ["", *endings]]
    clean, *examples = from_table(al.run(model, rows, position="last", progress=False).examples)
    for ending, example in zip(endings, examples, strict=True):
        assert example.probed_tokens() == clean.probed_tokens(), ending


def test_a_trailing_space_goes_to_the_answer_or_is_warned_of(model):
    plain, spaced = (al.trace(model, f"The capital of France is{gap}", answer="Paris") for gap in ("", "  "))
    assert spaced.token_ids == plain.token_ids
    tables = [plain.patch(f"The capital of Peru is{gap}", progress=False).table for gap in ("", " ")]
    assert tables[0].equals(tables[1])
    assert "ends in a space" in first(model, {}, prompt="Q: {question}\nA: ")[1]


def test_an_edit_of_a_runs_own_examples_wins(model, tmp_path):
    rows = [FRANCE | {"id": str(n), "response": "Old Lyon town", "answer_span": "Lyon"} for n in range(6)]
    rows[0] |= {"question": "In what city was the painter of Guernica born?", "subject": "Guernica"}
    table = al.run(model, rows, progress=False).examples
    table.loc[0, "subject"] = "painter of Guernica"
    table.loc[1, "answer"] = "Old Lyon town"
    table.loc[2, "answer_span"] = "town"
    table.at[3, "question_positions"] = table.at[3, "subject_positions"]
    table.at[4, "answer_positions"] = [int(table.at[4, "prompt_length"])]
    table.rename(columns=str.title).to_csv(tmp_path / "edited.csv", index=False)
    for source in (table, tmp_path / "edited.csv"):
        again = from_table(al.run(model, source, progress=False).examples)
        assert words(model, again[0], "subject") == "painter of Guernica"
        assert again[0].property_positions == tuple(table.at[0, "property_positions"])
        assert [words(model, one, "answer") for one in again[1:4]] == ["Old Lyon town", "town", "Lyon"]
        assert words(model, again[3], "question") == "France"
        assert again[4].answer_positions == (again[4].prompt_length,)
        assert again[5].question_positions == tuple(table.at[5, "question_positions"])


@pytest.mark.full
def test_a_probe_near_chance_is_warned_of_wherever_it_is_drawn(model):
    sure = [row | {"response": "Yes" if row["correct"] else "Zed"} for row in tiny.answered()]
    study = al.run(model, {"Coin": tiny.answered(), "Sure": sure}, progress=False)
    [warning] = [text for text in study.warnings if "not clearly above chance" in text]
    assert warning.startswith("Coin:")
    figures = [study.plot_delta_p(), study.plot_accuracy(), study.plot_control("by_verdict")]
    figures += [al.plot_delta_p({"a": study, "b": study}), study.answer_only().plot()]
    figures += [study.trace(study.examples["id"][0], dataset="Coin").plot_scores()]
    assert all(warning in texts(figure) for figure in figures)
    assert "chance" not in texts(study.intervene(al.Knockout("subject"), datasets="Sure").plot())

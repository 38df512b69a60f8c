"""Shading any response by sentence, with no labels."""

import html
import re

import numpy as np
import pytest
import reference
import tiny

import anchorlens as al

ROWS = tiny.long_answers()
UNLABELLED = [{name: cell for name, cell in row.items() if name != "wrong_spans"} for row in ROWS[:3]]


@pytest.fixture(scope="module")
def long_study(model_of):
    return al.run(model_of(), {"Long": ROWS}, block="context", prompt="raw", progress=False)


@pytest.fixture(scope="module")
def detector(long_study):
    return long_study.detector("probe")


def test_each_sentence_gets_the_detectors_score_on_its_mean(long_study, detector, plain):
    table = detector.highlight(UNLABELLED, progress=False).table
    assert list(table)[:5] == ["id", "start", "end", "text", "p_right"]
    examples = long_study.examples[: len(table)]
    assert table[["id", "start", "end", "text"]].to_numpy().tolist() == (
        examples[["parent_id", "start", "end", "answer"]].to_numpy().tolist()
    )
    weights = detector._weights
    logits = []
    for example in examples.itertuples():
        mean = reference.forward(plain, example.token_ids)[1][
            weights["layer"][0], example.answer_positions
        ].mean(0)
        logits.append(mean.numpy() @ weights["probe"][:-1] + weights["probe"][-1])
    slope, intercept = weights["head"]
    expected = 1 / (1 + np.exp(-(slope * np.array(logits) + intercept)))
    assert table["p_right"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_a_saved_detector_scores_sentences_alike_and_labels_play_no_part(detector, model_of, tmp_path):
    expected = detector.highlight(UNLABELLED, progress=False).table
    scored = al.load_detector(detector.save(tmp_path), model=model_of()).score(ROWS[:3], progress=False)
    assert scored["p_right"].to_numpy() == pytest.approx(expected["p_right"].to_numpy(), abs=1e-5)
    assert scored["parent_id"].tolist() == expected["id"].tolist() and scored["correct"].notna().all()


def test_the_model_answers_a_row_with_no_response(model_of, plain):
    study = al.run(model_of(), ROWS, block="context", prompt="chat", reader="rules", progress=False)
    asked = {name: ROWS[0][name] for name in ("question", "context")}
    table = study.detector("probe").highlight([asked], max_new_tokens=12, progress=False).table
    example = study.examples.iloc[0]
    said = model_of().tokenizer.decode(
        reference.greedy(plain, example["token_ids"][: example["prompt_length"]], 12)
    )
    assert "".join("".join(table["text"]).split()) == "".join(said.split()) and table["p_right"].notna().any()


def test_rows_that_cannot_be_scored_are_shown_with_the_reason(detector):
    rows = [
        {"question": "Why?", "response": "No passage. None at all."},
        {"context": "A summary needs no question.", "response": "So it is."},
        {"question": "Why?", "response": ""},
        {"question": "Why?", "response": "Far too long. " * 60},
    ]
    highlights = detector.highlight(rows, progress=False)
    by_row = highlights.table.groupby("id").first()
    assert by_row["p_right"].notna().tolist() == [True, True, False, False]
    page = html.unescape(highlights._repr_html_())
    assert all(f"Not scored: {reason}" in page for reason in by_row["skipped"][2:])


def test_text_stays_text_and_every_score_is_written_out(detector, tmp_path):
    nasty = "<script>alert(1)</script> {{ 7 }} $x$ &amp;"
    row = {"id": "<b>", "question": nasty, "context": "<img src=x>", "response": f"{nasty}.\n\n  Then more."}
    highlights = detector.highlight([row | {"wrong_spans": [[1, 7]]}], progress=False)
    page = highlights.save(tmp_path / "page.html").read_text()
    assert not re.search("<script|<img|https?:", page) and "<mark>script</mark>" in page
    [shown] = re.findall(r'(?s)<div class="al-text al-scored" dir="auto">(.*?)</div>', page)
    scores = re.findall(r'<span class="al-score">(.*?)</span>', shown)
    assert scores == [f"{p:.2f}" for p in highlights.table["p_right"]]
    assert shown.count("al-doubted") == (highlights.table["p_right"] < 0.5).sum()
    assert html.unescape(re.sub(r'<span class="al-score">.*?</span>|<[^>]*>', "", shown)) == row["response"]


def test_a_detector_of_short_answers_warns(study_of):
    with pytest.warns(UserWarning, match="fitted on short answers.*out of its range"):
        highlights = (
            study_of()
            .detector("probe")
            .highlight([{"question": "Why?", "response": "One. Two."}], progress=False)
        )
    assert highlights.table["p_right"].notna().tolist() == [True, True]
    assert "out of its range" in highlights._repr_html_()


def test_the_report_shows_a_response_beside_its_marks(long_study, tmp_path):
    page = long_study.report(tmp_path / "report.html").read_text()
    [section] = re.findall(r'(?s)<section id="sentences">.*?</section>', page)
    row = next(row for row in ROWS if row["wrong_spans"])
    marks = [html.unescape(text) for text in re.findall("<mark>(.*?)</mark>", section)]
    assert marks == [row["response"][start:end] for start, end in row["wrong_spans"]]
    scores = long_study.tables["scores"]
    held_out = scores.loc[scores["chosen"] & scores["id"].str.startswith(row["id"] + ":"), "p_clean"]
    assert re.findall(r'<span class="al-score">(.*?)</span>', section) == [f"{p:.2f}" for p in held_out]

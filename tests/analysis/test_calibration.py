from collections import Counter
from dataclasses import replace

import pytest

import anchorlens as al
from anchorlens.analysis.calibration import as_sentence, pair_up, planted_sets
from anchorlens.core.seeding import generator
from anchorlens.data import load_sets
from anchorlens.probes import assign_groups


@pytest.mark.parametrize("seed", range(4))
def test_only_the_planted_source_can_tell_the_label(seed):
    known = [
        row
        for own in load_sets(None).values()
        for row in own.questions
        if generator(seed, row.id).random() < 0.3
    ]
    facts = [replace(row, response=row.answers[0]) for row in known]
    gold, sets = {row.question: row.answers for row in facts}, planted_sets(pair_up(facts, 120, seed), seed)

    def balanced(rows, field):
        right, wrong = (
            Counter((row.fold_group, getattr(row, field)) for row in rows if row.correct == side)
            for side in (True, False)
        )
        return right == wrong

    found = {name: (balanced(rows, "question"), balanced(rows, "response")) for name, rows in sets.items()}
    assert found == {"Match": (True, True), "Answer": (True, False), "Question": (False, True)}
    for name, rows in sets.items():
        truths = [row.response in gold.get(row.question, ()) for row in rows]
        assert truths == [row.correct and name == "Match" for row in rows]
        assert all(row.subject in row.question for row in rows) and len({row.id for row in rows}) == 480
        fields = ([getattr(row, field) for row in rows] for field in ("question", "subject", "fold_group"))
        assert set(Counter(assign_groups(*fields)).values()) == {4}


def test_every_built_in_fact_has_a_sentence_that_restates_its_subject():
    rows = {row.id: row for own in load_sets(None).values() for row in own.questions}
    for row in rows.values():
        sentence = as_sentence(replace(row, response="Zed")).response
        assert sentence.endswith(" Zed.") and row.subject.casefold() in sentence.casefold()
    with_article = as_sentence(replace(rows["painter-mona-lisa"], response="Monet"))
    assert with_article.response == "The Mona Lisa was painted by Monet."


@pytest.mark.full
def test_a_model_that_knows_too_little_is_refused_and_leaves_no_folder(folder_of, tmp_path):
    with pytest.raises(al.AnchorlensError, match="pairs of facts, and calibration needs 15"):
        al.calibrate(folder_of(), out=tmp_path / "run", max_new_tokens=1, progress=False)
    assert not (tmp_path / "run").exists()


def test_too_small_a_limit_is_refused_before_the_model_loads():
    with pytest.raises(al.AnchorlensError, match="limit must be a whole number of at least 60"):
        al.calibrate("no/such/model", limit=10)


@pytest.mark.full
@pytest.mark.real
@pytest.mark.usefixtures("quick_pictures")
def test_the_default_model_gives_each_planted_source_its_signal(tmp_path, monkeypatch):
    monkeypatch.setattr("anchorlens.analysis.calibration.load_sets", lambda _: load_sets("Places"))
    table = al.calibrate(out=tmp_path, limit=176, device="cpu", progress=False).table.set_index("planted")
    assert all(0.85 <= table.loc[source, source] <= 1.15 for source in ("match", "answer", "question"))
    assert all(0.85 <= table.loc[source, f"sentence_{source}"] <= 1.15 for source in table.index)
    assert table["recovered"].all() and table["sentence_recovered"].all()
    assert table.loc["answer", "flip_rate"] < 10 and 30 < table.loc["match", "flip_rate"] < 70
    assert set(al.load(tmp_path).sources().table["dataset"]) == {
        name + kind for name in ("Match", "Answer", "Question") for kind in ("", " in sentences")
    }

"""What a run says when it hides the passage: its sources, its baselines and its words."""

import re

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from matplotlib.text import Text
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.core.example import from_table
from anchorlens.report.gallery import exhibits
from anchorlens.stats.baselines import free_baselines


def run(model, rows, **options):
    return al.run(model, {"Long": rows}, progress=False, **{"block": "context", "prompt": "raw"} | options)


@pytest.fixture(scope="module")
def long_study(model_of):
    study = run(model_of(), tiny.long_answers(30))
    study.sources()
    return study


def with_passage(example, donor):
    ids = example.token_ids
    passage = [donor.token_ids[position] for position in donor.context_positions]
    tokens = [*ids[: example.context_positions[0]], *passage, *ids[example.context_positions[-1] + 1 :]]
    return tokens, [position + len(tokens) - len(ids) for position in example.answer_positions]


def test_the_passage_alone_is_exchanged(long_study, plain):
    examples = {example.id: example for example in from_table(long_study.examples)}
    scores = long_study.tables["context_source_scores"].query("layer == 2")
    assert scores["skipped"].isna().all()
    assert (
        scores["donor"].str.split(":").str[0].groupby(scores["id"].str.split(":").str[0]).nunique() == 1
    ).all()
    for row in scores[::17].itertuples():
        example = examples[row.id]
        donor = examples[row.donor]
        assert donor.fold == example.fold and donor.context != example.context
        for logit, pair in ((row.z_own_answer, (example, donor)), (row.z_own_context, (donor, example))):
            tokens, read = with_passage(*pair)
            mean = reference.forward(plain, tokens)[1][2, read].mean(0)
            expected = reference.probe(long_study, example, 2, mean)
            assert torch.sigmoid(torch.tensor(logit)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("planted", ["answer", "context"])
def test_a_planted_source_of_short_answers_is_recovered(model_of, planted):
    rng = np.random.default_rng(0)
    rows = []
    for number in range(240):
        passage, answer = rng.integers(2, size=2)
        rows.append(
            {
                "question": f"Which is {number}?",
                "subject": str(number),
                "context": f"{number} " + ["spider legs", "Honey bees"][passage] * 4,
                "response": ["Eight", "Honey"][answer],
                "correct": bool(answer if planted == "answer" else passage),
            }
        )
    study = run(model_of(), rows, reader="rules")
    assert set(study.sources(part="context").table["source"]) == {"answer", "context", "match"}
    assert set(study.sources().table["source"]) == {"answer", "question", "match"}
    shares = study.tables["context_source_means"].set_index("source")["share"]
    for source, share in shares.items():
        assert share == pytest.approx(float(source == planted), abs=0.12)
    words = {"answer": "The answer alone", "context": "The passage alone"}[planted]
    assert f"What does it read? {words}." in study.summary()


def test_sources_of_a_passage_need_one(study_of):
    with pytest.raises(al.AnchorlensError, match="no example has a context"):
        study_of().sources(part="context")
    with pytest.raises(al.AnchorlensError, match="part must be"):
        study_of().sources(part="passage")


def texts_of(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_every_label_and_sentence_speaks_of_the_passage(long_study, tmp_path):
    long_study.knockout(span="context", limit=30)
    texts = [long_study.summary(), long_study.methods(), long_study.to_latex(), *long_study.warnings]
    texts += [*long_study.findings["statement"], long_study._repr_html_()]
    for figure in (
        long_study.plot_delta_p(),
        long_study.plot_control("flip_rates"),
        long_study.sources().plot(),
    ):
        texts += texts_of(figure)
    for section in exhibits(long_study._state.results).values():
        texts += [f"{exhibit.title} {exhibit.caption} {exhibit.chart}" for exhibit in section]
    page = long_study.report(tmp_path / "report.html").read_text()
    texts.append(re.sub(r"(?s)<script.*?</script>|<[^>]*>", " ", page))
    everything = "\n".join(texts)
    wrong = r"(?i).{0,40}(Q-anchored|question knockout|key words|question alone|needs the question|of the question\b).*"
    assert [found[0][:120] for found in re.finditer(wrong, everything)] == []
    assert (
        "Passage-Anchored" in everything
        and "The passage alone" in everything
        and "shuffled copy" in everything
    )
    assert "knockout_beats_random" in set(long_study.findings["claim"])


def test_a_passage_whose_copy_does_not_fit_has_no_control_and_is_counted(model_of):
    rows = tiny.long_answers()
    rows = [row | {"context": row["context"] + " spider" * 36} if row["id"] < "p4" else row for row in rows]
    study = run(model_of(), rows)
    controlled = study.effects.query("condition == 'random'")["id"].nunique()
    used = study.overview.at[0, "used"]
    assert 0 < controlled < 0.7 * used
    assert study.overview.at[0, "random_short"] == pytest.approx(100 * (1 - controlled / used))
    assert any("have no random control" in warning for warning in study.warnings)


@pytest.mark.parametrize("clue", ["position", "length", "context_overlap", "mean_token_probability"])
def test_a_clue_that_gives_the_label_away_shows_in_its_baseline_and_in_all_together(long_study, clue):
    examples = long_study.examples
    planted = {
        "position": examples["start"] == 0,
        "length": examples["answer_positions"].map(len) > examples["answer_positions"].map(len).median(),
        "context_overlap": examples.index % 2 == 0,
        "mean_token_probability": examples["mean_logprob"] > examples["mean_logprob"].median(),
    }[clue]
    examples["correct"] = np.asarray(planted, bool)
    if clue == "context_overlap":
        examples["context"] = examples["answer"].where(examples["correct"], "nothing")
    scores = free_baselines(examples)
    assert min(roc_auc_score(examples["correct"], scores[name]) for name in (clue, "all_together")) > 0.95


def test_the_auc_within_a_column_pools_the_pairs_of_each_value(long_study):
    result = long_study.auc(within="writer")
    probe = result.table.query("predictor == 'probe_best_layer'").set_index("value")
    rows = long_study.tables["scores"].query("chosen").merge(long_study.examples, on="id")
    by_writer = rows.groupby("writer")
    aucs = pd.Series({writer: roc_auc_score(part["correct"], part["p_clean"]) for writer, part in by_writer})
    n_pairs = by_writer["correct"].sum() * (by_writer.size() - by_writer["correct"].sum())
    assert probe["auc"].tolist() == pytest.approx([np.average(aucs, weights=n_pairs.astype(float)), *aucs])
    assert (probe["auc_low"] < probe["auc"]).all() and probe["n"].tolist() == [len(rows), *by_writer.size()]
    assert {"position", "all_together", "length", "context_overlap"} <= set(result.table["predictor"])
    assert {"a", "b", "Within “writer”", "Position in the response"} <= set(texts_of(result.plot()))
    assert long_study.auc(within="writer", limit=100).table["n"].max() == 100
    with pytest.raises(al.AnchorlensError, match="takes no by"):
        result.plot(by="writer")
    for column in ("nothing", "token_ids"):
        with pytest.raises(al.AnchorlensError, match="within must be"):
            long_study.auc(within=column)


def test_studies_are_compared_on_the_same_sentences(long_study, model_of):
    renamed = [row | {"id": f"other {row['id'][::-1]}"} for row in tiny.long_answers(30)]
    table = al.compare({"first": long_study, "second": run(model_of(), renamed)}).table
    differences = table.query("study == 'second' and measure == 'accuracy'")
    assert differences["difference"].item() == 0 and differences["n"].item() == len(long_study.examples)

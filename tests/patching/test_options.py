"""Every option changes something or is refused, and no example counts where nothing was done to it."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import hooks

PROMPT = "What is the capital of Peru? It is"
PROPERTIES = ["main currency", "capital", "capital", "capital"]
ROWS = [
    {
        "question": f"What is the {PROPERTIES[index % 4]} of Qx{index}?",
        "subject": f"Qx{index}",
        "property": PROPERTIES[index % 4],
        "response": "Honey" if index % 3 else "Xqzj",  # one token, or several
        "correct": index % 5 > 1,
        "my kind": "odd" if index % 2 else None,
        "span": [index],
    }
    for index in range(36)
]
RUN = {"prompt": "raw", "reader": "rules", "folds": 3, "penalty": 1, "sources": False, "progress": False}


@pytest.fixture(scope="module")
def finished(model_of):
    return al.run(model_of(), ROWS, **RUN)


@pytest.fixture
def study(finished):
    return copy.copy(finished)


@pytest.fixture(scope="module")
def trace(model_of):
    return al.trace(model_of(), PROMPT, subject="Peru", answer="Honey")


def skipped(study, name):
    return study.record["interventions"][name]["datasets"]["data"]["skipped"]


def test_a_one_token_answer_is_left_out_by_the_value_and_the_sweep_and_counted_under_a_function(
    study, monkeypatch, capsys
):
    monkeypatch.setattr(study._state.runner.progress, "enabled", True)
    examples = study.examples
    longer = set(examples["id"][examples["answer_positions"].map(len) > 1])
    assert len(longer) == 12
    value = study.intervene(al.Knockout("answer"), name="value")
    function = study.intervene(lambda batch: hooks.knockout(batch.positions("answer")), name="function").table
    sweep = study.knockout(span="answer").table.dropna(subset="delta")
    assert set(value.table["id"]) == set(sweep["id"]) == longer
    assert skipped(study, "value") == {"nothing that is read comes after the answer": 24}
    assert function["id"].nunique() == 36
    assert "function moves no probe in 24 of 36 examples" in capsys.readouterr().err
    np.testing.assert_allclose(
        function["delta_p"][function["id"].isin(longer)], value.table["delta_p"], atol=1e-2
    )
    assert value.curves["n"].max() == 12


def test_a_donor_with_the_same_words_so_far_is_left_out(study):
    """The property comes before the subject, so an equal property has equal activations."""
    sweep = study.patch(span="property").table
    same = sweep[sweep["skipped"].notna()]
    used = sweep[sweep["skipped"].isna()]
    properties = study.examples.set_index("id")["property"]
    assert len(same) and same["skipped"].str.contains("same activations").all()
    assert len(used) and (properties[used["id"]].to_numpy() != properties[used["donor"]].to_numpy()).all()
    assert (used["delta"] != 0).all()
    assert set(study.intervene(al.Patch("property")).table["id"]) == set(used["id"])


def test_an_edit_of_the_last_layer_counts_where_the_probe_reads_it(study):
    for edit in (al.Patch("answer", layers=2, source="zero"), al.Knockout(layers=2, queries="answer")):
        table = study.intervene(edit, limit=3).table
        assert (table.query("layer == 2")["delta_p"].abs() > 1e-3).sum() == 3


def test_under_a_probe_before_the_answer(model_of, capsys):
    """The probed token is the question mark, which is the only random token of the short questions."""
    rows = [row | {"question": f"{row['subject']}?", "property": None} for row in ROWS[:6]] + ROWS[6:]
    rows = [row | {"response": "Honey"} for row in rows]
    study = al.run(model_of(), rows, position="before_answer", **RUN | {"progress": True})
    assert "random knockout skips 6 of 36 examples" in capsys.readouterr().err
    counts = study.effects.groupby("condition")["id"].nunique()
    assert counts.to_dict() == {"knockout": 36, "random": 30}
    for edit in (
        al.Knockout("answer"),
        al.Patch("answer"),
        al.Swap("answer"),
        al.Knockout("last_prompt_token"),
    ):
        with pytest.raises(al.AnchorlensError, match=r"applies to no example: .*\(36 skipped\)"):
            study.intervene(edit)
    study.intervene(al.Knockout(["subject", "context"]), limit=2)
    assert "2 of 2 examples have no token of the span 'context'" in capsys.readouterr().err


@pytest.mark.usefixtures("quick_pictures")
def test_a_reopened_study_gives_a_function_its_own_columns_and_keeps_numpy_options(saved_run, model_of):
    folder = saved_run(ROWS, **RUN)
    study = al.load(folder, model=model_of(), progress=False)
    columns = study.examples.columns
    seen = {}

    def hide_in_odd_rows(batch):
        seen.update({row.id: {name: getattr(row, name) for name in columns} for row in batch.examples})
        pairs = zip(batch.examples, batch.positions("subject"), strict=True)
        return hooks.knockout([span if getattr(row, "my kind") else [] for row, span in pairs])

    table = study.intervene(hide_in_odd_rows).table
    assert set(table["id"][table["delta_p"].abs() > 1e-3]) == {str(index) for index in range(1, 36, 2)}
    for index, row in enumerate(ROWS):
        assert {name: seen[str(index)][name] for name in row} == row

    one, two = np.int64(1), torch.tensor(2)
    study.intervene(al.Knockout(heads=[(torch.tensor(0), one)]), name="pair", limit=two)
    study.causal_trace(
        window=two, noise=np.float32(0.5), draws=one, readout="probe", read_layer=one, limit=one
    )
    reopened = al.load(folder, model="no model is needed", progress=False)
    assert reopened.record["interventions"]["pair"]["fields"]["heads"] == [[0, 1]]
    assert reopened.activations(one, condition="pair").isfinite().all(1).sum() == 2
    options = reopened.tables["causal_trace"][["window", "noise", "draws", "read_layer"]]
    assert options.drop_duplicates().to_numpy().tolist() == [[2, 0.5, 1, 1]]


def test_any_kind_of_integer_gives_the_same_value():
    for layers in (np.arange(2), torch.arange(2), list(torch.arange(2)), [np.int8(1), np.array(0), 1]):
        assert repr(al.Knockout(layers=layers, heads=layers)) == repr(
            al.Knockout(layers=[0, 1], heads=[0, 1])
        )
        assert repr(al.Patch(np.array(["subject"]), layers=layers)) == repr(
            al.Patch("subject", layers=[0, 1])
        )
    for layers in (True, np.True_, [torch.tensor(True)], np.float64(1)):
        with pytest.raises(al.AnchorlensError, match="whole numbers"):
            al.Knockout(layers=layers)


def numbers(table):
    return table.filter(["p_after", "after", "effect", "exact"]).round(9).to_csv()


def all_differ(results):
    return len({numbers(result.table) for result in results}) == len(results)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (al.Knockout, {"span": "subject", "layers": 1, "heads": 1, "queries": "answer", "mode": "zero"}),
        (al.Patch, {"span": "subject", "site": "mlp_out", "layers": 1, "source": "mean"}),
        (al.Swap, {"span": "subject", "source": "nothing", "examples": "right"}),
    ],
)
def test_each_field_of_a_value_changes_its_passes(study, kind, changes):
    assert changes.keys() == kind.__dataclass_fields__.keys()
    examples = study._state.examples(study._state.runner, "data").sample(6)
    values = [kind(), *(kind(**{name: value}) for name, value in changes.items())]
    tables = [examples.effects("mine", value)[0] for value in values]
    assert len({numbers(table) for table in tables}) == len(values)


N = np.int64
PROBE = {"readout": "probe"}


@pytest.mark.parametrize(
    ("method", "fixed", "changes"),
    [
        (
            "patch",
            {},
            {"span": "answer", "site": "mlp_out", "source": "zero", "readout": "answer", "read_layer": N(1)},
        ),
        (
            "knockout",
            {},
            {"span": "subject", "queries": "answer", "window": N(2), "readout": "answer", "read_layer": N(1)},
        ),
        ("heads", {"top": 2, "read_layer": 0}, {"span": "subject", "top": N(1), "exact": True}),
        (
            "causal_trace",
            PROBE,
            {"site": "mlp_out", "window": N(2), "noise": np.float32(1), "draws": N(1), "read_layer": N(1)},
        ),
    ],
)
def test_each_option_of_an_experiment_changes_its_numbers(finished, method, fixed, changes):
    calls = [{}, *({name: value} for name, value in changes.items())]
    assert all_differ([getattr(copy.copy(finished), method)(limit=1, **fixed | call) for call in calls])


def test_each_option_of_a_trace_changes_its_numbers(model_of, trace):
    def traced(prompt=PROMPT, **options):
        return al.trace(model_of(), prompt, **{"subject": "Peru", "answer": "Honey"} | options)

    assert all_differ([trace.knockout(), trace.knockout(window=N(2)), traced(mode="zero").knockout()])
    calls = [{}, {"site": "mlp_out"}, {"restore": True}, {"against": "Xq"}, {"positions": [torch.tensor(-2)]}]
    assert all_differ([trace.patch(**{"positions": N(-1), "progress": False} | call) for call in calls])
    assert str(trace.attention(N(1), head=[1, 1])) == str(trace.attention(1, head=torch.tensor(1)))
    twice = "Peru is far, and Peru is"
    copies = [traced(twice, occurrence=N(1)), traced(twice, subject=None, property="Peru", occurrence=-1)]
    assert copies[0].question_positions == copies[1].question_positions
    assert copies[0].question_positions != traced(twice, occurrence=0).question_positions
    with pytest.warns(UserWarning, match="the prompt's own tokens"):
        trace.patch(PROMPT, progress=False)


def test_a_trace_says_that_it_scores_one_sentence_of_several(study):
    answer = "The capital is Lima. It lies by the sea. It has ten million people."
    with pytest.warns(UserWarning, match="other sentences are not: 2"):
        study.trace(question="What is the capital of Qx1?", answer=answer)


def test_a_window_wider_than_the_model_blocks_every_layer_and_says_so(study, trace):
    with pytest.warns(UserWarning, match="every window holds all 3 layers"):
        sweep = study.knockout(window=9, readout="answer", limit=1)
    assert sweep.table[["first_layer", "last_layer"]].drop_duplicates().to_numpy().tolist() == [[0, 2]]
    with pytest.warns(UserWarning, match="every window holds all 3 layers"):
        trace.knockout(window=9)


def test_what_could_do_nothing_is_refused(model_of, study, trace):
    def traced(prompt=PROMPT, **options):
        return al.trace(model_of(), prompt, **{"answer": "Honey"} | options)

    ends_with_subject = traced("What is the capital", subject="capital")
    assert ROWS[int(study.intervene(al.Knockout(), limit=1).table["id"][0])]["correct"] is False
    before = study.tables.keys(), study.effects
    for attempt, message in [
        (
            lambda: study.intervene(al.Knockout("subject", queries="property")),
            "no token of the property comes",
        ),
        (
            lambda: study.intervene(al.Knockout(layers=2, queries="last_prompt_token")),
            "no layer after the edit",
        ),
        (lambda: study.intervene(al.Patch("subject", layers=2)), "no layer after the edit"),
        (lambda: study.intervene(al.Patch("last_prompt_token", source="mean"), limit=1), "own activation"),
        (lambda: study.intervene(al.Swap("last_prompt_token")), "would change nothing"),
        (lambda: study.intervene(al.Knockout("restated")), "no token of the restated subject"),
        (lambda: study.patch(span="last_prompt_token", source="mean", limit=1), "own activation"),
        (lambda: study.knockout(span="subject", queries="property"), "no token of the property comes"),
        (lambda: study.knockout(queries="last_prompt_token", read_layer=0), "no layer after the edit"),
        (lambda: study.heads(queries="last_prompt_token", read_layer=0), "no layer after the edit"),
        (lambda: study.knockout(window=True), "window must be"),
        (lambda: study.causal_trace(read_layer=1), "read_layer would do nothing"),
        (lambda: study.heads(readout="answer", read_layer=2), "read_layer would do nothing"),
        (lambda: study.causal_trace(noise=0), "noise must be"),
        (lambda: study.causal_trace(noise=True), "noise must be"),
        (lambda: study.causal_trace(draws=0), "draws must be"),
        (lambda: study.causal_trace(site=[]), "at least one"),
        (lambda: study.token_patch(limit=1), "applies to no example: the answer is wrong"),
        (lambda: study.explore(question=3), "question must be some text"),
        (lambda: traced(max_new_tokens=3), "nothing is generated"),
        (lambda: traced(answer=3), "must be some text"),
        (lambda: traced(occurrence=0), "give subject= too"),
        (lambda: traced(subject="Peru", occurrence=False), "occurrence must be"),
        (lambda: traced(subject="Peru", property="is"), "occurs more than once"),
        (lambda: trace.attention(head=[]), "at least one"),
        (lambda: trace.patch(PROMPT.replace("Peru", "Chile"), positions=[1, 2]), "nothing to patch"),
        (ends_with_subject.knockout, "Nothing that is read comes after"),
        (lambda: ends_with_subject.head_map(show="effect"), "Nothing that is read comes after"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            attempt()
    assert study.tables.keys() == before[0]
    pd.testing.assert_frame_equal(study.effects, before[1])

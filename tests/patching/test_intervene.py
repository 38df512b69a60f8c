"""`Study.intervene` against plain transformers with explicit masks, one example at a time."""

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from drawing import drawn

import anchorlens as al
from anchorlens import hooks
from anchorlens.pipeline.donors import stretch

LAYERS = range(tiny.N_LAYERS)


def used(study):
    return {example.id: example for example in study.examples.dropna(subset="fold").itertuples()}


def span(example, name):
    whole = range(example.question_start, example.question_start + example.question_length)
    computed = {"last_prompt_token": [example.prompt_length - 1], "whole_question": list(whole)}
    return computed[name] if name in computed else getattr(example, f"{name}_positions")


def assert_equals_plain(study, table, plain, **how):
    """`how` maps an option of `reference.forward` to a function of the example."""
    examples = used(study)
    assert set(table["layer"]) == set(LAYERS)
    for id, rows in table.groupby("id"):
        example = examples[id]
        options = {name: make(example) for name, make in how.items()}
        states = reference.forward(plain, example.token_ids, site=study.settings.site, **options)[1]
        expected = [reference.probe(study, example, k, states[k, example.probe_position]) for k in LAYERS]
        np.testing.assert_allclose(rows["p_after"], expected, atol=1e-4)
    sign = np.where(table["p_clean"] > 0.5, 100, -100)
    np.testing.assert_allclose(table["delta_p"], sign * (table["p_after"] - table["p_clean"]))
    assert table["delta_p"].abs().max() > 0.05


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama3", "mask"),
        pytest.param("gpt2", "zero", marks=pytest.mark.full),
        pytest.param("mistral", "mask", marks=pytest.mark.full),
    ],
)
def test_knockouts(folder_of, kind, family, mode):
    folder = folder_of(family, sliding_window=16) if family == "mistral" else folder_of(family)
    plain = tiny.plain(folder)
    study = al.run(tiny.load(folder, kind), tiny.answered(40), penalty=1, sources=False, progress=False)
    for name, options, layers, heads in [
        ("subject", {}, LAYERS, None),
        ("question", {"layers": 1}, [1], None),
        ("whole_question", {"layers": [0, 2], "queries": "answer"}, [0, 2], None),
        ("question", {"heads": [0, 3], "layers": range(2)}, [0, 1], {(0, 0), (0, 3), (1, 0), (1, 3)}),
        ("subject", {"heads": [(0, 1), (2, 3)], "queries": "answer"}, LAYERS, {(0, 1), (2, 3)}),
        ("question", {"queries": "last_prompt_token"}, LAYERS, None),
        ("last_prompt_token", {"heads": 2}, LAYERS, {(layer, 2) for layer in LAYERS}),
    ]:
        table = study.intervene(al.Knockout(name, mode=mode, **options), name="mine", limit=6).table

        def edit(example, name=name, layers=layers, heads=heads, queries=options.get("queries")):  # noqa: B008
            queries = queries and span(example, queries)
            return reference.knocking_out(span(example, name), layers, mode, heads=heads, queries=queries)

        assert_equals_plain(study, table, plain, edit=edit)


@pytest.mark.full
@pytest.mark.parametrize(
    "settings", [{}, {"mode": "zero", "site": "attn_out", "position": "last"}, {"position": "before_answer"}]
)
def test_the_runs_own_conditions_are_such_values(study_of, kind, settings):
    study = study_of("llama3", kind, **settings)
    reads_answer = study.settings.position != "before_answer"
    study.token_patch()
    if reads_answer:
        study.answer_only()
    for condition, value in [
        ("knockout", al.Knockout("question", layers=LAYERS, heads=range(tiny.N_HEADS))),
        ("random", al.Knockout("random")),
        ("token_patch", al.Swap(["subject", "property"], examples="right")),
        ("answer_only", al.Swap("whole_question", source="nothing")),
    ][: 3 + reads_answer]:
        expected = study.effects[study.effects["condition"] == condition].assign(condition="mine")
        found = study.intervene(value, name="mine").table
        pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), atol=1e-3)


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out"])
@pytest.mark.parametrize("source", ["donor", "mean", "zero"])
def test_patches(study_of, kind, plain, site, source):
    study = study_of("llama3", kind, penalty=1)
    table = study.intervene(al.Patch("question", site=site, layers=[0, 1], source=source), limit=8).table
    examples, donors = used(study), study.patch(limit=8).table.groupby("id")["donor"].first()

    def states(example):
        return reference.forward(plain, example.token_ids, site=site)[1][:, example.question_positions]

    mean = torch.cat([states(examples[id]) for id in donors.index], dim=1).mean(1) * (source == "mean")

    def patch(example):
        values = mean
        if source == "donor":
            lent = states(examples[donors[example.id]])
            values = lent[:, list(stretch(range(lent.shape[1]), len(example.question_positions)))]
        return [(layer, site, example.question_positions, values[layer]) for layer in (0, 1)]

    assert set(table["id"]) == set(donors.dropna().index if source == "donor" else donors.index)
    assert_equals_plain(study, table, plain, patch=patch)


def test_a_swap_gives_every_example_the_subject_of_a_wrong_answer(study, model, plain):
    table, examples = study.intervene(al.Swap("subject"), limit=6).table.query("layer == 2"), used(study)
    assert {examples[id].correct for id in table["id"]} == {True, False}
    for row in table.itertuples():
        own, options = examples[row.id], []
        first, last = own.subject_positions[0], own.subject_positions[-1]
        for donor in (one for one in examples.values() if not one.correct and one.group != own.group):
            subject = [donor.token_ids[at] for at in donor.subject_positions]
            tokens = own.token_ids[:first] + subject + own.token_ids[last + 1 : own.probe_position + 1]
            options.append(reference.probe(study, own, 2, reference.forward(plain, tokens)[1][2, -1]))
        assert np.abs(np.array(options) - row.p_after).min() < 1e-6


def test_a_function_gives_the_numbers_of_the_matching_value(study):
    for value, function in [
        (
            al.Knockout("subject", layers=1, heads=[0, 3], queries="answer"),
            lambda batch: hooks.knockout(
                batch.positions("subject"), layers=1, heads=[0, 3], queries=batch.positions("answer")
            ),
        ),
        (
            al.Patch("answer", site="mlp_out", layers=0, source="zero"),
            lambda batch: hooks.patch("mlp_out", batch.positions("answer"), "zero", layers=0),
        ),
    ]:
        found, expected = (study.intervene(one, name="mine").table for one in (function, value))
        pd.testing.assert_frame_equal(found, expected, atol=1e-3)
    assert study.intervene(lambda batch: []).table["delta_p"].abs().max() < 1e-3


@pytest.mark.parametrize("target", ["blocks.0.hook_mlp_out", lambda name: name.endswith("0.hook_mlp_out")])
def test_a_functions_hooks_see_whole_rows_with_no_padding(study, plain, target):
    sizes = []

    def steer(batch):
        def push(activation, hook):
            assert activation.shape[:2] == batch.tokens.shape
            activation[:, -1] += 3

        assert batch.tokens.tolist() == [
            list(one.token_ids[: one.probe_position + 1]) for one in batch.examples
        ]
        sizes.append(len(batch.examples))
        return [(target, push)]

    def patch(example):
        clean = reference.forward(plain, example.token_ids, site="mlp_out")[1][0, example.probe_position]
        return 0, "mlp_out", [example.probe_position], clean + 3

    assert_equals_plain(study, study.intervene(steer, limit=20).table, plain, patch=patch)
    assert max(sizes) > 1


def test_a_function_can_use_any_hook_point(study):
    def silence(batch):
        return [("blocks.1.attn.hook_z", lambda z, hook: 0 * z)]

    def no_output(batch):
        return [("blocks.1.hook_attn_out", lambda out, hook: 0 * out)]

    pd.testing.assert_frame_equal(
        *(study.intervene(one, name="a").table for one in (silence, no_output)), atol=1e-3
    )


@pytest.mark.full
def test_curves_can_be_grouped_by_any_conditions_flips(model_of):
    study = al.run(model_of(), {"Tiny": tiny.answered(150)}, penalty=1, sources=False, progress=False)
    result = study.intervene(al.Knockout("subject"), name="subject")
    assert list(result.table.columns) == list(study.effects.columns)
    assert (result.curves["delta_p_low"] < result.curves["delta_p_high"]).any()
    by = {name: own.set_index(["id", "layer"]) for name, own in study.effects.groupby("condition")}
    for condition, grouped_by in [("subject", "subject"), ("knockout", "subject"), ("subject", "random")]:
        axes = study.plot_delta_p(condition=condition, grouped_by=grouped_by).axes[0]
        expected = by[condition]["delta_p"][by[grouped_by]["flipped"]].groupby("layer").mean()
        np.testing.assert_allclose(drawn(axes, "Flipped (Tiny)"), expected)
    right = by["subject"].query("flipped").join(study.examples.set_index("id")["correct"])
    accuracy = 100 * right.groupby("layer")["correct"].mean().astype(float)
    np.testing.assert_allclose(
        drawn(al.plot_accuracy(study, grouped_by="subject").axes[0], "Flipped (Tiny)"), accuracy
    )
    by_pathway, overall, flips = result.plot().axes
    means = result.table.groupby("layer")[["delta_p", "flipped"]].mean()
    np.testing.assert_allclose(drawn(overall, "All examples (Tiny)"), means["delta_p"])
    np.testing.assert_allclose(drawn(flips, "All examples (Tiny)"), 100 * means["flipped"])
    q = result.table.query("pathway == 'Q'").groupby("layer")["delta_p"].mean()
    np.testing.assert_allclose(drawn(by_pathway, "Q-Anchored (Tiny)"), q)


def test_activations_are_aligned_with_the_examples(model, plain):
    rows = tiny.answered()
    rows[3] = rows[3] | {"response": "I don't know"}
    study = al.run(model, {"A": rows, "B": tiny.answered(12)}, sources=False, progress=False)
    sampled = set(study.intervene(al.Knockout("subject", layers=0), name="value", limit=20).table["id"])
    study.intervene(
        lambda batch: hooks.knockout(batch.positions("subject"), layers=0), name="function", limit=20
    )
    examples = list(used(study).values())
    for condition, name, layers in [
        ("clean", "subject", []),
        ("knockout", "question", LAYERS),
        ("random", "random", LAYERS),
        ("value", "subject", [0]),
        ("function", "subject", [0]),
    ]:
        found = study.activations(1, dataset="A", condition=condition)
        assert found.shape == (len(examples), tiny.D_MODEL)
        for example, row in list(zip(examples, found, strict=True))[::3]:
            if layers == [0] and example.id not in sampled:
                assert row.isnan().all()
                continue
            edit = reference.knocking_out(span(example, name), layers)
            expected = reference.forward(plain, example.token_ids, edit=edit)[1][1, example.probe_position]
            torch.testing.assert_close(row, expected, atol=2e-4, rtol=1e-4)
    assert study.activations(0, dataset="B").shape == (12, tiny.D_MODEL)  # a set with no probe


def test_mistakes_list_the_valid_values_and_add_nothing(study):
    def hook_on(target):
        return lambda batch: [(target, lambda activation, hook: None)]

    before = study.effects
    for attempt, message in [
        (lambda: al.Knockout("subjekt"), "'question', 'subject', 'property', 'context'"),
        (lambda: al.Knockout(queries="last"), "queries must be one of .*'last_prompt_token'"),
        (lambda: al.Knockout([]), "span must be one of"),
        (lambda: al.Knockout(layers=[]), "one or more whole numbers"),
        (lambda: al.Knockout(layers="0-5"), "whole numbers"),
        (lambda: al.Knockout(layers=[0.5]), "whole numbers"),
        (lambda: al.Knockout(heads=[(0, 1), 2]), r"\(layer, head\) pairs"),
        (lambda: al.Knockout(heads=[(0, 1)], layers=0), "with no layers="),
        (lambda: al.Knockout(mode="drop"), "'mask', 'zero'"),
        (lambda: al.Patch(site="z"), "'resid_post'"),
        (lambda: al.Swap(source="mean"), "'donor', 'nothing'"),
        (lambda: study.intervene(al.Knockout(layers=3)), "layer must be a whole number from 0 to 2"),
        (lambda: study.intervene(al.Patch(layers=-1)), "from 0 to 2"),
        (lambda: study.intervene(al.Knockout(heads=[(3, 0)])), "from 0 to 2"),
        (lambda: study.intervene(al.Knockout(heads=4)), "head must be a whole number from 0 to 3"),
        (lambda: study.intervene(al.Knockout("context")), "no token of the context"),
        (lambda: study.intervene(al.Swap("answer", source="nothing")), "probed token would be gone"),
        (lambda: study.intervene(al.Knockout(), name="random"), "but 'clean', 'knockout', 'random'"),
        (lambda: study.intervene(al.Knockout(), name=" "), "any line of text"),
        (lambda: study.intervene(al.Knockout(), datasets="Other"), "'Tiny'"),
        (lambda: study.intervene(al.Knockout), "or a function from a batch"),
        (lambda: study.intervene(hooks.knockout([1])), "or a function from a batch"),
        (lambda: study.intervene(lambda batch: None), r"list of \(name, hook\) pairs"),
        (lambda: study.intervene(lambda batch: batch.positions("topic")), "'question', 'subject'"),
        (lambda: study.intervene(lambda batch: hooks.knockout([1], layers=5)), "layers 0 to 2"),
        (lambda: study.intervene(hook_on("blocks.0.hook_resid_pots")), "closest names .*hook_resid_post"),
        (lambda: study.intervene(hook_on(lambda name: False)), "never fired"),
        (lambda: study.intervene(hook_on("ln_final.hook_normalized")), "never fired"),
        (lambda: study.plot_delta_p(condition="early"), "'knockout', 'random'"),
        (lambda: study.activations(3), "from 0 to 2"),
        (lambda: study.activations(0, condition="early"), "'clean', 'knockout', 'random'"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            attempt()
    assert study.effects.equals(before)


def test_equal_interventions_are_equal_values():
    same = [
        al.Knockout(["subject"], layers=layers)
        for layers in (range(3), [2, 1, 0, 0], np.arange(3), torch.arange(3))
    ]
    assert len(set(same)) == 1
    assert same[0].label == "Knockout of the subject, layers 0–2"
    assert al.Knockout(heads=[[5, 1], (7, 3)]).label.endswith("heads 5.1, 7.3")


def test_an_intervention_that_moves_nothing_says_so(model_of, capsys):
    study = al.run(model_of(), tiny.answered(40), sources=False)
    study.intervene(lambda batch: [], name="idle")
    study.intervene(al.Knockout("subject"), name="active")
    said = capsys.readouterr().err
    assert ("idle moves no probe" in said, "active moves no probe" in said) == (True, False)

"""`Study.generate` and `Steer`, against plain transformers."""

import copy
import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from drawing import has_data

import anchorlens as al
from anchorlens import hooks
from anchorlens.core.example import from_table
from anchorlens.engine.engine import Engine

LENGTH = 3
ALL = range(tiny.N_LAYERS)
VECTOR = torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))


def by_length(question, response, answers):
    """A grader whose labels follow the response."""
    return len(response) % 2 == 0


OPTIONS = {"grader": by_length, "max_new_tokens": LENGTH, "prompt": "Q: {question} A:", "sources": False}


@pytest.fixture(scope="module")
def own_answers(model_of):
    @cache
    def run(kind, **options):
        return al.run(
            model_of("llama3", kind), {"Tiny": tiny.questions()}, progress=False, **OPTIONS | options
        )

    return lambda kind="bridge", **options: copy.copy(run(kind, **options))


@pytest.fixture
def study(own_answers, kind):
    return own_answers(kind)


def examples_of(study, table):
    by_id = {example.id: example for example in from_table(study.examples)}
    return [(by_id[row.id], row) for row in table.itertuples()]


def assert_says(row, plain, prompt, **edits):
    expected = tiny.tokenizer().decode(reference.greedy(plain, prompt, LENGTH, **edits))
    assert row.response == expected or expected.startswith(row.response + "\n")


def test_a_knockout_equals_a_hand_made_mask_and_is_scored_with_no_edit(study, plain):
    table = study.generate(al.Knockout("subject"), name="blind", limit=12, read_layer=1).table
    assert list(table)[:10] == [
        "dataset",
        "id",
        "condition",
        "sample",
        "response",
        "answer",
        "correct",
        "changed",
        "p_right",
        "skipped",
    ]
    assert table["changed"].mean() > 0.5
    n_scored = 0
    for example, row in examples_of(study, table):
        mask = reference.knocking_out(example.subject_positions, ALL)
        assert_says(row, plain, example.prompt_ids(), edit=mask)
        assert row.correct == by_length("", row.response, [])
        assert row.changed == (pd.isna(row.answer) or row.answer.casefold() != example.answer.casefold())
        if pd.isna(row.skipped) and row.response.endswith(row.answer):
            tokens = [
                *example.prompt_ids(),
                *reference.greedy(plain, example.prompt_ids(), LENGTH, edit=mask),
            ]
            clean = reference.forward(plain, tokens)[1][1, -1]
            assert row.p_right == pytest.approx(reference.probe(study, example, 1, clean), abs=1e-4)
            n_scored += 1
    assert n_scored >= 3


def expected_push(study, example, layer, direction):
    rows = study.examples.query("skipped.isna()")
    clean = study.activations(layer).double().numpy()
    if isinstance(direction, str) and direction == "mass_mean":
        others = (rows["fold"] != example.fold).to_numpy(bool)
        right = rows["correct"].to_numpy(bool)
        direction = clean[others & right].mean(0) - clean[others & ~right].mean(0)
    elif isinstance(direction, str):
        direction = study.probe(layer, fold=example.fold).direction
    unit = np.asarray(direction, float) / np.linalg.norm(direction)
    return torch.tensor(np.std(clean @ unit, ddof=1) * unit).float()


@pytest.mark.parametrize(
    "direction", ["probe", "mass_mean", 7 * VECTOR], ids=["probe", "mass_mean", "tensor"]
)
def test_steering_equals_a_hand_made_hook(study, plain, direction):
    steer = al.Steer(layers=1, strength=-3, direction=direction)
    table = study.generate(steer, limit=6).table
    assert table["changed"].any()
    effects = study.intervene(steer, name="steered", limit=6).table.set_index(["id", "layer"])
    for example, row in examples_of(study, table):
        push = -3 * expected_push(study, example, 1, direction)
        with reference.steered(plain, 1, "resid_post", example.prompt_length - 1, push.add):
            assert_says(row, plain, example.prompt_ids())
            steered = reference.forward(plain, example.probed_tokens())[1][2, -1]
        assert effects.loc[(row.id, 2), "p_after"] == pytest.approx(
            reference.probe(study, example, 2, steered), abs=1e-4
        )
    assert study.activations(2, condition="steered").isfinite().all(1).sum() == 6  # rebuilt from the record


def test_a_random_push_is_as_long_as_the_probes_and_removal_leaves_nothing(own_answers):
    study = own_answers(site="mlp_out")
    pushes = {}
    for direction in ("probe", "random", "random_0", "random_1"):
        study.intervene(al.Steer(layers=1, strength=2, direction=direction), name=f"by {direction}")
        pushes[direction] = study.activations(1, condition=f"by {direction}") - study.activations(1)
        torch.testing.assert_close(
            pushes[direction].norm(dim=1), pushes["probe"].norm(dim=1), atol=1e-3, rtol=0
        )
    assert torch.equal(pushes["random"], pushes["random_0"])
    assert torch.cosine_similarity(pushes["random_0"], pushes["random_1"]).abs().max() < 0.6
    study.intervene(al.Steer(layers=1, direction=VECTOR, mode="remove"), name="removed")
    assert (study.activations(1, condition="removed") @ VECTOR).abs().max() < 1e-4


def test_a_swap_and_a_patch_change_the_prompt_alone(study, plain):
    for example, row in examples_of(
        study, study.generate(al.Swap("subject", source="nothing"), limit=4).table
    ):
        kept = [token for at, token in enumerate(example.prompt_ids()) if at not in example.subject_positions]
        assert_says(row, plain, kept)
    last_layer = al.Patch("last_prompt_token", site="mlp_out", layers=2, source="zero")
    for example, row in examples_of(study, study.generate(last_layer, limit=4).table):
        assert_says(row, plain, example.prompt_ids(), patch=(2, "mlp_out", [example.prompt_length - 1], 0))
    for with_donor in (al.Swap("subject"), al.Patch("subject", layers=0)):
        assert study.generate(with_donor, limit=6).table["changed"].any()


def test_a_function_sees_the_tokens_so_far_and_leaves_no_shard(study):
    def mine(batch):
        assert batch.tokens.shape[1] == batch.examples[0].prompt_length + len(batch.positions("answer")[0])
        return hooks.knockout(batch.positions("subject"), queries=batch.positions("answer"))

    columns = ["id", "response", "p_right"]
    expected = study.generate(al.Knockout("subject", queries="answer"), limit=8).table
    pd.testing.assert_frame_equal(study.generate(mine, limit=8).table[columns], expected[columns], atol=1e-5)
    assert not any(name.startswith("function") for name in study._state.runner.cache._shards)


def test_with_no_edit_nothing_changes_and_no_answer_is_read_again(study, monkeypatch):
    monkeypatch.setattr(Engine, "run", None)
    result = study.generate()
    rows = study.examples.query("skipped.isna()")
    assert result.table["response"].tolist() == rows["response"].tolist()
    assert not result.table["changed"].any()
    p_clean = study.effects.query("condition == 'knockout' and layer == 2").set_index("id")["p_clean"]
    assert result.table["p_right"].tolist() == p_clean[rows["id"]].tolist()
    assert result.table["confidence"].tolist() == pytest.approx(
        np.exp(rows["mean_logprob"]).tolist(), abs=1e-5
    )


def test_samples_do_not_depend_on_batches_shards_or_the_other_rows(own_answers, model_of, small_shards):
    sampled = own_answers().generate(samples=3, temperature=0.7).table.set_index(["id", "sample"])
    assert sampled.groupby("id")["response"].nunique().mean() > 2
    other = al.run(model_of(), {"Tiny": tiny.questions()[::-1]}, batch_tokens=16, progress=False, **OPTIONS)
    part = other.generate(samples=2, temperature=0.7, limit=25).table.set_index(["id", "sample"])
    assert part["response"].tolist() == sampled.loc[part.index, "response"].tolist()


def test_the_means_are_those_of_the_table_and_are_drawn(model_of):
    study = al.run(model_of(), {"Tiny": tiny.questions(150)}, progress=False, **OPTIONS)
    result = study.generate(al.Knockout("subject", layers=2), samples=2, temperature=0.05)
    table, means = result.table, result.curves.set_index("measure")
    rows = study.examples.query("skipped.isna()").set_index("id")
    assert means.loc["changed", "value"] == pytest.approx(100 * table["changed"].mean())
    assert means.loc["right", "value"] == pytest.approx(100 * table["correct"].mean())
    assert means.loc["right_gain", "value"] == pytest.approx(
        100 * (table["correct"].mean() - rows["correct"].mean())
    )
    assert means.loc[["right", "wrong", "refused", "empty"], "value"].sum() == pytest.approx(100)
    assert (means["low"] <= means["value"]).all() and (means["value"] <= means["high"]).all()

    later = study.effects.query("condition == 'knockout' and layer >= 1")
    later = later.assign(
        changed=later["id"].map(table.groupby("id")["changed"].mean()), says=later["p_clean"] > 0.5
    )
    gaps, weights = [], []
    for _, cell in later.groupby(["layer", "says"]):
        q, a = (cell.loc[cell["pathway"] == pathway, "changed"] for pathway in "QA")
        gaps.append(q.mean() - a.mean() if len(q) and len(a) else 0)
        weights.append(len(q) * len(a) / len(cell))
    assert means.loc["changed_q_less_a", "value"] == pytest.approx(100 * np.average(gaps, weights=weights))

    [points] = [line for line in result.plot().axes[0].lines if line.get_label() == "Tiny"]
    shown = means.loc[["changed", "right_in_run", "right", "wrong", "refused", "empty"], "value"]
    assert points.get_xdata()[np.argsort(points.get_ydata())] == pytest.approx(shown.to_numpy())
    assert has_data(result.plot(by="correct"))


def test_refused_and_empty_responses_are_counted_apart(study_of, monkeypatch):
    from anchorlens.engine.decoding import Response

    study = study_of()
    gold = study.examples.set_index("id")["answers"].str[0]
    by_prompt = {example.prompt_ids(): example.id for example in from_table(study.examples)}

    def respond(self, requests, rule):
        for request in requests:
            texts = [f" {gold[by_prompt[request.prompt]].upper()}!", " Zorblax", " I don't know.", ""]
            ids = tiny.tokenizer().encode(
                texts[samplers.index(request.sampler) % 4], add_special_tokens=False
            )
            yield Response(ids, [-1.0] * len(ids), [1.0] * len(ids))

    def generate(self, requests, rule):
        samplers[:] = [request.sampler for request in requests]
        return list(respond(self, requests, rule))

    samplers = []
    monkeypatch.setattr(Engine, "generate", generate)
    result = study.generate(samples=4, temperature=0.123, limit=8)
    by_sample = result.table.groupby("sample")
    assert by_sample["outcome"].unique().map(list).tolist() == [["right"], ["wrong"], ["refused"], ["empty"]]
    assert by_sample["changed"].mean().tolist() == [0, 1, 1, 1]
    assert (result.table["p_right"].isna() == result.table["skipped"].notna()).all()
    assert result.curves.set_index("measure").loc["right", "value"] == 25
    warnings = " ".join(study.warnings)
    assert "responses were supplied" in warnings and "8 of 8 labels of the run were given" in warnings


def test_a_set_with_no_gold_answers_or_no_probe_still_gets_new_answers(model_of):
    rows = [{name: row[name] for name in ("question", "response", "correct")} for row in tiny.answered(8)]
    study = al.run(model_of(), rows, max_new_tokens=2, progress=False)
    result = study.generate(al.Knockout())
    assert result.table["response"].notna().all() and result.table[["correct", "p_right"]].isna().all(
        axis=None
    )
    assert "have no gold answer" in " ".join(study.warnings)
    with pytest.raises(al.AnchorlensError, match="has no probe"):
        study.generate(al.Steer())


@pytest.mark.usefixtures("small_shards")
def test_it_is_saved_resumed_and_reported(saved_run, model_of, monkeypatch):
    rows = tiny.questions(100)
    folder = saved_run({"One": rows[:50], "Two": rows[50:]}, small_shards=True, **OPTIONS)
    study = al.load(folder, model=model_of(), progress=False)
    with pytest.raises(al.AnchorlensError, match="graded by your function by_length"):
        study.generate()
    with pytest.warns(UserWarning, match="differs from the run's labels"):
        study.generate(grader=tiny.coin, name="<b>", limit=2)

    calls = []
    generate = Engine.generate

    def stopping(self, requests, rule):
        calls.append(len(requests))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return generate(self, requests, rule)

    monkeypatch.setattr(Engine, "generate", stopping)
    options = {"name": "<b>", "samples": 2, "grader": by_length}
    with pytest.raises(KeyboardInterrupt):
        study.generate(al.Steer(direction=VECTOR), **options)
    table = study.generate(al.Steer(direction=VECTOR), **options).table
    assert sum(calls) - calls[2] == len(table)

    pd.testing.assert_frame_equal(al.load(folder).tables["generations"], table)
    entry = json.loads((folder / "run.json").read_text())["generations"]["<b>"]
    assert (entry["kind"], entry["samples"], entry["temperature"], entry["read_layer"]) == ("Steer", 2, 1, 2)
    assert "New answers: &lt;b&gt;" in (folder / "report.html").read_text()

    monkeypatch.setattr("anchorlens.report.publishing.render_report", lambda *_, **__: "report")
    study.generate(al.Steer(direction=VECTOR), datasets="One", limit=3, **options)
    assert set(study.tables["generations"]["dataset"]) == {"One", "Two"}
    study.generate(al.Knockout(), datasets="One", limit=3, **options)
    assert set(study.tables["generation_means"]["dataset"]) == {"One"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda study: study.generate(temperature=-0.1), "temperature must be 0"),
        (lambda study: study.generate(temperature=float("nan")), "finite number"),
        (lambda study: study.generate(samples=0), "samples must be"),
        (lambda study: study.generate(read_layer=3), "read_layer must be"),
        (lambda study: study.generate("subject"), "An intervention is"),
        (lambda study: study.generate(al.Knockout(["subject", "answer"])), "lies in the response"),
        (lambda study: study.generate(al.Knockout(queries="restated")), "lies in the response"),
        (lambda study: study.generate(al.Knockout("context")), "applies to no example"),
        (lambda study: study.generate(al.Steer(strength=1e30)), "overflows"),
        (lambda study: study.generate(al.Steer(strength=1.7e308)), "overflows"),
        (lambda study: study.intervene(al.Steer(strength=-1e30, direction=VECTOR)), "overflows"),
        (lambda study: study.generate(al.Steer(direction=VECTOR[:9])), "has 9 numbers"),
        (lambda study: study.generate(al.Steer(layers=3)), "from 0 to 2"),
        (lambda study: study.steer(strengths=[1, 1e30]), "overflows"),
        (lambda study: study.steer(strengths=[0]), "other than 0"),
        (lambda study: study.steer(controls=-1), "controls must be"),
        (lambda _: al.Steer(strength=float("inf")), "finite number"),
        (lambda _: al.Steer(strength=10**400), "finite number"),
        (lambda _: al.Steer(direction="prob"), "direction must be"),
        (lambda _: al.Steer(direction=al.Probe(VECTOR, 0.0)), "not a Probe"),
        (lambda _: al.Steer(direction=0 * VECTOR), "points nowhere"),
        (lambda _: al.Steer(direction=VECTOR.expand(2, -1)), "one vector"),
        (lambda _: al.Steer(strength=2, mode="remove"), "takes no strength"),
    ],
)
def test_a_mistake_is_named_before_any_pass(own_answers, monkeypatch, call, message):
    study = own_answers()
    monkeypatch.setattr(Engine, "generate", None)
    with pytest.raises(al.AnchorlensError, match=message):
        call(study)
    assert "generations" not in study.tables


def test_steer_is_generate_at_each_strength_and_direction(own_answers):
    study = own_answers()
    result = study.steer(layer=1, strengths=[-0.5, 3], controls=2, limit=20)
    table, curves = result.table, result.curves.set_index(["direction", "strength"])
    both_signs = [-3, -0.5, 0.5, 3]
    by_direction = table.groupby("direction")["strength"].unique().map(list).to_dict()
    assert by_direction == {"probe": [-0.5, 3], "random_0": both_signs, "random_1": both_signs}
    for direction, strength in (("probe", 3), ("random_1", -3)):
        alone = study.generate(al.Steer(layers=1, strength=strength, direction=direction), limit=20).table
        rows = table[(table["direction"] == direction) & (table["strength"] == strength)]
        pd.testing.assert_frame_equal(rows[list(alone)].reset_index(drop=True), alone, atol=1e-5)
        assert curves.loc[(direction, strength), "right"] == pytest.approx(100 * alone["correct"].mean())
        assert curves.loc[(direction, strength), "confidence"] == pytest.approx(alone["confidence"].mean())
    own = study.examples.set_index("id").loc[table["id"].unique(), "correct"]
    assert curves.loc[("probe", 0), ["right", "changed"]].tolist() == pytest.approx([100 * own.mean(), 0])

    lines = {line.get_label(): line for line in result.plot().axes[0].lines}
    probe, random = lines["Probe's direction (Tiny)"], lines["Random directions (Tiny)"]
    assert probe.get_xdata().tolist() == [-0.5, 0, 3]
    assert probe.get_ydata() == pytest.approx(curves.loc["probe", "right"].to_numpy())
    assert random.get_ydata() == pytest.approx(
        curves.drop("probe")["right"].groupby("strength").mean().to_numpy()
    )
    assert has_data(result.plot(by="correct"))
    assert {"steering_beats_random", "steering_raises_accuracy"} <= set(study.findings["claim"])

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from drawing import drawn, has_data

import anchorlens as al
from anchorlens.detectors.abstaining import Promise, train_and_certify
from anchorlens.detectors.registry import predict
from anchorlens.engine.decoding import Response
from anchorlens.engine.engine import Engine


def test_what_is_set_aside_is_whole_groups_and_trains_nothing(planted):
    examples = planted(900)
    examples = replace(examples, rows=examples.rows.assign(group=[f"g{row // 3}" for row in range(900)]))
    examples.rows["fold"] = np.arange(900) // 3 % 4
    weights, trained_on, certificate, _ = train_and_certify("probe", examples, Promise(0.6, 0.9))
    assert (pd.Series(trained_on).groupby(examples.rows["group"]).nunique() == 1).all()
    assert (trained_on.sum(), certificate["tested"]) == (450, 150)
    assert certificate["wrong"] < 0.6 * certificate["accepted"]

    flipped = examples.rows.assign(correct=examples.rows["correct"] ^ ~trained_on)
    noised = {name: x + torch.tensor(~trained_on)[:, None] for name, x in examples.activations.items()}
    other = train_and_certify("probe", replace(examples, rows=flipped, activations=noised), Promise(0.6, 0.9))
    assert (other.trained_on == trained_on).all() and other.certificate["threshold"] is None
    for name, value in weights.items():
        np.testing.assert_allclose(other.weights[name], value, atol=1e-5)


@pytest.mark.full
def test_fitted_detectors_keep_their_promise_on_new_examples(planted):
    new = planted(20_000, seed=1000)
    risks = []
    for seed in range(40):
        weights, _, certificate, _ = train_and_certify("probe", planted(800, seed=seed), Promise(0.35, 0.8))
        if certificate["threshold"] is not None:
            risks.append(
                1 - new.rows["correct"][predict("probe", weights, new) >= certificate["threshold"]].mean()
            )
    assert len(risks) > 20 and np.sum(np.array(risks) > 0.35) <= 8


def test_the_threshold_is_saved_and_decides_what_is_accepted(study_of, model_of, tmp_path):
    study = study_of()
    detector = study.detector("probe", risk=0.9, confidence=0.6)
    rows = [*tiny.answered(20), {"question": "Who?", "response": ""}]
    loaded = al.load_detector(detector.save(tmp_path), model=model_of())
    assert loaded.threshold == detector.threshold is not None
    assert "a risk of 90% at 60% confidence" in repr(loaded)
    scored = loaded.score(rows, progress=False)
    assert scored["accept"].tolist() == [p >= detector.threshold for p in scored["p_right"]]
    assert scored["accept"].any() and not scored["accept"].iloc[-1]

    plain = study.detector("probe")
    assert plain.threshold is None and "accept" not in plain.score(rows[:2], progress=False)

    record = json.loads((tmp_path / "detector.json").read_text())
    tiny.edit_json(tmp_path / "detector.json", certificate=record["certificate"] | {"threshold": "high"})
    with pytest.raises(al.AnchorlensError, match="damaged"):
        al.load_detector(tmp_path)


def test_with_too_few_examples_it_says_how_many_it_takes_and_accepts_nothing(study_of):
    with pytest.warns(
        UserWarning, match=r"No threshold can be certified .* 22 accepted .* at least \d+ examples"
    ):
        detector = study_of().detector("probe", risk=0.1)
    assert detector.threshold is None
    assert not detector.score(tiny.answered(5), progress=False)["accept"].any()


@pytest.mark.parametrize(
    "options",
    [{"risk": 20}, {"risk": 0}, {"risk": "0.2"}, {"risk": 0.2, "confidence": 1}, {"confidence": 0.9}],
)
def test_a_promise_must_be_two_shares(study_of, options):
    with pytest.raises(al.AnchorlensError, match=r"risk|confidence"):
        study_of().detector("probe", **options)


def test_the_figure_shows_the_wrong_answers_among_the_highest_scores(study_of):
    study = study_of()
    with pytest.raises(al.AnchorlensError, match=r"Run study.detect\(\) first"):
        study.plot_control("coverage")
    study.detect("probe")
    scores = study.tables["detections"].merge(study.examples, on="id").sort_values("score", ascending=False)
    risk = drawn(study.plot_control("coverage").axes[0], "Tiny")
    for step, count in ((4, 15), (9, 30), (19, 60)):
        assert risk[step] == pytest.approx(100 * (1 - scores["correct"][:count].mean()))
    assert has_data(study.plot_control("coverage", by="relation"))


def test_self_consistency_is_the_share_of_samples_that_agree(study_of, monkeypatch):
    from anchorlens.detectors.compare import Detect
    from anchorlens.detectors.methods.self_consistency import agreement

    study = study_of("qwen3")  # the made-up samples stay in its cache
    state = study._state
    assert "self_consistency" not in Detect.of(None, study.settings, None, state.runner.progress).detectors
    examples = state.examples(state.runner.fresh(), "Tiny")
    by_prompt = {example.prompt_ids(): example for example in examples.examples}

    def generate(self, requests, rule):
        assert len({request.sampler for request in requests}) == len(requests)
        responses = []
        for index, request in enumerate(requests):
            example = by_prompt[request.prompt]
            agreeing = [example.answer.lower(), f"It is {example.answer}."][index % 2]
            text = agreeing if index % 10 < (8 if example.correct else 3) else ["Zorblax", ""][index % 2]
            ids = tiny.tokenizer().encode(f" {text}", add_special_tokens=False)
            responses.append(Response(ids, [0.0] * len(ids), [0.0] * len(ids)))
        return responses

    monkeypatch.setattr(Engine, "generate", generate)
    assert agreement({}, examples)[:, 0].tolist() == [
        0.8 if row.correct else 0.3 for row in examples.examples
    ]
    row = study.detect("self_consistency").table.set_index("detector").loc["self_consistency"]
    assert (row["auc"], row["passes"]) == (1, 11)
    scored = study.detector("self_consistency").score(tiny.answered(6), progress=False)
    assert ((scored["p_right"] > 0.5) == scored["correct"]).all()

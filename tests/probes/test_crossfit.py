import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from anchorlens import Settings, probes
from anchorlens.core.errors import AnchorlensError

N, LAYERS = 200, 3


@pytest.fixture
def examples():
    correct = np.random.default_rng(0).random(N) < 0.35
    ids = np.arange(N)
    return pd.DataFrame(
        {"dataset": "d", "id": ids.astype(str), "group": (ids // 2).astype(str), "correct": correct}
    )


@pytest.fixture
def states(examples):
    rng = np.random.default_rng(1)
    clean = rng.normal(size=(N, LAYERS, 10)) + 20
    clean[..., 0] += np.outer(examples["correct"], [0, 1.5, 1.5])
    noise = {"clean": 0, "knockout": 1, "random": 0.2}
    return {name: torch.tensor(clean + s * rng.normal(size=clean.shape)).float() for name, s in noise.items()}


def fit(examples, states, **settings):
    return probes.fit_set(examples, lambda name, layer: states[name][:, layer], Settings(**settings), LAYERS)


def p_right(fitted, state):
    return np.column_stack([fitted.probes.p_right(k, fitted.fold, state[:, k]) for k in range(LAYERS)])


def column(fitted, name):
    return fitted.scores[name].to_numpy().reshape(N, LAYERS)


def test_equals_the_protocol_in_scikit_learn(examples, states):
    fitted, y = fit(examples, states), examples["correct"].to_numpy()
    x = {name: state.double().numpy() for name, state in states.items()}

    def probe(rows, labels, layer):
        model = LogisticRegression(C=0.01, class_weight="balanced", solver="newton-cholesky", tol=1e-10)
        pipeline = make_pipeline(StandardScaler(), model).fit(x["clean"][rows, layer], labels[rows])
        return {name: pipeline.predict_proba(values[:, layer])[:, 1] for name, values in x.items()}

    for fold in (0, 3):
        test, inner_auc = fitted.fold == fold, []
        for layer in range(LAYERS):
            inner, inner_flip = np.zeros(N), np.zeros(N, dtype=bool)
            for other in set(range(5)) - {fold}:
                rows = fitted.fold == other
                p = probe(~test & ~rows, y, layer)
                inner[rows], inner_flip[rows] = (
                    p["clean"][rows],
                    ((p["clean"] > 0.5) != (p["knockout"] > 0.5))[rows],
                )
            inner_auc.append(roc_auc_score(y[~test], inner[~test]))
            for name, expected in probe(~test, y, layer).items():
                np.testing.assert_allclose(
                    p_right(fitted, states[name])[test, layer], expected[test], atol=1e-4
                )
            shuffled = column(fitted, "shuffled_label")[:, layer]
            for name, labels in (("p_shuffled", shuffled), ("p_pathway", inner_flip)):
                expected = probe(~test, labels, layer)["clean"]
                np.testing.assert_allclose(column(fitted, name)[test, layer], expected[test], atol=1e-4)
        assert (column(fitted, "chosen")[test] == (np.arange(LAYERS) == np.argmax(inner_auc))).all()


def test_the_saved_weights_give_the_reported_numbers(examples, states):
    fitted = fit(examples, states)
    assert fitted.probes.weight.dtype == fitted.probes.bias.dtype == torch.float32
    for name in ("clean", "knockout"):
        np.testing.assert_allclose(p_right(fitted, states[name]), getattr(fitted, name), atol=1e-12)
    flipped = (fitted.clean > 0.5) != (fitted.knockout > 0.5)
    assert np.array_equal(column(fitted, "pathway") == "Q", flipped)
    for name in ("pathway_seed1", "pathway_seed2"):
        assert 0.7 < (column(fitted, name) == column(fitted, "pathway"))[:, 1:].mean() < 1


def test_row_order_does_not_matter(examples, states):
    order = np.random.default_rng(2).permutation(N)
    shuffled = fit(examples.iloc[order], {name: state[order] for name, state in states.items()})
    tables = (
        f.scores.sort_values(["id", "layer"], ignore_index=True) for f in (fit(examples, states), shuffled)
    )
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


def test_memorising_a_subject_earns_nothing(examples):
    rng = np.random.default_rng(3)
    examples["correct"] = (rng.random(N // 2) < 0.5).repeat(2)
    twins = torch.tensor(rng.normal(size=(N // 2, LAYERS, 300)).repeat(2, axis=0))
    fitted = fit(examples, dict.fromkeys(("clean", "knockout", "random"), twins), penalty=1)
    assert abs(np.mean([roc_auc_score(examples["correct"], p) for p in fitted.clean.T]) - 0.5) < 0.1
    assert fitted.scores["p_pathway"].isna().all()  # nothing flips


def test_reads_each_layer_once_in_order(examples, states):
    events = []

    def read(condition, layer):
        events.append((condition, layer))
        return states[condition][:, layer].bfloat16()

    probes.fit_set(examples, read, Settings(folds=3), 2, on_layer=lambda: events.append("done"))
    assert events == [event for k in range(2) for event in (("clean", k), ("knockout", k), "done")]


def test_says_why_there_is_no_probe(examples, states):
    with pytest.raises(probes.NoProbe, match=r"3 answers are right and 197 are wrong.*larger model"):
        fit(examples.assign(correct=np.arange(N) < 3), states)
    with pytest.raises(probes.NoProbe, match="0 answers are right and 0"):
        fit(examples.head(0), states)
    with pytest.raises(probes.NoProbe, match="cover 1 distinct"):
        fit(examples.assign(group="one"), states)
    states["knockout"][5, 1, 0] = torch.nan
    with pytest.raises(AnchorlensError, match="NaN"):
        fit(examples, states)

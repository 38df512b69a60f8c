"""`probe=`: each kind against a direct computation, and everything downstream with each."""

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC, LinearSVC

import anchorlens as al
from anchorlens.detectors.methods import reweighting

pytestmark = pytest.mark.usefixtures("quick_pictures")


class Mine(ClassifierMixin, BaseEstimator):
    def fit(self, x, y):
        self.coef_ = x[y == 1].mean(0)
        return self

    def decision_function(self, x):
        return x @ self.coef_


def run(model, probe, sources=False, **options):
    rows = {"Tiny": tiny.answered(40)}
    return al.run(model, rows, probe=probe, folds=3, sources=sources, progress=False, **options)


@pytest.fixture(scope="module")
def logistic(model_of):
    """The run with the default probe."""
    return run(model_of(), "logistic")


@pytest.fixture(scope="module")
def logistic_mixture_auc(logistic):
    return logistic.detect("mixture").table["auc"]


def folds(study, layer):
    """Each fold's training activations and labels, and its held-out activations and reported P(right)."""
    rows, x = study.examples.dropna(subset="fold"), study.activations(layer).double().numpy()
    p = study.effects.query("condition == 'knockout' and layer == @layer")["p_clean"].to_numpy()
    for fold in range(3):
        test = (rows["fold"] == fold).to_numpy(bool)
        yield x[~test], rows["correct"].to_numpy(int)[~test], x[test], p[test]


def test_mass_mean_is_the_difference_of_the_class_means(model_of):
    study = run(model_of(), "mass_mean")
    for fold, (x, y, held_out, p) in enumerate(folds(study, 1)):
        right, wrong = x[y == 1], x[y == 0]
        direction = right.mean(0) - wrong.mean(0)
        variance = ((right @ direction).var() + (wrong @ direction).var()) / 2
        logit = (
            (held_out - (right.mean(0) + wrong.mean(0)) / 2) @ direction * (direction @ direction) / variance
        )
        np.testing.assert_allclose(p, expit(logit), atol=1e-4)
        assert np.corrcoef(study.probe(1, fold=fold).direction, direction)[0, 1] > 0.99999


@pytest.mark.parametrize(
    "given",
    [
        LinearSVC(C=np.float64(0.1), dual=False),
        RidgeClassifier(class_weight={0: 1, 1: 2}),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5),
        make_pipeline(PCA(5), LogisticRegression(tol=1e-8)),
        Mine(),
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_classifier_gives_what_scikit_learn_gives(model_of, given):
    study = run(model_of(), given)
    model = given if isinstance(given, Pipeline) else make_pipeline(StandardScaler(), given)
    for x, y, held_out, p in folds(study, 2):
        np.testing.assert_allclose(p, expit(clone(model).fit(x, y).decision_function(held_out)), atol=1e-4)
    assert not hasattr(given, "coef_")


def test_the_default_probe_is_this_classifier(model_of, logistic):
    same = run(model_of(), LogisticRegression(C=0.01, class_weight="balanced", tol=1e-8))
    pd.testing.assert_frame_equal(logistic.tables["scores"], same.tables["scores"], atol=1e-4)


@pytest.mark.parametrize(
    "probe",
    ["mass_mean", pytest.param(make_pipeline(PCA(4), SGDClassifier(alpha=1)), marks=pytest.mark.full)],
    ids=["mass_mean", "pipeline"],
)
def test_everything_downstream_works_from_the_folder(
    model_of, logistic_mixture_auc, tmp_path, monkeypatch, probe
):
    monkeypatch.setattr(reweighting, "STEPS", 2)
    state = np.random.get_state()[1].tolist()
    live = run(model_of(), probe, sources=True, out=tmp_path / "run")
    assert np.random.get_state()[1].tolist() == state
    expected = live.detect("mixture").table
    study = al.load(live.folder, progress=False)
    assert study.settings == live.settings
    pd.testing.assert_frame_equal(study.detect("mixture").table, expected)
    assert not expected["auc"].equals(logistic_mixture_auc)
    same = study.intervene(al.Knockout("question")).table["p_after"]
    np.testing.assert_allclose(same, study.effects.query("condition == 'knockout'")["p_after"], atol=1e-4)
    assert study.patch(limit=4).table["after"].notna().any()
    assert (study.saliency(limit=4).table["saliency"] > 0).all()
    assert study.detect(["reweighting", "combined"]).table["auc"].notna().all()
    detector = al.load_detector(study.detector().save(tmp_path / "detector"))
    assert detector.score(tiny.answered(5), progress=False)["p_right"].between(0, 1).all()
    with pytest.raises(al.AnchorlensError, match="holds another run: probe is"):
        run(model_of(), "logistic", out=live.folder)


def test_a_class_of_the_users_own_is_needed_only_to_fit_again(model_of, tmp_path):
    run(model_of(), Mine(), out=tmp_path)
    study = al.load(tmp_path, progress=False)
    assert len(study.answer_only().table)
    with pytest.raises(al.AnchorlensError, match="the call of run that made it"):
        study.detect("probe")
    assert run(model_of(), Mine(), out=tmp_path).detect("probe").table["auc"].notna().all()


def test_an_unpenalised_probe_is_fitted_again_from_the_folder(model_of, tmp_path):
    live = run(model_of(), LogisticRegression(C=np.inf, tol=0.01), out=tmp_path)
    expected = live.detect("probe").table
    pd.testing.assert_frame_equal(al.load(tmp_path, progress=False).detect("probe").table, expected)


@pytest.mark.parametrize("probe", ["mass_mean", LinearSVC()], ids=str)
def test_no_kind_reads_rounding_noise(model_of, probe):
    rows = [row | {"response": "Lima"} for row in tiny.answered()]
    effects = al.run(model_of("mistral"), rows, prompt="chat", probe=probe, progress=False).effects
    assert (effects["p_clean"] == 0.5).all()


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ("massmean", "'logistic', 'mass_mean' or a linear"),
        (LinearSVC, "'logistic', 'mass_mean' or a linear"),
        ("print('x')", "'logistic', 'mass_mean' or a linear"),
        (RandomForestClassifier(), "decision_function"),
        (SVC(), "must be linear"),
        (make_pipeline(Normalizer(), LinearSVC()), "must be linear"),
        (LinearSVC(C=-1), "'C' parameter"),
    ],
    ids=str,
)
def test_a_probe_that_cannot_serve_is_refused_before_the_model_loads(probe, message):
    with pytest.raises(al.AnchorlensError, match=message):
        run("./no-model", probe)

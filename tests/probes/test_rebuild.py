"""A classifier comes back from the repr that a folder records, and no other code runs."""

import numpy as np
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.covariance import LedoitWolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectFromModel, SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifierCV, SGDClassifier
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC

import anchorlens as al
from anchorlens.core.settings import Classifier, Settings
from anchorlens.probes.fitters import check_probe
from anchorlens.probes.rebuild import rebuild


def recorded(estimator):
    return str(Classifier.of(estimator))


def parameters(value):
    """All that an estimator was made from, in a form that `assert_equal` can compare."""
    if hasattr(value, "get_params"):
        return type(value), parameters(value.get_params(deep=False))
    if hasattr(value, "get_n_splits"):
        return type(value), vars(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: parameters(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [parameters(entry) for entry in value]
    return value


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(C=np.inf),
        LogisticRegression(C=np.float64("inf"), max_iter=np.int64(50), fit_intercept=np.False_),
        LogisticRegression(C=np.float32(0.5), solver=np.str_("saga"), n_jobs=-1),
        SGDClassifier(class_weight={np.int64(0): np.float64(1 / 3), 1: np.inf}, power_t=-0.5, tol=None),
        RidgeClassifierCV(alphas=(0.5,)),
        RidgeClassifierCV(alphas=range(1, 100, 7)),
        RidgeClassifierCV(alphas=np.arange(1, 200, dtype=np.int16)),
        LogisticRegressionCV(
            Cs=np.array([1e-4, 1, np.inf]), cv=StratifiedKFold(3, shuffle=True, random_state=1)
        ),
        LinearDiscriminantAnalysis(priors=np.array([1 / 3, 2 / 3], dtype=np.float32)),
        LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=LedoitWolf(block_size=10)),
        make_pipeline(SimpleImputer(fill_value=np.nan), MinMaxScaler((-2, -1)), LinearSVC()),
        make_pipeline(SelectFromModel(LinearSVC(), threshold=-np.inf, max_features=3), LinearSVC()),
        make_pipeline(ColumnTransformer([("first", StandardScaler(), slice(0, 3))]), LinearSVC()),
        make_pipeline(ColumnTransformer([("some", "passthrough", np.array([True, False]))]), LinearSVC()),
        GridSearchCV(
            make_pipeline(StandardScaler(), LogisticRegression()),
            {"standardscaler": [MinMaxScaler(), None], "logisticregression__C": [1, np.inf]},
            cv=RepeatedStratifiedKFold(n_splits=2, n_repeats=2),
        ),
    ],
    ids=lambda estimator: recorded(estimator)[:60],
)
def test_plain_parameters_come_back(estimator):
    rebuilt = rebuild(recorded(estimator))
    np.testing.assert_equal(parameters(rebuilt), parameters(estimator))
    assert recorded(rebuilt) == recorded(estimator)


def test_an_array_comes_back_to_the_digits_that_numpy_prints():
    alphas = np.logspace(-4, 4, 50)
    np.testing.assert_allclose(rebuild(recorded(RidgeClassifierCV(alphas=alphas))).alphas, alphas, rtol=1e-8)


@pytest.mark.parametrize(
    "text",
    [
        recorded(RidgeClassifierCV(alphas=list(range(1, 50)))),
        recorded(RidgeClassifierCV(alphas=np.arange(1, 2000))),
        recorded(SGDClassifier(random_state=np.random.RandomState(0))),
        recorded(make_pipeline(SelectKBest(f_regression), LinearSVC())),
        "LinearSVC(C=float('1'))",
        "LinearSVC(C=unknown)",
        "LinearSVC(C=2 ** 3)",
        "LinearSVC(**{'C': 1})",
        "LinearSVC(class_weight={**{}})",
        "LinearSVC().set_params(C=1)",
        "RidgeClassifierCV(alphas=array([300], dtype=int8))",
        "RidgeClassifierCV(alphas=array([1], dtype=unknown))",
        "array([1])",
        "inf",
    ],
    ids=range(14),
)
def test_anything_else_gets_the_message(text):
    with pytest.raises(al.AnchorlensError, match="open the folder with the call of run that made it"):
        check_probe(Settings(probe=text))


def test_a_cache_of_pickles_is_never_named(tmp_path):
    pipeline = make_pipeline(StandardScaler(), LinearSVC(), memory=str(tmp_path))
    grid = {"memory": [str(tmp_path)], "step__memory": [str(tmp_path)], "linearsvc__C": [1]}
    search = rebuild(recorded(GridSearchCV(pipeline, grid)))
    assert search.estimator.memory is None
    assert search.param_grid == {"linearsvc__C": [1]}

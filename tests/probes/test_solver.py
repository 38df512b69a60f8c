import numpy as np
import pytest
import tiny
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from anchorlens.core.errors import AnchorlensError
from anchorlens.probes import solver
from anchorlens.probes.solver import LogisticSolver, logits


def problems(n, d, seed=0):
    """Correlated features on many scales; a balanced, a rare, a separable and a meaningless label."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4)) @ rng.normal(size=(4, d)) + rng.normal(size=(n, d))
    signal = x[:, 0] / x[:, 0].std()
    noisy = signal + rng.normal(size=n)
    labels = np.stack([noisy > 0, noisy > 1.8, signal > 0, rng.random(n) < 0.5])
    return (x * 10 ** rng.uniform(-2, 2, d)).astype(np.float32), rng.random((4, n)) < 0.75, labels


def largest_error(x, train, labels, penalty):
    features = torch.as_tensor(x)
    fitted = LogisticSolver(features, device=tiny.DEVICE).fit(train, labels, penalty=penalty)
    ours = expit(logits(features.to(tiny.DEVICE), *fitted).numpy())
    x, errors = features.double().numpy(), []
    for k, (rows, y) in enumerate(zip(train, labels, strict=True)):
        z = StandardScaler().fit(x[rows]).transform(x)
        model = LogisticRegression(
            C=penalty, class_weight="balanced", solver="newton-cholesky", tol=1e-12, max_iter=200
        )
        errors.append(np.abs(model.fit(z[rows], y[rows]).predict_proba(z)[:, 1] - ours[:, k]).max())
    return max(errors)


@pytest.mark.parametrize("penalty", [1e-4, 0.01, 1, 100])
@pytest.mark.parametrize("shape", [(60, 150), (150, 100), (600, 20), (80, 1)])
def test_equals_scikit_learn(shape, penalty):
    assert largest_error(*problems(*shape), penalty) < 1e-4


@pytest.mark.parametrize("penalty", [1e-4, 0.01, 100])
def test_awkward_features_equal_scikit_learn(penalty):
    x, train, labels = problems(200, 30)
    x[:, 1] = 0
    x[:, 2] = 1234.567
    x[:, 3] += 1e5 * x[:, 3].std()
    x[:, 4] = x[:, 5]
    x[train[0], 6] = 0.3  # constant in one training set only
    x[np.flatnonzero(~train[1])[0], 7] = 1e6  # an outlier that one problem holds out
    assert largest_error(x, train, labels, penalty) < 1e-4


def test_a_training_set_far_from_the_other_rows_equals_scikit_learn():
    x, train, labels = problems(300, 10)
    train[0] = np.arange(300) < 60
    x[:60, 1] += 1e4 * x[:, 1].std()
    assert largest_error(x, train, labels, 1) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_dtype_and_any_chunking(dtype, monkeypatch):
    monkeypatch.setattr(solver, "CHUNK_ELEMENTS", 500)
    x, train, labels = problems(100, 20)
    assert largest_error(torch.tensor(x).to(dtype), train, labels, 0.01) < 1e-4


@pytest.mark.parametrize("steps", [1, 4])
def test_float64_finishes_what_float32_left(steps, monkeypatch):
    monkeypatch.setattr(solver, "FLOAT32_STEPS", steps)
    assert largest_error(*problems(150, 100), 1) < 1e-4


def test_identical_rows_give_no_verdict():
    _, train, labels = problems(100, 5)
    weight, bias = LogisticSolver(torch.full((100, 5), 3.3)).fit(train, labels, penalty=0.01)
    assert not weight.any() and not bias.any()


def test_leaves_its_input_and_the_global_generator_alone():
    x, train, labels = problems(100, 5)
    features, state = torch.tensor(x).double(), torch.get_rng_state()
    LogisticSolver(features).fit(train, labels, penalty=1)
    assert np.array_equal(features, x) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_is_refused(value):
    features = torch.ones(20, 3)
    features[7, 1] = value
    with pytest.raises(AnchorlensError, match="NaN or infinite"):
        LogisticSolver(features)
    with pytest.raises(AnchorlensError, match="NaN or infinite"):
        logits(features, torch.zeros(2, 3), torch.zeros(2))


def test_bad_problems_and_non_convergence_are_refused(monkeypatch):
    x, train, labels = problems(100, 20)
    fit = LogisticSolver(torch.tensor(x)).fit
    for penalty in (0, -1, np.nan, np.inf):
        with pytest.raises(AnchorlensError, match="positive number"):
            fit(train, labels, penalty=penalty)
    with pytest.raises(AnchorlensError, match="both classes"):
        fit(labels, labels, penalty=1)
    monkeypatch.setattr(solver, "FLOAT32_STEPS", 1)
    monkeypatch.setattr(solver, "MAX_NEWTON_STEPS", 1)
    with pytest.raises(AnchorlensError, match="did not converge"):
        fit(train, labels, penalty=100)

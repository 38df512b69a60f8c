"""The kinds of probe. Each fits many training sets on one matrix, and gives weights for the raw activations.

The mass-mean probe is from Marks and Tegmark, "The Geometry of Truth" (arXiv:2310.06824).
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.base import clone
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.settings import PROBES, Classifier, Settings
from anchorlens.probes.rebuild import rebuild
from anchorlens.probes.solver import ROUNDING, LogisticSolver, float64_device

Matrix = Float[np.ndarray, "row feature"]
Masks = Bool[np.ndarray, "problem row"]
Fitted = tuple[Float[Tensor, "problem feature"], Float[Tensor, " problem"]]
Fitter = Callable[..., Fitted]  # (train, labels, penalty=C) -> weights and biases, in float64 on the CPU


def fitter(
    settings: Settings, features: Float[Tensor, "row feature"], device: str | torch.device = "cpu"
) -> Fitter:
    if settings.probe == "logistic":
        return LogisticSolver(features, device=device).fit
    if settings.probe == "mass_mean":
        return partial(_mass_mean, features.to(float64_device(device)).double())
    return partial(_classifiers, _estimator(settings), features.cpu().double().numpy())


def check_probe(settings: Settings) -> None:
    """Refuse a classifier that cannot serve, before any model runs."""
    if settings.probe not in PROBES:
        estimator = _estimator(settings)
        x = np.random.default_rng(0).normal(size=(200, 64))
        # Not being able to fit is no fault yet: it may need other sizes than these.
        with warnings.catch_warnings(action="ignore"), suppress(_FitFailed):
            _fit_classifier(estimator, x, x[:, 0] + x[:, 1] > 0)


def _mass_mean(x: Float[Tensor, "row feature"], train: Masks, labels: Masks, **_: float) -> Fitted:
    """The direction is the difference of the class means, and the verdict changes half way between them.

    The scale makes the logit that of two equally likely normal classes along this direction.
    """
    sides = [torch.from_numpy(train & side).to(x) for side in (labels, ~labels)]
    shares = [side / side.sum(dim=1, keepdim=True) for side in sides]
    right, wrong = (share @ x for share in shares)
    # Equal activations from different batches differ by rounding, which the scale would blow up.
    rounding = ROUNDING * wrong.abs().median(dim=1, keepdim=True).values
    direction = torch.where((right - wrong).abs() > rounding, right - wrong, 0)
    along = direction @ x.T
    gap = direction.square().sum(dim=1, keepdim=True)

    def variance_within(share: Float[Tensor, "problem row"]) -> Float[Tensor, " problem"]:
        centre = (share * along).sum(1, keepdim=True)
        return (share * (along - centre) ** 2).sum(1)

    variance = (variance_within(shares[0]) + variance_within(shares[1])) / 2
    weight = (direction * gap / (variance[:, None] + rounding**2 * gap)).nan_to_num(0)
    bias = -(weight * (right + wrong) / 2).sum(dim=1)
    return weight.cpu(), bias.cpu()


class _FitFailed(AnchorlensError):
    """The classifier cannot be fitted on these rows."""


def _classifiers(estimator: Any, x: Matrix, train: Masks, labels: Masks, **_: float) -> Fitted:
    fitted = [
        _fit_classifier(estimator, x[rows], row_labels[rows])
        for rows, row_labels in zip(train, labels, strict=True)
    ]
    weights = np.stack(fitted)
    return torch.tensor(weights[:, :-1]), torch.tensor(weights[:, -1])


def _fit_classifier(
    estimator: Any, x: Matrix, labels: Bool[np.ndarray, " row"]
) -> Float[np.ndarray, " feature_and_bias"]:
    """The weights, then the bias. They are read off the decision function, so any scaling is folded in."""
    mean = x.mean(axis=0)
    std = x.std(axis=0)
    varies = std > ROUNDING * np.median(np.abs(mean))
    x = np.where(varies, x, mean)
    step = np.where(varies, std, 0)
    if not varies.any():
        return np.zeros(len(mean) + 1)
    try:
        decide = clone(estimator).fit(x, labels.astype(int)).decision_function
        centre = decide(mean[None])[0]
        weight = (decide(mean + np.diag(step)) - centre) / np.where(varies, std, np.inf)
    except (ValueError, TypeError, ArithmeticError) as error:
        # scikit-learn's error for a bad parameter is a TypeError, and no other rows would mend that.
        kind = AnchorlensError if isinstance(error, TypeError) else _FitFailed
        raise kind(f"The probe cannot be fitted on {len(x)} examples: {error}") from error
    scores = decide(x)
    if not np.allclose((x - mean) @ weight + centre, scores, atol=1e-4 * (1 + np.abs(scores).max())):
        raise AnchorlensError("The probe must be linear, and this classifier's decision_function is not.")
    return np.append(weight, centre - weight @ mean)


def _estimator(settings: Settings) -> Any:
    """The classifier, seeded. It gets standardised activations, unless it is a pipeline that sees to that itself."""
    given: Any = settings.probe
    estimator = given.estimator if isinstance(given, Classifier) else rebuild(given)
    if not hasattr(estimator, "decision_function"):
        raise AnchorlensError(
            "probe must be 'logistic', 'mass_mean' or a linear scikit-learn classifier with a decision_function, "
            f"not {settings.probe!r}. A run folder keeps only a classifier's repr, which cannot hold a class of your "
            "own, a function or a long list: to fit it again, open the folder with the call of run that made it."
        )
    estimator = clone(estimator)
    model = estimator if isinstance(estimator, Pipeline) else make_pipeline(StandardScaler(), estimator)
    unseeded = [
        name for name, value in model.get_params().items() if name.endswith("random_state") and value is None
    ]
    return model.set_params(**dict.fromkeys(unseeded, settings.probe_seed))

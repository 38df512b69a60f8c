"""Platt scaling: logistic regression on a few features. Like a probe, it is kept as weights and then a bias."""

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression

from anchorlens.probes.crossfit import CrossProbe, Mask, ProbeWeights

Scores = Float[np.ndarray, " row"]
Features = Float[np.ndarray, "row feature"]
Weights = dict[str, np.ndarray]  # all that a fitted detector needs to score new rows


def fit_platt(features: Features, labels: Mask, train: Mask) -> ProbeWeights:
    """Logistic regression with the classes at their true rates, so that it gives probabilities.

    Rows with NaN are left out, and with one class it is a constant.
    """
    used = train & np.isfinite(features).all(axis=1)
    known = features[used]
    truth = labels[used]
    if truth.all() or not truth.any():
        return np.append(np.zeros(features.shape[1]), smoothed_log_odds(truth))
    mean = known.mean(axis=0)
    std = known.std(axis=0)
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-9)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    model.fit((known - mean) * scale, truth)
    weight = model.coef_[0] * scale
    return np.append(weight, model.intercept_[0] - weight @ mean)


def apply_platt(weights: ProbeWeights, features: Features) -> Scores:
    """Each row's logit."""
    return features @ weights[:-1] + weights[-1]


def calibrated(probe: CrossProbe, scores: Scores, among: Mask | bool = True) -> CrossProbe:
    """The probe with Platt scaling folded in, fitted on its held-out `scores` for its training rows `among`."""
    slope, shift = fit_platt(scores[:, None], probe.split.labels, probe.split.train & among)
    weights = slope * probe.weights
    weights[:, -1] += shift
    return CrossProbe(probe.split, weights)


def smoothed_log_odds(labels: Mask) -> float:
    return float(np.log((labels.sum() + 0.5) / ((~labels).sum() + 0.5)))

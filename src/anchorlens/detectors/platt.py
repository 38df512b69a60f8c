"""Calibrated heads: logistic regressions on a few numbers, kept as lines like the probes."""

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression

from anchorlens.probes.crossfit import CrossProbe, Mask, ProbeWeights

Scores = Float[np.ndarray, " row"]
Features = Float[np.ndarray, "row feature"]
Weights = dict[str, np.ndarray]  # all that a fitted detector needs to score new rows


def fit_head(features: Features, labels: Mask, train: Mask) -> ProbeWeights:
    """Logistic regression with the classes at their true rates, so that it gives probabilities.

    On one feature this is Platt scaling. Rows with NaN are left out, and with one class it is a constant.
    """
    used = train & np.isfinite(features).all(axis=1)
    known, truth = features[used], labels[used]
    if truth.all() or not truth.any():
        return np.append(np.zeros(features.shape[1]), smoothed_log_odds(truth))
    mean, std = known.mean(axis=0), known.std(axis=0)
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-9)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    weight = model.fit((known - mean) * scale, truth).coef_[0] * scale
    return np.append(weight, model.intercept_[0] - weight @ mean)


def apply_head(line: ProbeWeights, features: Features) -> Scores:
    return features @ line[:-1] + line[-1]


def calibrated(probe: CrossProbe, scores: Scores, among: Mask | bool = True) -> CrossProbe:
    """The probe with Platt scaling folded in, fitted on its held-out `scores` for its training rows `among`."""
    slope, shift = fit_head(scores[:, None], probe.split.labels, probe.split.train & among)
    lines = slope * probe.weights
    lines[:, -1] += shift
    return CrossProbe(probe.split, lines)


def smoothed_log_odds(labels: Mask) -> float:
    return float(np.log((labels.sum() + 0.5) / ((~labels).sum() + 0.5)))

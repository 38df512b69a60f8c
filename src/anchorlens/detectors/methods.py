"""The detectors by name. Each makes a few features, and a head turns them into a calibrated P(right)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from scipy.special import expit

from anchorlens.detectors import baselines, combined, reweighting
from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features, Scores, Weights, apply_head, fit_head
from anchorlens.detectors.mixture import Mixture
from anchorlens.detectors.training import Fit, Training, read_lines
from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.settings import Settings


@dataclass(frozen=True)
class Method:
    """How to fit a detector, and how to make the same features for new rows."""

    fit: Callable[[Training], list[Fit]]
    features: Callable[[Weights, Evidence], Features]
    passes: int = 1  # over an example, counting the one that gives the answer
    runs_model: bool = False  # needs a pass that a run does not make
    uses_spans: bool = False


def _untrained(features: Callable[[Evidence], Features], passes: int = 1, runs_model: bool = False) -> Method:
    return Method(
        lambda training: [Fit({}, features(training.evidence))] * len(training.splits),
        lambda _, evidence: features(evidence),
        passes,
        runs_model,
    )


def _mixture(mixture: Mixture) -> Method:
    return Method(mixture.fit, mixture.features)


METHODS = {
    "mean_probability": _untrained(partial(baselines.column, "mean_logprob")),
    "min_probability": _untrained(partial(baselines.column, "min_logprob")),
    "entropy": _untrained(partial(baselines.column, "entropy")),
    "length": _untrained(baselines.lengths),
    "p_true": _untrained(baselines.p_true, passes=2, runs_model=True),
    "probe": Method(
        lambda training: [Fit({}, basis.logit[:, None]) for basis in training.bases],
        lambda weights, evidence: read_lines(weights, evidence, "probe"),
    ),
    "mixture": _mixture(Mixture()),
    "mixture_random_gate": _mixture(Mixture(gate="random")),
    "mixture_unsplit": _mixture(Mixture(split_experts=False)),
    "mixture_confidence_gate": _mixture(Mixture(gate="confidence")),
    "reweighting": Method(reweighting.fit, reweighting.features, passes=2, runs_model=True, uses_spans=True),
    "combined": Method(combined.fit, combined.features, passes=2, uses_spans=True),
}


def obstacle(name: str, settings: Settings) -> str | None:
    """Why a run with these settings cannot have the detector, or None."""
    if name == "reweighting" and settings.position == "before_answer":
        return (
            "reweighting changes only the answer's tokens, and this run's probe reads the token before them."
        )
    return None


def check_method(name: str, settings: Settings) -> None:
    check_choice("detector", name, METHODS)
    if reason := obstacle(name, settings):
        raise AnchorlensError(reason)


def train(name: str, training: Training) -> list[tuple[Weights, Scores]]:
    """Each split's detector and its P(right), which is held out for rows outside the training set."""
    method, trained = METHODS[name], []
    for basis, fit in zip(training.bases, method.fit(training), strict=True):
        head = fit_head(fit.features, training.correct, basis.split.train)
        trained.append((basis.weights | fit.weights | {"head": head}, expit(apply_head(head, fit.features))))
    return trained


def predict(name: str, weights: Weights, evidence: Evidence) -> Scores:
    """P(right) for new rows."""
    return expit(apply_head(weights["head"], METHODS[name].features(weights, evidence)))

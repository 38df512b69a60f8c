"""The detectors by name, and how any of them is trained and used."""

import pkgutil
from importlib import import_module

from scipy.special import expit

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import Settings
from anchorlens.detectors import methods
from anchorlens.detectors.platt import Scores, Weights, apply_head, fit_head
from anchorlens.detectors.training import Fit, Method, Training
from anchorlens.pipeline.example_set import ExampleSet

_LISTED_FIRST = ("baselines", "probe", "mixture", "reweighting", "combined")


def find_methods() -> dict[str, Method]:
    files = dict.fromkeys([*_LISTED_FIRST, *(found.name for found in pkgutil.iter_modules(methods.__path__))])
    return {
        name: one
        for file in files
        for name, one in import_module(f"{methods.__name__}.{file}").METHODS.items()
    }


METHODS = find_methods()


def obstacle(name: str, settings: Settings) -> str | None:
    """Why a run with these settings cannot have the detector, or None."""
    if METHODS[name].edits_answer and settings.position == "before_answer":
        return f"{name} changes only the answer's tokens, and this run's probe reads the token before them."
    return None


def check_method(name: str, settings: Settings) -> None:
    check_choice("detector", name, METHODS)
    if reason := obstacle(name, settings):
        raise AnchorlensError(reason)


def train(name: str, training: Training) -> list[tuple[Weights, Scores]]:
    """Each split's detector and its P(right), which is held out for rows outside the training set."""
    method, trained = METHODS[name], []
    untrained = [] if method.fit else [Fit({}, method.features({}, training.examples))]
    fits = method.fit(training) if method.fit else untrained * len(training.splits)
    for plain, fit in zip(training.plains, fits, strict=True):
        head = fit_head(fit.features, training.correct, plain.split.train)
        trained.append((plain.weights | fit.weights | {"head": head}, expit(apply_head(head, fit.features))))
    return trained


def predict(name: str, weights: Weights, examples: ExampleSet) -> Scores:
    """P(right) for new rows."""
    return expit(apply_head(weights["head"], METHODS[name].features(weights, examples)))

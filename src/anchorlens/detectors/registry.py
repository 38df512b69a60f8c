"""The detectors by name, and how any of them is trained and used."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module

from scipy.special import expit

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import Settings
from anchorlens.detectors import methods
from anchorlens.detectors.platt import Scores, Weights, apply_platt, fit_platt
from anchorlens.detectors.training import Fit, Method, Training
from anchorlens.pipeline.example_set import ExampleSet

_LISTED_FIRST = ("baselines", "probe", "mixture", "reweighting", "combined")


def find_methods() -> dict[str, Method]:
    on_disk = [module.name for module in pkgutil.iter_modules(methods.__path__)]
    by_name: dict[str, Method] = {}
    for file in dict.fromkeys([*_LISTED_FIRST, *on_disk]):
        by_name |= import_module(f"{methods.__name__}.{file}").METHODS
    return by_name


METHODS = find_methods()


def definitions(names: Iterable[str]) -> list[str]:
    """A line on each of these detectors. A folder may hold one that this installation lacks."""
    known = [name for name in dict.fromkeys(names) if name in METHODS]
    return [f"{name}: {METHODS[name].meaning}." for name in known if METHODS[name].meaning]


def obstacle(name: str, settings: Settings, kind: str | None = None) -> str | None:
    """Why a run with these settings, and with this kind of example, cannot have the detector, or None."""
    if METHODS[name].answers_again and kind:
        return f"{name} compares short answers to a question, and this run has {kind}s."
    if METHODS[name].edits_answer and settings.position == "before_answer":
        return f"{name} changes only the answer's tokens, and this run's probe reads the token before them."
    return None


def check_method(name: str, settings: Settings, kind: str | None = None) -> None:
    check_choice("detector", name, METHODS)
    if reason := obstacle(name, settings, kind):
        raise AnchorlensError(reason)


def train(name: str, training: Training) -> list[tuple[Weights, Scores]]:
    """Each split's detector and its P(right), which is held out for rows outside the training set."""
    method = METHODS[name]
    if method.fit:
        fits = method.fit(training)
    else:
        fits = [Fit({}, method.features({}, training.examples))] * len(training.splits)
    trained = []
    for plain, fit in zip(training.plains, fits, strict=True):
        platt = fit_platt(fit.features, training.correct, plain.split.train)
        weights = plain.weights | fit.weights | {"head": platt}  # saved detectors have it under this key
        trained.append((weights, expit(apply_platt(platt, fit.features))))
    return trained


def predict(name: str, weights: Weights, examples: ExampleSet) -> Scores:
    """P(right) for new rows."""
    features = METHODS[name].features(weights, examples)
    return expit(apply_platt(weights["head"], features))

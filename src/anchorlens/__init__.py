"""Shows where a language model's sense of being right comes from: the question or the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchorlens import hooks
    from anchorlens.calibration import calibrate
    from anchorlens.detectors.fitted import Detector, load_detector
    from anchorlens.entry import load, plot_accuracy, plot_delta_p, plot_patch, plot_sources, run
    from anchorlens.errors import AnchorlensError
    from anchorlens.interventions import Knockout, Patch, Swap
    from anchorlens.labels import label
    from anchorlens.models.checks import check_model
    from anchorlens.models.loading import load_model
    from anchorlens.patching.circuit import Circuit
    from anchorlens.results import Experiment
    from anchorlens.settings import Settings
    from anchorlens.study import Probe, Study
    from anchorlens.text.grading import grade
    from anchorlens.text.positions import find_positions
    from anchorlens.tracing import Trace, trace

__version__ = "0.2.0"

__all__ = [
    "AnchorlensError",
    "Circuit",
    "Detector",
    "Experiment",
    "Knockout",
    "Patch",
    "Probe",
    "Settings",
    "Study",
    "Swap",
    "Trace",
    "calibrate",
    "check_model",
    "find_positions",
    "grade",
    "hooks",
    "label",
    "load",
    "load_detector",
    "load_model",
    "plot_accuracy",
    "plot_delta_p",
    "plot_patch",
    "plot_sources",
    "run",
    "trace",
]

# Imported on first use: torch and TransformerLens take seconds, and `anchorlens --help` must not.
_HOMES = {
    "calibration": ("calibrate",),
    "detectors.fitted": ("Detector", "load_detector"),
    "entry": ("load", "plot_accuracy", "plot_delta_p", "plot_patch", "plot_sources", "run"),
    "errors": ("AnchorlensError",),
    "interventions": ("Knockout", "Patch", "Swap"),
    "labels": ("label",),
    "models.checks": ("check_model",),
    "models.loading": ("load_model",),
    "patching.circuit": ("Circuit",),
    "results": ("Experiment",),
    "settings": ("Settings",),
    "study": ("Probe", "Study"),
    "text.grading": ("grade",),
    "text.positions": ("find_positions",),
    "tracing": ("Trace", "trace"),
}


def __getattr__(name: str) -> Any:
    if name == "hooks":
        return import_module("anchorlens.hooks")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"anchorlens.{home}"), name)
    raise AttributeError(f"module 'anchorlens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

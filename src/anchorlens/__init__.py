"""Shows where a language model's sense of being right comes from: the question or the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchorlens import hooks
    from anchorlens.api.calibration import calibrate
    from anchorlens.api.comparison import Comparison, compare
    from anchorlens.api.entry import load, plot_accuracy, plot_delta_p, plot_patch, plot_sources, run
    from anchorlens.api.example import load_example
    from anchorlens.api.labels import label
    from anchorlens.api.study import Probe, Study
    from anchorlens.api.tracing import Trace, trace
    from anchorlens.core.errors import AnchorlensError
    from anchorlens.core.results import Experiment
    from anchorlens.core.settings import Settings
    from anchorlens.detectors.fitted import Detector, load_detector
    from anchorlens.detectors.highlights import Highlights
    from anchorlens.models.checks import check_model
    from anchorlens.models.loading import load_model
    from anchorlens.patching.circuit import Circuit
    from anchorlens.pipeline.interventions import Knockout, Patch, Swap
    from anchorlens.pipeline.steering import Steer
    from anchorlens.text.grading import grade
    from anchorlens.text.positions import find_positions

__version__ = "0.2.0"

__all__ = [
    "AnchorlensError",
    "Circuit",
    "Comparison",
    "Detector",
    "Experiment",
    "Highlights",
    "Knockout",
    "Patch",
    "Probe",
    "Settings",
    "Steer",
    "Study",
    "Swap",
    "Trace",
    "calibrate",
    "check_model",
    "compare",
    "find_positions",
    "grade",
    "hooks",
    "label",
    "load",
    "load_detector",
    "load_example",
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
    "api.calibration": ("calibrate",),
    "api.comparison": ("Comparison", "compare"),
    "detectors.fitted": ("Detector", "load_detector"),
    "detectors.highlights": ("Highlights",),
    "api.entry": ("load", "plot_accuracy", "plot_delta_p", "plot_patch", "plot_sources", "run"),
    "api.example": ("load_example",),
    "core.errors": ("AnchorlensError",),
    "pipeline.interventions": ("Knockout", "Patch", "Swap"),
    "pipeline.steering": ("Steer",),
    "api.labels": ("label",),
    "models.checks": ("check_model",),
    "models.loading": ("load_model",),
    "patching.circuit": ("Circuit",),
    "core.results": ("Experiment",),
    "core.settings": ("Settings",),
    "api.study": ("Probe", "Study"),
    "text.grading": ("grade",),
    "text.positions": ("find_positions",),
    "api.tracing": ("Trace", "trace"),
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

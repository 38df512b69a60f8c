"""Cross-fitted logistic probes for every layer."""

from anchorlens.probes.crossfit import FittedSet, apply, fit_set
from anchorlens.probes.folds import NoProbe, assign_groups

__all__ = ["FittedSet", "NoProbe", "apply", "assign_groups", "fit_set"]

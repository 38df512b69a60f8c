"""Linear probes: the ways to fit one, and the cross-fitting that all of them go through."""

from anchorlens.probes.fitters import check_probe
from anchorlens.probes.folds import NoProbe, assign_groups
from anchorlens.probes.layers import FittedSet, Probes, fit_set, plan_folds

__all__ = ["FittedSet", "NoProbe", "Probes", "assign_groups", "check_probe", "fit_set", "plan_folds"]

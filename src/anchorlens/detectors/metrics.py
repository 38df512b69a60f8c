"""The table that compares detectors, from their out-of-fold scores."""

import numpy as np
import pandas as pd

from anchorlens.detectors.platt import Scores
from anchorlens.detectors.registry import METHODS
from anchorlens.probes.crossfit import Mask
from anchorlens.stats.baselines import relations
from anchorlens.stats.intervals import Bootstrap, auc_within
from anchorlens.stats.tables import build, to_wide, usable

REFERENCE = "probe"
TABLE_COLUMNS = (
    {"dataset": str, "detector": str, "n": "int64"}
    | dict.fromkeys(("auc", "auc_low", "auc_high", "auc_within_relation", "ece"), float)
    | {"passes": "int64"}
    | dict.fromkeys(("gain", "gain_low", "gain_high"), float)
)
_BINS = 10


def detector_table(dataset: str, rows: pd.DataFrame, scores: dict[str, Scores]) -> pd.DataFrame:
    """One row for each detector in `scores`, which holds the reference too. NaN scores are left out."""
    correct = rows["correct"].to_numpy(dtype=bool)
    relation = relations(rows)
    bootstrap = Bootstrap(rows["group"])
    blocks = []
    for name, p in scores.items():
        auc = bootstrap.auc(correct, p).interval()
        gain = bootstrap.auc_gain(correct, p, scores[REFERENCE]).interval().scaled(100)
        blocks.append(
            {
                "dataset": dataset,
                "detector": name,
                "n": int(np.isfinite(p).sum()),
                "auc": auc.value,
                "auc_low": auc.low,
                "auc_high": auc.high,
                "auc_within_relation": np.nan if relation is None else auc_within(correct, p, relation),
                "ece": calibration_error(correct, p),
                "passes": METHODS[name].passes,
                "gain": gain.value,
                "gain_low": gain.low,
                "gain_high": gain.high,
            }
        )
    return build(blocks, TABLE_COLUMNS)


def table_from_detections(detections: pd.DataFrame, examples: pd.DataFrame) -> pd.DataFrame:
    """The same table for all sets, from the stored scores."""
    tables = []
    for dataset, set_detections in detections.groupby("dataset", sort=False):
        rows = usable(examples, str(dataset))
        wide = to_wide(set_detections, "score", rows["id"], "detector")
        scores = {name: wide[name].to_numpy(float) for name in set_detections["detector"].unique()}
        tables.append(detector_table(str(dataset), rows, scores))
    return pd.concat(tables, ignore_index=True)


def calibration_error(correct: Mask, p: Scores) -> float:
    """The mean gap between P(right) and the share that is right, over ten bins of equal width."""
    known = np.isfinite(p)
    if not known.any():
        return np.nan
    bins = np.minimum((p[known] * _BINS).astype(int), _BINS - 1)
    gaps = np.bincount(bins, weights=p[known] - correct[known])
    return float(np.abs(gaps).sum() / known.sum())

"""The means of a causal trace, by layer and token role."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.stats.estimates import ratio
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.tables import CAUSAL_COLUMNS, build, split_by

SCORES, MEANS = "causal_scores", "causal_trace"
ROLES = {
    "subject_first": "First subject token",
    "subject_middle": "Middle subject tokens",
    "subject_last": "Last subject token",
    "next": "Next token",
    "further": "Further tokens",
    "last": "Last token",
}
KEYS = ("dataset", "site", "readout", "read_layer", "window", "noise")


def causal_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Each role's mean is over the examples that have such a token."""
    traces = split_by(scores[scores["skipped"].isna()], (*KEYS, "draws"))
    return build((key | one for key, rows in traces for one in _role_means(rows)), CAUSAL_COLUMNS)


def _role_means(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    examples, layers = rows.drop_duplicates("id"), np.unique(rows["layer"].to_numpy(int))
    bootstrap, beside = Bootstrap(examples["group"]), examples[["clean", "corrupted"]].mean().to_dict()
    for role in ROLES:
        own = rows[rows["role"] == role].pivot(index="id", columns="layer", values="effect")
        effects = own.reindex(index=examples["id"], columns=layers).to_numpy(float)
        found = bootstrap.mean(effects).interval()
        effect = ratio(np.nansum(effects, axis=0), found.n)  # also where too few examples give no interval
        yield beside | {
            "role": role,
            "layer": layers,
            "effect": effect,
            "low": found.low,
            "high": found.high,
            "n": found.n,
        }

"""New answers as numbers, from a table with a row per example and sample."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from anchorlens.stats.estimates import Interval
from anchorlens.stats.grid import numbers
from anchorlens.stats.intervals import Bootstrap

SHARES = ("changed", "right", "wrong", "refused", "empty")  # in percent
PROBABILITIES = ("confidence", "p_right")  # from 0 to 1, over the responses that give an answer


def by_example(answers: pd.DataFrame, ids: pd.Index) -> pd.DataFrame:
    """Each measure's mean over an example's samples. It is NaN for one that was not answered, or cannot be graded."""
    answers = answers[answers["response"].notna()]
    is_graded = answers["correct"].notna().to_numpy()
    columns = {name: numbers(answers, name) for name in ("changed", *PROBABILITIES)}
    for outcome in ("refused", "empty"):
        columns[outcome] = answers["outcome"].isin([outcome]).to_numpy(float)
    for outcome in ("right", "wrong"):
        columns[outcome] = np.where(is_graded, answers["outcome"].isin([outcome]), np.nan)
    return pd.DataFrame(columns).groupby(answers["id"].to_numpy()).mean().reindex(ids)


def mean_outcomes(bootstrap: Bootstrap, means: pd.DataFrame) -> Iterator[tuple[str, Interval]]:
    """Each measure of `by_example`, over all examples."""
    for measure in (*SHARES, *PROBABILITIES):
        interval = bootstrap.rate(means[measure].to_numpy()).interval()
        yield measure, interval.scaled(100) if measure in SHARES else interval

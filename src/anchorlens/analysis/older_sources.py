"""The sources of a run from an earlier release, corrected for the donors' scores with no pass of the model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from anchorlens.analysis.mixed_inputs import repeats_question
from anchorlens.analysis.sources import BY_LAYER, LATER, SCORES
from anchorlens.core.results import Results
from anchorlens.stats.tables import usable

_SMALLEST_P = 1e-15  # a probability that was rounded to 0 or 1 has no logit


def with_older_sources_corrected(results: Results) -> Results:
    """Adds the columns that older rows lack, from the stored tables. The shares made without them are dropped."""
    scores = results.extras.get(SCORES)
    if scores is None:
        is_older = any(
            "cut" not in results.extras[name] for name in results.extras.keys() & {BY_LAYER, LATER}
        )
    else:
        is_older = "cut" not in scores or scores["cut"].isna().any()
    if not is_older:
        return results
    extras = {name: table for name, table in results.extras.items() if name not in (BY_LAYER, LATER)}
    if scores is not None:
        extras[SCORES] = _completed(scores, results)
    return replace(results, extras=extras)


def _completed(scores: pd.DataFrame, results: Results) -> pd.DataFrame:
    scores = scores.reindex(columns=list(dict.fromkeys([*scores, "z_donor", "cut", "crosses_cut"])))
    # A donor outside the sample has no row of logits, but its P(right) is stored.
    donors = pd.MultiIndex.from_frame(scores[["dataset", "donor", "layer"]])
    z_clean = scores.set_index(["dataset", "id", "layer"])["z_clean"].reindex(donors)
    p_clean = results.scores.set_index(["dataset", "id", "layer"])["p_clean"].reindex(donors)
    z_donor = np.where(z_clean.isna(), logit(p_clean.clip(_SMALLEST_P, 1 - _SMALLEST_P)), z_clean)
    rows = usable(results.examples).to_dict("records")
    restating = [(row["dataset"], row["id"]) for row in rows if _restates_before_answer(row)]
    restates = pd.MultiIndex.from_frame(scores[["dataset", "id"]]).isin(restating) & scores["skipped"].isna()
    is_older = scores["cut"].isna()
    return scores.assign(
        z_donor=np.where(is_older, z_donor, scores["z_donor"]),
        cut=np.where(is_older, "response", scores["cut"]),
        crosses_cut=np.where(is_older, restates, scores["crosses_cut"]).astype(bool),
    ).astype({"cut": str})


def _restates_before_answer(row: dict[Any, Any]) -> bool:
    lead_in = row["response"].partition(row["answer"])[0] if row["answer"] else ""
    has_subject = isinstance(row.get("restated_positions"), list) and row["restated_positions"]
    return bool(has_subject) or repeats_question(lead_in, row["question"])

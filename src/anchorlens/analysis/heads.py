"""The checks on a circuit: what its top heads do on held-out examples, and whether its effects can be believed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from anchorlens.analysis.sweeps import EVERY_QUERY
from anchorlens.stats.estimates import quotient, ratio
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.tables import HEAD_CURVE_COLUMNS, build, split_by

# The names of the tables: by head, by example, and by the number of heads that are knocked out together.
HEADS, SCORES, CURVES = "heads", "head_scores", "head_curves"
CIRCUIT = ("span", "queries", "readout", "read_layer")
KEYS = ("dataset", *CIRCUIT)
MOST_SHORTFALL = 0.05
LEAST_AGREEMENT = 0.9
_ROUNDING = 1e-4  # of a logit or a log-probability


def ranking(effects: Float[np.ndarray, " head"]) -> Int[np.ndarray, " head"]:
    """The heads that push furthest in the direction of their sum come first."""
    return np.argsort(-effects if effects.sum() > 0 else effects, kind="stable")


def top_heads(heads: pd.DataFrame, k: int) -> list[tuple[int, int]]:
    """The first `k` (layer, head) pairs of one map's rows."""
    first = heads.iloc[ranking(heads["effect"].to_numpy())[:k]]
    return list(zip(first["layer"].tolist(), first["head"].tolist(), strict=True))


def head_curves(scores: pd.DataFrame) -> pd.DataFrame:
    """The share of the full knockout's effect that k heads give, where that effect is clearly not 0."""

    def shares(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
        examples = rows.drop_duplicates("id")
        bootstrap, sign = Bootstrap(examples["group"]), np.sign(examples["full"].mean())
        for heads in ("top", "random"):
            by_k = rows.pivot(index="id", columns="k", values=heads).loc[examples["id"]]
            full = np.broadcast_to(examples[["full"]].to_numpy(), by_k.shape)
            found = quotient(bootstrap.mean(sign * by_k.to_numpy()), bootstrap.mean(sign * full))
            share = {"share": found.value, "low": found.low, "high": found.high, "n": found.n}
            yield share | {"heads": heads, "k": by_k.columns.to_numpy(int)}

    maps = split_by(scores[scores["skipped"].isna()], (*KEYS, "verdict"))
    return build((key | one for key, rows in maps for one in shares(rows)), HEAD_CURVE_COLUMNS)


def head_checks(heads: pd.DataFrame) -> pd.DataFrame:
    """One row per map. `agreement` is the cosine between the effects and the exact knockouts, where both are known."""
    found = []
    for key, rows in split_by(heads, (*KEYS, "verdict")):
        effect, exact = rows.dropna(subset="exact")[["effect", "exact"]].to_numpy().T
        agreement = float(ratio(effect @ exact, np.sqrt((effect @ effect) * (exact @ exact))))
        found.append(
            key
            | {name: rows[name].iloc[0] for name in ("n", "steps", "full")}
            | {"total": rows["effect"].sum(), "checked": len(exact), "agreement": agreement}
            | {"has_intervals": rows["low"].notna().any()}
        )
    return pd.DataFrame(found)


def about_heads(heads: pd.DataFrame) -> Iterator[str]:
    """A sentence for each check that a map fails."""
    for row in head_checks(heads).to_dict("records"):
        verdict = f", “{row['verdict']}” verdicts" * (row["verdict"] != "all")
        name = f"{row['dataset']}{verdict}, heads that carry {circuit_words(row)}"
        if abs(row["total"] - row["full"]) > max(MOST_SHORTFALL * abs(row["full"]), _ROUNDING):
            yield (
                f"{name}: the effects do not add up. Their sum is {row['total']:.3g}, and the full knockout "
                f"gives {row['full']:.3g}."
            )
        if row["agreement"] < LEAST_AGREEMENT:
            yield (
                f"{name}: the effects disagree with the exact knockouts of {row['checked']} heads (cosine "
                f"{row['agreement']:.2f}). The heads may stand in for each other. exact=True checks them all."
            )
        if not row["has_intervals"]:
            yield f"{name}: n = {row['n']} is too few for intervals or a held-out check."


def span_words(spans: str) -> str:
    """A table's span, such as "subject+last_prompt_token", in words."""
    wording = {"random": "random tokens", "restated": "restated subject"}
    return " and ".join(wording.get(name, name.replace("_", " ")) for name in spans.split("+"))


def circuit_words(key: Any) -> str:
    """As in "the subject to the probe at layer 12"."""
    through = "" if key["queries"] == EVERY_QUERY else f" through the {span_words(key['queries'])}"
    end = (
        f"the probe at layer {key['read_layer']}" if key["readout"] == "probe" else "the answer's probability"
    )
    return f"the {span_words(key['span'])}{through} to {end}"

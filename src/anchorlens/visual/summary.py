"""A run at a glance: its findings and its data sets, for a notebook cell and the top of the report."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from anchorlens.analysis.findings import Claim
from anchorlens.results import Results
from anchorlens.visual.html import Html, render


def study_summary(results: Results, *, warnings: Iterable[str] = (), claims: Iterable[Claim] = ()) -> str:
    """Compact HTML that takes its text and background colours from the notebook's theme."""
    return str(Html(render("summary.html", **summary_values(results, warnings, claims))))


def summary_values(results: Results, warnings: Iterable[str], claims: Iterable[Claim]) -> dict[str, Any]:
    """What the templates' overview and findings show."""
    sets = results.record["datasets"]
    return {
        "model": results.record["model"]["name"],
        "warnings": list(warnings),
        "overview": results.overview.to_dict("records"),
        "no_probe": {name: about["no_probe"] for name, about in sets.items() if about.get("no_probe")},
        **_findings_by_claim(results.findings, {claim.name: claim.statement for claim in claims}),
    }


def _findings_by_claim(findings: pd.DataFrame, statements: dict[str, str]) -> dict[str, Any]:
    """A row for each claim and a column for each set. What a set adds to the statement goes to its cell."""
    rows = findings.to_dict("records")
    claims: dict[str, dict[str, Any]] = {}
    for row in rows:
        statement = statements.get(row["claim"], row["statement"])
        aside = row["statement"].removeprefix(statement.removesuffix(".")).strip(" ().")
        claims.setdefault(statement, {})[row["dataset"]] = {**row, "aside": aside}
    return {"claims": claims, "claim_sets": list(dict.fromkeys(row["dataset"] for row in rows))}

"""A run at a glance: its findings and its data sets, for a notebook cell and the top of the report."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from anchorlens.results import Results
from anchorlens.visual.html import Html, render


def study_summary(results: Results, *, warnings: Iterable[str] = ()) -> str:
    """Compact HTML that takes its text and background colours from the notebook's theme."""
    return str(Html(render("summary.html", **summary_values(results, warnings))))


def summary_values(results: Results, warnings: Iterable[str]) -> dict[str, Any]:
    """What the templates' overview and findings show."""
    sets = results.record["datasets"]
    return {
        "model": results.record["model"]["name"],
        "warnings": list(warnings),
        "overview": results.overview.to_dict("records"),
        "no_probe": {name: about["no_probe"] for name, about in sets.items() if about.get("no_probe")},
        **_findings_by_claim(results.findings),
    }


def _findings_by_claim(findings: pd.DataFrame) -> dict[str, Any]:
    """A row for each claim and a column for each set. A closing remark in brackets goes to its set's cell."""
    rows = findings.to_dict("records")
    claims: dict[str, dict[str, Any]] = {}
    for row in rows:
        parts = re.fullmatch(r"(.*) \((.*)\)\.", row["statement"])
        statement, aside = (f"{parts[1]}.", parts[2]) if parts else (row["statement"], "")
        claims.setdefault(statement, {})[row["dataset"]] = {**row, "aside": aside}
    return {"claims": claims, "claim_sets": list(dict.fromkeys(row["dataset"] for row in rows))}

"""A run at a glance: its verdict, its findings and its data sets, for a notebook cell and the top of the report."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from anchorlens.analysis.findings import Claim
from anchorlens.core.results import Results
from anchorlens.report.verdict import in_words
from anchorlens.visual.html import Html, render


def study_summary(results: Results, *, warnings: Iterable[str] = (), claims: Iterable[Claim] = ()) -> str:
    """Compact HTML that takes its text and background colours from the notebook's theme."""
    return str(Html(render("summary.html", **summary_values(results, warnings, claims))))


def summary_values(results: Results, warnings: Iterable[str], claims: Iterable[Claim]) -> dict[str, Any]:
    """What the templates' overview and findings show."""
    sets = results.record["datasets"]
    return {
        "model": results.record["model"]["name"],
        "verdict": in_words(results),
        "warnings": list(warnings),
        "overview": results.overview.to_dict("records"),
        "no_probe": {name: about["no_probe"] for name, about in sets.items() if about.get("no_probe")},
        **_findings_by_claim(results.findings, claims),
    }


def _findings_by_claim(findings: pd.DataFrame, claims: Iterable[Claim]) -> dict[str, Any]:
    """A block for each claim: its row, then those of its controlled forms. A row has a cell for each set."""
    known, rows = {claim.name: claim for claim in claims}, findings.to_dict("records")
    blocks: dict[str, dict[str, dict[str, Any]]] = {}
    for row in rows:
        claim = known.get(row["claim"])
        statement, control_of = (claim.statement, claim.control_of) if claim else (row["statement"], None)
        block = blocks.setdefault(control_of if control_of in blocks else row["claim"], {})
        aside = row["statement"].removeprefix(statement.removesuffix(".")).strip(" ().")
        block.setdefault(statement, {})[row["dataset"]] = {**row, "aside": aside}
    for first, *controls in (block.values() for block in blocks.values()):
        for name, cell in first.items():
            unmet = any(name in control and control[name]["status"] != "supported" for control in controls)
            cell["undercut"] = unmet and cell["status"] == "supported"
    return {
        "claims": list(blocks.values()),
        "claim_sets": list(dict.fromkeys(row["dataset"] for row in rows)),
    }

"""A run at a glance: its summary, its findings and its data sets, for a notebook cell and the top of the report."""

from collections.abc import Iterable, Sequence
from typing import Any

from anchorlens.core.results import Results
from anchorlens.report.notes import notes_by_kind
from anchorlens.report.summary import summary_of
from anchorlens.stats.claims import Claim
from anchorlens.visual.html import Html, render
from anchorlens.visual.terms import terms_of

# A row of the table of findings: the finding of each set.
FindingBySet = dict[str, dict[str, Any]]


def study_summary(results: Results, *, warnings: Iterable[str] = (), claims: Iterable[Claim] = ()) -> str:
    """Compact HTML that takes its text and background colours from the notebook's theme."""
    body = render("summary.html", **summary_values(results, warnings, claims))
    return str(Html(body))


def summary_values(results: Results, warnings: Iterable[str], claims: Iterable[Claim]) -> dict[str, Any]:
    """What the templates' overview and findings show."""
    warnings = list(warnings)
    terms = terms_of(results)
    # An older folder has its statements in the question's terms.
    findings = [row | {"statement": terms(row["statement"])} for row in results.findings.to_dict("records")]
    claims = [claim._replace(statement=terms(claim.statement)) for claim in claims]
    return {
        "terms": terms,
        "model": results.record["model"]["name"],
        "summary": summary_of(results),
        "notes": notes_by_kind(warnings, results.record["datasets"]),
        "warnings": warnings,
        "overview": results.overview.to_dict("records"),
        "claims": _claim_blocks(findings, claims),
        "claim_sets": list(dict.fromkeys(finding["dataset"] for finding in findings)),
    }


def _claim_blocks(
    findings: Sequence[dict[Any, Any]], claims: Iterable[Claim]
) -> list[dict[str, FindingBySet]]:
    """A block for each claim: its row, then those of its controlled forms, each under its statement."""
    claim_by_name = {claim.name: claim for claim in claims}
    blocks: dict[str, dict[str, FindingBySet]] = {}
    for finding in findings:
        block_name = finding["claim"]
        statement = finding["statement"]
        if claim := claim_by_name.get(finding["claim"]):
            statement = claim.statement
            if claim.control_of in blocks:
                block_name = claim.control_of
        # What this set's statement adds to the claim's, such as which baseline came closest.
        aside = finding["statement"].removeprefix(statement.removesuffix(".")).strip(" ().")
        row = blocks.setdefault(block_name, {}).setdefault(statement, {})
        row[finding["dataset"]] = {**finding, "aside": aside}
    return list(blocks.values())

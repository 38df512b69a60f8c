"""A comparison as a LaTeX table."""

import pandas as pd

from anchorlens.analysis.comparison import MEASURES, Pairings, StudySet, study_sets
from anchorlens.analysis.sources import SOURCES
from anchorlens.core.results import Runs
from anchorlens.report.comparison_notes import about_other_settings
from anchorlens.report.paper import (
    auc_meaning,
    escaped,
    latex_interval,
    latex_number,
    marked_caveats,
    table_of,
    with_supplied_responses,
)
from anchorlens.stats.tables import usable

_HEADINGS = dict(zip(MEASURES, ("Right", "AUC", "Flips", *map(str.capitalize, SOURCES)), strict=True))
_DIGITS = dict.fromkeys(MEASURES, 2) | {"accuracy": 1, "flip_rate": 1}


def comparison_latex(runs: Runs, pairings: Pairings, table: pd.DataFrame) -> str:
    """For each set, a row for each study and one for each difference, with their intervals under them."""
    has_shares = table.loc[table["measure"].isin(SOURCES), "value"].notna().any()
    measures = [measure for measure in MEASURES if has_shares or measure not in SOURCES]
    lines = [["Data set", "Study", "$n$", *(_HEADINGS[measure] for measure in measures)]]
    meanings: dict[str, str] = {}
    for name, set_pairings in pairings.items():
        n_paired = {pairing.other.study: len(pairing.shared.usable()) for pairing in set_pairings}
        set_lines = []
        for study_set in study_sets(set_pairings):
            study = study_set.study
            rows = table[(table["dataset"] == name) & (table["study"] == study)].set_index("measure")
            rows = rows.loc[measures]
            marks = _marks(study_set)
            meanings |= marks
            alias = "" if study_set.name == name else f" ({study_set.name})"
            title = f"{{{escaped(study + alias)}}}{''.join(marks)}"
            set_lines += _lines(title, len(usable(study_set.examples)), rows[["value", "low", "high"]])
            if study in n_paired:
                differences = rows[["difference", "difference_low", "difference_high"]]
                set_lines += _lines(r"\quad difference", n_paired[study], differences)
        rule = r"\hline " if len(lines) > 1 else ""
        set_lines[0][0] = f"{rule}{{{escaped(name)}}}"
        lines += set_lines

    caption = [
        "Right is the percentage of right answers among a study's $n$ usable examples.",
        auc_meaning(results for _, results in runs),
        "Flips is the percentage of verdicts that knockout flips in the later half of a model's layers.",
    ]
    if has_shares:
        caption.append("The last three columns are the shares of the signal in those layers.")
    caption.append(
        f"A difference is from {escaped(runs[0][0])}, paired on the $n$ shared questions that both studies could use."
    )
    caption.append(r"Brackets hold 95\% intervals.")
    caption += map(escaped, about_other_settings(runs))
    caption += [f"{mark}{meaning}" for mark, meaning in meanings.items()]
    return table_of(lines, caption, label="tab:anchorlens-comparison", n_text_columns=2)


def _marks(study_set: StudySet) -> dict[str, str]:
    """The marks beside a study's title, with their meanings."""
    caveats = marked_caveats(study_set.results)
    caveats[r"$^\P$"] = (
        with_supplied_responses(study_set.results),
        "Responses were supplied, wholly or in part.",
    )
    return {mark: meaning for mark, (names, meaning) in caveats.items() if study_set.name in names}


def _lines(title: str, n: int, estimates: pd.DataFrame) -> list[list[str]]:
    """`estimates` has a value and the two ends of its interval for each measure."""
    values = []
    intervals = []
    for measure, value, low, high in estimates.itertuples():
        values.append(latex_number(value, _DIGITS[measure]))
        intervals.append("" if pd.isna(low) else latex_interval(low, high, _DIGITS[measure]))
    lines = [["", title, f"{n:,}", *values]]
    if any(intervals):
        lines.append(["", "", "", *intervals])
    return lines

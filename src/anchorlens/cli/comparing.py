"""The command that compares runs."""

import math
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.core.errors import AnchorlensError, check_choice

_IN_PERCENT = ("accuracy", "flip_rate")


def compare(
    folders: Annotated[
        list[str], Argument(metavar="[NAME=]DIR...", help="Run folders. Differences are from the first.")
    ],
    dataset: flags.Datasets = None,
    output: flags.Picture = None,
    width: Annotated[
        float | None, Option(help="The figure's, in inches, such as 3.25 for one column.")
    ] = None,
    table: Annotated[Path | None, Option(help="Also save the table: .csv, .jsonl or .parquet.")] = None,
    latex: Annotated[Path | None, Option(help="Also save the table as LaTeX: .tex.")] = None,
) -> None:
    """Compare runs on the questions that they share: accuracy, AUC, flips and sources. Loads no model."""
    from anchorlens.report.comparison_notes import sharing_in_words
    from anchorlens.store.files import write_file

    _check_outputs(output, width, table, latex)
    comparison = al.compare(_studies(folders), datasets=dataset, progress=False)
    for name, set_pairings in comparison._pairings.items():
        set_table = comparison.table[comparison.table["dataset"] == name]
        for pairing in set_pairings:
            printing.print_paragraph(sharing_in_words(pairing))
            _print_pair(set_table, pairing.first.study, pairing.other.study)
    printing.print_paragraph(
        "Accuracy and flip rate are in percent, and the AUC is at the best layer. A value is the run's own. A "
        "difference is from the first run, on the shared questions that both could use. Brackets hold 95% intervals."
    )
    sys.stdout.flush()
    for warning in comparison.warnings:
        print(f"Note: {warning}", file=sys.stderr)
    if table:
        printing.save_table(comparison.table, table)
    if latex:
        write_file(latex, comparison.to_latex().encode())
        print(f"Wrote {latex}")
    if output:
        with warnings.catch_warnings():
            # A figure of a fixed width would say the notes again.
            warnings.filterwarnings("ignore", category=UserWarning, module=type(comparison).__module__)
            printing.save_figure(comparison.plot(figsize=width), output)


def _check_outputs(output: Path | None, width: float | None, table: Path | None, latex: Path | None) -> None:
    flags.check_picture(output)
    if width is not None and output is None:
        raise AnchorlensError("--width is the figure's, so it needs --output.")
    if width is not None and not 0 < width < math.inf:
        raise AnchorlensError(f"--width must be a number of inches above 0, not {width}.")
    if table:
        check_choice("The ending of --table", table.suffix.lower(), printing.TABLE_FORMATS)
    if latex and latex.suffix.lower() != ".tex":  # or `--latex DIR` would swallow a run folder
        raise AnchorlensError(f"--latex takes a file whose name ends in .tex, not {latex}.")


def _studies(folders: list[str]) -> Any:
    """A list, or a dict if any folder has a name."""
    named = flags.named_data(folders) or []
    if len(named) < 2:
        raise AnchorlensError("Give at least two run folders.")
    if not any(name for name, _ in named):
        return [al.load(folder) for _, folder in named]
    folder_of_title = {name or Path(folder).name or folder: folder for name, folder in named}
    if len(folder_of_title) < len(named):
        raise AnchorlensError("Two runs have the same NAME. Give each its own.")
    return {title: al.load(folder) for title, folder in folder_of_title.items()}


def _print_pair(set_table: Any, first: str, other: str) -> None:
    """Two studies side by side. A measure that neither has is left out."""
    first_rows = set_table[set_table["study"] == first]
    other_rows = set_table[set_table["study"] == other]
    cells = first_rows[["measure"]].assign(
        first=_estimates(first_rows, "value", "low", "high"),
        other=_estimates(other_rows, "value", "low", "high"),
        difference=_estimates(other_rows, "difference", "difference_low", "difference_high"),
    )
    # As Text, a title with brackets is not read as markup.
    headings = {"measure": "Measure", "first": Text(first), "other": Text(other), "difference": "Difference"}
    columns: dict[str, Any] = {column: (heading, "{}") for column, heading in headings.items()}
    printing.print_table(cells.dropna(subset=["first", "other"], how="all"), columns)


def _estimates(rows: Any, *columns: str) -> list[str | None]:
    """A cell for each row, from the `columns` of a value and of its interval's ends."""
    cells: list[str | None] = []
    for measure, value, low, high in rows[["measure", *columns]].itertuples(index=False):
        digits = 1 if measure in _IN_PERCENT else 2
        interval = "" if math.isnan(low) else f" [{low:z.{digits}f}, {high:z.{digits}f}]"
        cells.append(None if math.isnan(value) else f"{value:z.{digits}f}{interval}")
    return cells

"""What the commands print: short tables, and where their files are."""

import io
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anchorlens.core.errors import worded

IS_SILENT = ContextVar("is_silent", default=False)
TABLE_FORMATS = (".csv", ".jsonl", ".parquet")
OVERVIEW = {
    "dataset": ("Data set", "{}"),
    "rows": ("Asked", "{:,}"),
    "used": ("Used", "{:,}"),
    "truncated": ("Cut\noff", "{:,}"),
    "accuracy_of_all": ("Right\nof\nasked", "{:.1f}%"),
    "accuracy": ("Right\nof\nused", "{:.1f}%"),
    "later_auc": ("Probe\nscore\n(AUC)", "{:.2f}"),
    "probe_auc": ("At its\nbest\nlayer", "{:.2f}"),
    "flip_rate": ("Flips", "{:.1f}%"),
    "random_flip_rate": ("Random\nflips", "{:.1f}%"),
}
SOURCES = {
    "dataset": ("Data set", "{}"),
    "source": ("Source", "{}"),
    "share": ("Share", "{:z.2f}"),
    "low": ("Low", "{:z.2f}"),
    "high": ("High", "{:z.2f}"),
    "n": ("Examples", "{:,}"),
}
CALIBRATION = {
    "dataset": ("Planted", "{}"),
    "n": ("Rows", "{:,}"),
    "flip_rate": ("Q-anchored", "{:.0f}%"),
    "answer": ("Answer", "{:z.2f}"),
    "question": ("Question", "{:z.2f}"),
    "match": ("Match", "{:z.2f}"),
    "knockout_share": ("Knockout", "{:z.2f}"),
    "recovered": ("Recovered", "{}"),
}
INTERVENTION = {
    "dataset": ("Data set", "{}"),
    "n": ("Examples", "{:,}"),
    "flips": ("Flips", "{:.1%}"),
    "delta_p": ("ΔP", "{:+.1f}"),
}
GENERATION = {
    "dataset": ("Data set", "{}"),
    "measure": ("Measure", "{}"),
    "value": ("Value", "{:z.1f}"),
    "low": ("Low", "{:z.1f}"),
    "high": ("High", "{:z.1f}"),
    "n": ("Examples", "{:,}"),
}
HEADS = {
    "dataset": ("Data set", "{}"),
    "verdict": ("Verdict", "{}"),
    "n": ("Examples", "{:,}"),
    "heads": ("Top heads", "{}"),
    "full": ("Full", "{:z.2f}"),
    "total": ("Sum", "{:z.2f}"),
    "agreement": ("Agreement", "{:.2f}"),
}
FINDINGS = {
    "dataset": ("Data set", "{}"),
    "claim": ("Claim", "{}"),
    "status_with_control": ("Status", "{}"),
    "effect": ("Effect", "{:.2f}"),
    "low": ("Low", "{:.2f}"),
    "high": ("High", "{:.2f}"),
}
DETECTORS = {
    "dataset": ("Data set", "{}"),
    "detector": ("Detector", "{}"),
    "auc": ("AUC", "{:.3f}"),
    "ece": ("ECE", "{:.3f}"),
    "passes": ("Passes", "{:,}"),
    "gain": ("Gain", "{:+.1f}"),
    "gain_low": ("Low", "{:+.1f}"),
    "gain_high": ("High", "{:+.1f}"),
}


@contextmanager
def silenced() -> Iterator[None]:
    """For a rank that leaves the output to another."""
    token = IS_SILENT.set(True)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        IS_SILENT.reset(token)


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """A shell's user has no use for the file and line of a Python warning."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if not IS_SILENT.get():
            print(f"Note: {warning.message}", file=sys.stderr)


def print_table(frame: Any, columns: Mapping[str, tuple[str, str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title, template in columns.values():
        table.add_column(title, justify="left" if template == "{}" else "right", overflow="fold")
    templates = [template for _, template in columns.values()]
    shown = frame[list(columns)]
    for row, missing in zip(shown.itertuples(index=False), shown.isna().to_numpy(), strict=True):
        cells = []
        for template, value, is_missing in zip(templates, row, missing, strict=True):
            cells.append(Text("–" if is_missing else template.format(value)))
        table.add_row(*cells)
    Console().print(table)


def print_claims(findings: Any, claims: Sequence[Any]) -> None:
    if claims:
        print_table(findings[findings["claim"].isin([claim.name for claim in claims])], FINDINGS)


def print_paragraph(text: str) -> None:
    Console().print(Text(text), soft_wrap=not sys.stdout.isatty())


def print_summary(study: Any) -> None:
    """The result, and then the notes."""
    from anchorlens.report.warnings import closing_notes

    if IS_SILENT.get():
        return
    print(_wrapped(study.summary()) if sys.stdout.isatty() else study.summary(), flush=True)
    for note in closing_notes(study._state.results):
        print(worded(f"Note: {note}"), file=sys.stderr)


def _wrapped(text: str) -> str:
    """To the terminal's width, with the rest of a line indented under its start."""
    width = shutil.get_terminal_size().columns
    lines = []
    for line in text.splitlines():
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        lines.append(textwrap.fill(line, width, subsequent_indent=indent))
    return "\n".join(lines)


def print_pictures(folder: Path) -> None:
    names = ("delta_p.png", "sources.png", "accuracy.png", "report.html")
    print_files(folder, *(name for name in names if (folder / name).exists()))


def print_files(folder: Path, *names: str) -> None:
    for name in names:
        print(f"Wrote {folder / name}")


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def save_table(table: Any, path: Path | None) -> None:
    """To a file of one of the `TABLE_FORMATS`, or as JSON lines to the terminal."""
    from anchorlens.store.files import to_csv, write_file

    if path is None:
        print(table.to_json(orient="records", lines=True), end="")
        return
    writers = {
        ".csv": lambda: to_csv(table),
        ".jsonl": lambda: table.to_json(orient="records", lines=True, force_ascii=False).encode(),
        ".parquet": lambda: table.to_parquet(index=False),
    }
    write_file(path, writers[path.suffix.lower()]())
    print(f"Wrote {path}")


def save_figure(figure: Any, path: Path) -> None:
    from anchorlens.store.files import write_file

    write_file(path, figure.savefig)
    print(f"Wrote {path}")

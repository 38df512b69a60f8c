"""What people read of a run: its warnings, its two figures and its report."""

from pathlib import PurePath

import pandas as pd

from anchorlens.analysis import summary
from anchorlens.results import Results
from anchorlens.store.files import write_file
from anchorlens.store.folder import RunFolder
from anchorlens.visual.curves import plot_accuracy, plot_delta_p
from anchorlens.visual.report import render_report


def panel(results: Results) -> tuple[str, pd.DataFrame]:
    return PurePath(results.record["model"]["name"]).name, results.curves


def warnings(results: Results) -> list[str]:
    """Everything that a reader should know before trusting the numbers."""
    found = []
    for name, record in results.record["datasets"].items():
        found += [f"{name}: {note}" for note in record["notes"]]
        if record["no_probe"]:
            found.append(f"{name} has no probe: {record['no_probe']}")
        if noise := record["noise_floor"]:
            found.append(
                f"{name}: rounding in {results.record['model']['dtype']} alone flips {noise['flip_rate']:.1f}% "
                f"of verdicts, and moves ΔP by up to {noise['max_abs_delta_p']:.1f} points. "
                "That compares two passes in this dtype: a run in float32 can differ by more."
            )
    return found + summary.warnings(results.overview)


def report_page(results: Results) -> bytes:
    return render_report(results, warnings=warnings(results)).encode()


def write_pictures(folder: RunFolder, results: Results) -> None:
    write_file(folder.path / "delta_p.png", plot_delta_p([panel(results)]).savefig)
    write_file(folder.path / "accuracy.png", plot_accuracy([panel(results)]).savefig)
    write_file(folder.path / "report.html", report_page(results))

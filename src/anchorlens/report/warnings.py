"""Everything that a reader should know before trusting a run's numbers, in one list."""

from collections.abc import Iterator
from typing import Any

from anchorlens.core.example import kinds_of
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.models.rounding import recorded_precision
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline.analysis import registered
from anchorlens.pipeline.given_probes import about_given_probes
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.pipeline.reader import about_reader
from anchorlens.report import caveats
from anchorlens.report.notes import notes_by_kind
from anchorlens.report.summary import summary_of
from anchorlens.store.contents import damage_notes


def all_warnings(results: Results) -> list[str]:
    record = results.record
    settings = Settings(**record["settings"])
    warnings = damage_notes(results)
    if hooks := sorted(editing_hooks(record["model"])):
        warnings.append(f"These results are for the model under your hooks: {', '.join(hooks)}.")
    warnings += caveats.about_settings(settings)
    warnings += about_reader(record.get("reader"))
    precision = str(recorded_precision(record["model"])).removeprefix("torch.")
    for name, entry in record["datasets"].items():
        warnings += _about_set(name, entry, precision)
    warnings += about_given_probes(results)
    warnings += probe_notes(results)
    for analysis in registered():
        if analysis.has_run(results):
            warnings += analysis.warnings(results)
    warnings += caveats.about_overview(
        results.overview, [name for name, kind in kinds_of(results.examples).items() if kind]
    )
    warnings += caveats.about_examples(results.examples, results.overview, settings)
    return warnings


def closing_notes(results: Results) -> list[str]:
    """What is printed after the summary. The notes on the input were printed before the model loaded."""
    sets = results.record["datasets"]
    printed = set(caveats.about_settings(Settings(**results.record["settings"])))
    for name, entry in sets.items():
        printed.update(f"{name}: {note}" for note in entry["notes"])
    return notes_by_kind([warning for warning in all_warnings(results) if warning not in printed], sets)


def closing_words(results: Results) -> str:
    """How a run ends in Python: the summary's short answers, and only then the notes."""
    lines = [part.headline for part in summary_of(results).parts]
    lines.append("study.summary() has the numbers and the reasons.")
    lines += [f"Note: {note}" for note in closing_notes(results)]
    return "\n".join(lines)


def _about_set(name: str, entry: dict[str, Any], dtype: str) -> Iterator[str]:
    for note in entry["notes"]:
        yield f"{name}: {note}"
    if entry["no_probe"]:
        yield f"{name} has no probe: {entry['no_probe']}"
    if noise := entry["noise_floor"]:
        yield (
            f"{name}: rounding in {dtype} alone flips {noise['flip_rate']:.1f}% "
            f"of verdicts, and moves ΔP by up to {noise['max_abs_delta_p']:.1f} points. "
            "That compares two passes in this dtype: a run in float32 can differ by more."
        )

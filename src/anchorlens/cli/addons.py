"""The commands that add to a finished run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.cli.on_a_run import on_a_run, save_plot
from anchorlens.core.errors import AnchorlensError, check_choice

_EXPERIMENTS = ("token-patch", "answer-only", "saliency", "idk")


@on_a_run
def relabel(
    study: Any,
    folder: Path,
    corrections: Annotated[Path, Argument(metavar="FILE", help="Rows with an id and the corrected columns.")],
    out: Annotated[Path, Option(help="The new run folder.")],
    encoding: flags.Encoding = None,
) -> None:
    """Make a new run from this one, with corrected labels, answers or subjects."""
    relabelled = study.relabel(corrections, out=out, encoding=encoding)
    printing.print_summary(relabelled)
    printing.print_table(relabelled.overview, printing.OVERVIEW)
    printing.print_pictures(out)


@on_a_run
def sources(
    study: Any,
    folder: Path,
    part: Annotated[
        str | None, Option(help="What is exchanged: question, or context for the passage alone.")
    ] = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
) -> None:
    """Show where the probe's signal comes from, and add that to a run that lacks it."""
    result = study.sources(part=part, datasets=dataset, limit=limit)
    prefix = "context_" if (result.table["source"] == "context").any() else ""
    printing.print_summary(study)
    printing.print_table(study.tables[f"{prefix}source_means"], printing.SOURCES)
    print("These are the folder's shares over the later half of the layers, with 95% intervals.")
    picture, table = (folder / f"{prefix}sources.{suffix}" for suffix in ("png", "csv"))
    print(f"The figure is {picture}, and the shares by layer are in {table}.")
    if output:
        save_plot(result, output)


@on_a_run
def experiment(
    study: Any,
    folder: Path,
    names: Annotated[list[str], Argument(metavar="NAME...", help=", ".join(_EXPERIMENTS) + ".")],
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    layer: Annotated[
        int | None, Option(help="The probe's layer for saliency. By default two thirds up.")
    ] = None,
) -> None:
    """Add the paper's other experiments to a run."""
    from anchorlens.pipeline.analysis import registered_as

    for name in names:
        check_choice("NAME", name, _EXPERIMENTS)
    if layer is not None and "saliency" not in names:
        raise AnchorlensError("--layer is for saliency. The other experiments read every layer.")
    methods = [name.replace("-", "_") for name in names]
    for method in methods:
        extra = {"layer": layer} if method == "saliency" else {}
        result = getattr(study, method)(datasets=dataset, limit=limit, **extra)
        save_plot(result, folder / f"{method}.png")
    claims = [claim for method in methods for claim in registered_as(method).claims]
    printing.print_claims(study.findings, claims)
    printing.print_files(folder, "report.html")


@on_a_run
def detect(
    study: Any,
    folder: Path,
    detector: Annotated[
        list[str] | None, Option(help="Only this detector, beside the plain probe. Repeat for several.")
    ] = None,
    dataset: flags.Datasets = None,
    save: Annotated[
        Path | None,
        Option(help="Also train one and save it here: the last one named, or combined."),
    ] = None,
    risk: Annotated[
        float | None,
        Option(help="With --save, certify a threshold for this share of wrong answers, such as 0.2."),
    ] = None,
    confidence: Annotated[float | None, Option(help="That of the guarantee. By default 0.9.")] = None,
    output: flags.Picture = None,
) -> None:
    """Fit and compare hallucination detectors on a run."""
    from anchorlens.detectors.abstaining import Promise
    from anchorlens.detectors.saving import check_folder

    if Promise.of(risk, confidence) and not save:
        raise AnchorlensError("--risk certifies a threshold for a saved detector, so it needs --save.")
    if save:
        check_folder(save)
    result = study.detect(detector, datasets=dataset)
    printing.print_table(result.table, printing.DETECTORS)
    print("Gain is in AUC points over the plain probe, with its 95% interval.")
    print("That probe is tuned, at its best layer. The summary's score is the mean over the later layers.")
    printing.print_files(folder, "detections.parquet", "report.html")
    save_plot(result, folder / "detectors.png", output)
    if save:
        name = detector[-1] if detector else "combined"
        with printing.warnings_as_notes():
            trained = study.detector(name, risk=risk, confidence=confidence, datasets=dataset)
        if not printing.IS_SILENT.get():
            print(f"Wrote {trained.save(save)}")

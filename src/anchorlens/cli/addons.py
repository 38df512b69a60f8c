"""The commands that add to a finished run."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.cli.on_a_run import on_a_run, save_plot
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.stats.layers import later_half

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
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
) -> None:
    """Show where the probe's signal comes from, and add that to a run that lacks it."""
    result = study.sources(datasets=dataset, limit=limit)
    printing.print_summary(study)
    printing.print_table(study.tables["source_means"], printing.SOURCES)
    print("These are the folder's shares over the later half of the layers, with 95% intervals.")
    print(f"The figure is {folder / 'sources.png'}, and the shares by layer are in {folder / 'sources.csv'}.")
    if output:
        save_plot(result, output)


@on_a_run
def intervene(
    study: Any,
    folder: Path,
    knockout: Annotated[list[str] | None, Option(metavar="SPAN", help=f"Hide {flags.SPANS}.")] = None,
    patch: Annotated[list[str] | None, Option(metavar="SPAN", help="Replace a span's activations.")] = None,
    swap: Annotated[list[str] | None, Option(metavar="SPAN", help="Replace a span's tokens.")] = None,
    name: Annotated[str | None, Option(help="The condition's name. By default what it does.")] = None,
    layers: Annotated[list[str] | None, Option(help="As in 0-5,9. All by default.")] = None,
    heads: Annotated[list[str] | None, Option(help="As in 0,3, or LAYER.HEAD pairs as in 5.1,7.3.")] = None,
    queries: Annotated[list[str] | None, Option(metavar="SPAN", help="Hide it from this span only.")] = None,
    mode: Annotated[str | None, Option(help="mask or zero. By default the run's.")] = None,
    site: Annotated[str | None, Option(help="resid_post (the default), attn_out or mlp_out.")] = None,
    source: Annotated[str | None, Option(help="donor; for a patch mean or zero; for a swap nothing.")] = None,
    examples: Annotated[str | None, Option(help="Swap in all answers, or only in the right ones.")] = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
) -> None:
    """Add a knockout, a patch or a swap to a run. Repeat its flag for several spans at once."""
    spans_by_kind: dict[Any, Any] = {al.Knockout: knockout, al.Patch: patch, al.Swap: swap}
    chosen = [kind for kind, spans in spans_by_kind.items() if spans]
    if len(chosen) != 1:
        raise AnchorlensError(f"Give one of --knockout, --patch and --swap, with a span: {flags.SPANS}.")
    [kind] = chosen
    options = {
        "layers": flags.numbers("--layers", layers),
        "heads": flags.numbers("--heads", heads),
        "queries": queries,
        "mode": mode,
        "site": site,
        "source": source,
        "examples": examples,
    }
    given = {flag: value for flag, value in options.items() if value is not None}
    accepted = [field for field in kind.__dataclass_fields__ if field != "span"]
    refused = sorted(given.keys() - accepted)
    if refused:
        raise AnchorlensError(
            f"--{kind.__name__.lower()} takes --{', --'.join(accepted)}, and not --{refused[0]}."
        )
    intervention = kind(spans_by_kind[kind], **given)
    result = study.intervene(intervention, name=name, datasets=dataset, limit=limit)
    layers = sorted(result.table["layer"].unique())
    first_layer = layers[later_half(len(layers)).start]
    later = result.table[result.table["layer"] >= first_layer]
    means = later.groupby("dataset", sort=False).agg(
        n=("id", "nunique"), flips=("flipped", "mean"), delta_p=("delta_p", "mean")
    )
    printing.print_table(means.reset_index(), printing.INTERVENTION)
    print("These are means over the later half of the layers. curves.csv has the intervals.")
    printing.print_files(folder, "effects.parquet", "curves.csv", "report.html")
    stem = re.sub(r"\W+", "-", result.table["condition"][0])[:60]
    save_plot(result, folder / f"intervene-{stem}.png", output)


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
        Option(help="Also train one on all examples and save it here: the last one named, or combined."),
    ] = None,
    output: flags.Picture = None,
) -> None:
    """Fit and compare hallucination detectors on a run."""
    from anchorlens.detectors.saving import check_folder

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
        trained = study.detector(name, datasets=dataset)
        if not printing.IS_SILENT.get():
            print(f"Wrote {trained.save(save)}")

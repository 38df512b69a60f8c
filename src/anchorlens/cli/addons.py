"""The commands that add to a finished run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.errors import check_choice

# Each experiment's method of Study, which is also the start of its claims' names.
_EXPERIMENTS = {
    "token-patch": "token_patch",
    "answer-only": "answer_only",
    "saliency": "saliency",
    "idk": "idk",
}


def patch(
    folder: flags.Folder,
    span: Annotated[
        list[str] | None,
        Option(help="question (the default), answer or last_prompt_token. Repeat for several."),
    ] = None,
    site: Annotated[
        list[str] | None, Option(help="resid_post (the default), attn_out or mlp_out. Repeat for several.")
    ] = None,
    source: Annotated[str, Option(help="donor, mean or zero.")] = "donor",
    readout: Annotated[
        str, Option(help="probe, or answer for the probability of the model's own answer.")
    ] = "probe",
    read_layer: Annotated[
        int | None, Option(help="The probe's layer. By default two thirds of the way up.")
    ] = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
    model: flags.RunModel = None,
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
) -> None:
    """Add an activation patching sweep to a run."""
    result = _open(**locals()).patch(
        span=span or "question",
        site=site or "resid_post",
        source=source,
        readout=readout,
        read_layer=read_layer,
        datasets=dataset,
        limit=limit,
    )
    printing.print_files(folder, "patches.parquet", "report.html")
    _save(result, folder / "patch.png", output)


def experiment(
    folder: flags.Folder,
    names: Annotated[list[str], Argument(metavar="NAME...", help=", ".join(_EXPERIMENTS) + ".")],
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    layer: Annotated[
        int | None, Option(help="The probe's layer for saliency. By default two thirds of the way up.")
    ] = None,
    model: flags.RunModel = None,
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
) -> None:
    """Add the paper's other experiments to a run."""
    study = _open(**locals())
    for name in names:
        check_choice("NAME", name, _EXPERIMENTS)
    methods = tuple(_EXPERIMENTS[name] for name in names)
    for method in methods:
        extra = {"layer": layer} if method == "saliency" else {}
        _save(getattr(study, method)(datasets=dataset, limit=limit, **extra), folder / f"{method}.png")
    printing.print_table(study.findings[study.findings["claim"].str.startswith(methods)], printing.FINDINGS)
    printing.print_files(folder, "report.html")


def detect(
    folder: flags.Folder,
    detector: Annotated[
        list[str] | None, Option(help="Only this detector, beside the plain probe. Repeat for several.")
    ] = None,
    dataset: flags.Datasets = None,
    save: Annotated[
        Path | None,
        Option(help="Also train one on all examples and save it here: the last one named, or combined."),
    ] = None,
    output: flags.Picture = None,
    model: flags.RunModel = None,
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
) -> None:
    """Fit and compare hallucination detectors on a run."""
    study = _open(**locals())
    result = study.detect(detector, datasets=dataset)
    printing.print_table(result.table, printing.DETECTORS)
    print("Gain is in AUC points over the plain probe, with its 95% interval.")
    printing.print_files(folder, "detections.parquet", "report.html")
    _save(result, folder / "detectors.png", output)
    if save:
        print(
            f"Wrote {study.detector(detector[-1] if detector else 'combined', datasets=dataset).save(save)}"
        )


def _open(**given: Any) -> Any:
    """The study that a command's flags name."""
    flags.check_picture(given.get("output"))
    names = ("device", "device_map", "offload_folder", "trust_remote_code", "batch_tokens")
    return al.load(
        given["folder"], model=given["model"], **flags.loading(**{name: given[name] for name in names})
    )


def _save(result: Any, *paths: Path | None) -> None:
    figure = result.plot()
    for path in filter(None, paths):
        printing.save_figure(figure, path)

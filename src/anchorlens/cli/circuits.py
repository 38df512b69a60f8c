"""The commands that hide a span, in which + joins several spans."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.cli.on_a_run import check_by, on_a_run, save_plot

Spans = Annotated[
    list[str] | None, Option(help=f"{flags.SPANS}. By default question. Repeat to compare several.")
]
Readout = Annotated[str, Option(help="probe, or answer for the probability of the model's answer.")]
ReadLayer = Annotated[int | None, Option(help="The probe's layer. By default two thirds up.")]


@on_a_run
def knockout(
    study: Any,
    folder: Path,
    span: Spans = None,
    queries: Annotated[
        list[str] | None, Option(help="The span that may not look, or all. Repeat to compare several.")
    ] = None,
    window: Annotated[int, Option(help="How many layers are blocked at once.")] = 1,
    readout: Readout = "probe",
    read_layer: ReadLayer = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
    by: flags.By = None,
) -> None:
    """Add a knockout in each layer, or window of layers, to a run. Join spans with + to block them as one."""
    check_by(study, by, ["pathway"])
    result = study.knockout(
        span=[_joined(text) for text in span or ["question"]],
        queries=[_joined(text) for text in queries or ["all"]],
        window=window,
        readout=readout,
        read_layer=read_layer,
        datasets=dataset,
        limit=limit,
    )
    printing.print_files(folder, "knockouts.parquet", "report.html")
    save_plot(result, folder / "knockout.png", output, by=by)


@on_a_run
def heads(
    study: Any,
    folder: Path,
    span: Annotated[str, Option(help=f"{flags.SPANS}. Join several with +.")] = "question",
    queries: Annotated[str, Option(help="The span that may not look, or all.")] = "all",
    readout: Readout = "probe",
    read_layer: ReadLayer = None,
    top: Annotated[int, Option(help="How many heads are checked by exact knockout.")] = 10,
    exact: Annotated[bool, Option("--exact", help="Knock out every head alone.")] = False,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
) -> None:
    """Find the heads that carry a span to the probe, or to the answer's probability."""
    circuit = study.heads(
        span=_joined(span),
        queries=_joined(queries),
        top=top,
        exact=exact,
        readout=readout,
        read_layer=read_layer,
        datasets=dataset,
        limit=limit,
    )
    head_lists = []
    for row in circuit.checks.itertuples():
        top_heads = circuit.top(min(top, row.checked, 3), dataset=row.dataset, verdict=row.verdict)
        head_lists.append(",".join(f"{layer}.{head}" for layer, head in top_heads))
    printing.print_table(circuit.checks.assign(heads=head_lists), printing.HEADS)
    print(
        "The heads' effects should add up to the full knockout's. intervene --heads takes the top heads as printed.\n"
        "They go furthest in the full knockout's direction. The figure names any larger ones that go the other way."
    )
    printing.print_files(folder, "tables/heads.parquet", "report.html")
    save_plot(circuit, folder / "heads.png", output)


def _joined(spans: str) -> list[str] | None:
    return None if spans == "all" else spans.split("+")

"""The commands that take an intervention as flags."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.cli.on_a_run import check_by, on_a_run, save_plot
from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.layers import later_half

Name = Annotated[str | None, Option(help="The condition's name. By default what it does.")]

_CHOOSE_ONE = (
    f"Give one of --knockout, --patch and --swap, with a span, or --steer. The spans are {flags.SPANS}."
)


def _intervention(
    *,
    knockout: Annotated[list[str] | None, Option(metavar="SPAN", help=f"Hide {flags.SPANS}.")] = None,
    patch: Annotated[list[str] | None, Option(metavar="SPAN", help="Replace a span's activations.")] = None,
    swap: Annotated[list[str] | None, Option(metavar="SPAN", help="Replace a span's tokens.")] = None,
    steer: Annotated[
        str | None, Option(metavar="DIRECTION", help="Push along probe, mass_mean or random.")
    ] = None,
    layers: Annotated[
        list[str] | None, Option(help="As in 0-5,9. By default all, or for --steer the one two thirds up.")
    ] = None,
    heads: Annotated[list[str] | None, Option(help="As in 0,3, or LAYER.HEAD pairs as in 5.1,7.3.")] = None,
    queries: Annotated[list[str] | None, Option(metavar="SPAN", help="Hide it from this span only.")] = None,
    mode: Annotated[
        str | None, Option(help="mask or zero, by default the run's. For --steer, add or remove.")
    ] = None,
    site: Annotated[str | None, Option(help="resid_post (the default), attn_out or mlp_out.")] = None,
    source: Annotated[str | None, Option(help="donor; for a patch mean or zero; for a swap nothing.")] = None,
    examples: Annotated[str | None, Option(help="Swap in all answers, or only in the right ones.")] = None,
    strength: Annotated[float | None, Option(help="How far to push, in standard deviations.")] = None,
) -> Any:
    """None if no flag is given."""
    kinds: dict[Any, Any] = {al.Knockout: knockout, al.Patch: patch, al.Swap: swap, al.Steer: steer}
    chosen = [kind for kind, target in kinds.items() if target]
    options = {
        "layers": flags.numbers("--layers", layers),
        "heads": flags.numbers("--heads", heads),
        "queries": queries,
        "mode": mode,
        "site": site,
        "source": source,
        "examples": examples,
        "strength": strength,
    }
    given = {flag: value for flag, value in options.items() if value is not None}
    if not chosen and not given:
        return None
    if len(chosen) != 1:
        raise AnchorlensError(_CHOOSE_ONE)
    [kind] = chosen
    target = "direction" if kind is al.Steer else "span"
    accepted = [field for field in kind.__dataclass_fields__ if field != target]
    refused = sorted(given.keys() - accepted)
    if refused:
        raise AnchorlensError(
            f"--{kind.__name__.lower()} takes --{', --'.join(accepted)}, and not --{refused[0]}."
        )
    return kind(**{target: kinds[kind]}, **given)


def _with_intervention(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `_intervention`, and calls it with their value."""
    its_flags = inspect.signature(_intervention).parameters

    @wraps(command)
    def wrapped(study: Any, **given: Any) -> None:
        intervention = _intervention(**{name: given.pop(name) for name in its_flags})
        command(study, intervention=intervention, **given)

    study, folder, _, *other_flags = inspect.signature(command).parameters.values()
    wrapped.__signature__ = inspect.Signature([study, folder, *its_flags.values(), *other_flags])  # type: ignore[attr-defined]
    return wrapped


@on_a_run
@_with_intervention
def intervene(
    study: Any,
    folder: Path,
    intervention: Any,
    *,
    name: Name = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
) -> None:
    """Add a knockout, a patch, a swap or steering to a run. Repeat its flag for several spans at once."""
    if intervention is None:
        raise AnchorlensError(_CHOOSE_ONE)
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
    save_plot(result, folder / f"intervene-{_stem(result)}.png", output)


@on_a_run
@_with_intervention
def generate(
    study: Any,
    folder: Path,
    intervention: Any,
    *,
    name: Name = None,
    samples: Annotated[int, Option(help="How many responses each example gets.")] = 1,
    temperature: Annotated[
        float | None, Option(help="0 is greedy. By default 0 for one sample, and 1 for several.")
    ] = None,
    read_layer: Annotated[
        int | None, Option(help="The layer of the probe that gives p_right. By default two thirds up.")
    ] = None,
    dataset: flags.Datasets = None,
    limit: flags.Limit = None,
    output: flags.Picture = None,
    by: flags.By = None,
) -> None:
    """Have the model answer again, under an intervention or by sampling, and grade the new answers."""
    check_by(study, by)
    result = study.generate(
        intervention,
        name=name,
        samples=samples,
        temperature=temperature,
        read_layer=read_layer,
        datasets=dataset,
        limit=limit,
    )
    printing.print_table(
        result.curves[~result.curves["measure"].isin(["confidence", "p_right"])], printing.GENERATION
    )
    print("These are in percent or points, with 95% intervals.")
    printing.print_files(folder, "generations.parquet", "report.html")
    save_plot(result, folder / f"generate-{_stem(result)}.png", output, by=by)


def _stem(result: Any) -> str:
    """The condition's name, for that of a file. A minus sign is kept, since it tells two strengths apart."""
    name = re.sub(r"(?<= )-(?=\d)", "minus ", result.table["condition"][0])
    return re.sub(r"\W+", "-", name)[:60]

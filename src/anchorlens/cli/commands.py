"""The commands."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.settings import DEFAULT_MODEL, Settings

app = Typer(
    help="Shows where a language model's sense of being right comes from: the question or the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Each experiment's method of Study, and the start of its claims' names.
_EXPERIMENTS = {
    "token-patch": "token_patch",
    "answer-only": "answer_only",
    "saliency": "saliency",
    "idk": "idk",
}


@app.command()
def run(
    model: Annotated[str, Option(help="A hub name or a local folder.")] = DEFAULT_MODEL,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]DATA",
            help="A file, or popqa, triviaqa, hotpotqa, nq or a built-in set. Repeat for several. By default all built-in sets.",
        ),
    ] = None,
    limit: flags.Limit = None,
    seed: Annotated[int, Option(help="Seeds the sample and the random control.")] = Settings.seed,
    out: Annotated[Path | None, Option(help="The run folder. By default runs/MODEL-HASH.")] = None,
    reuse: Annotated[
        Path | None, Option(help="Another run folder whose answers and activations may be used.")
    ] = None,
    column: flags.Columns = None,
    prompt: Annotated[
        str, Option(help="short, chat, raw, or a template with {question}, in which \\n is a new line.")
    ] = Settings.prompt,
    chat: Annotated[bool, Option("--chat", help="Send the template through the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message, for chat prompts.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Let a reasoning model think first.")] = False,
    max_new_tokens: Annotated[
        int | None, Option(help="By default 16, or 64 for chat, or 1,024 with thinking.")
    ] = None,
    block: Annotated[str, Option(help="What to knock out: question, context or both.")] = Settings.block,
    mode: Annotated[str, Option(help="mask (before the softmax) or zero (after it).")] = Settings.mode,
    site: Annotated[str, Option(help="What is probed: resid_post, attn_out or mlp_out.")] = Settings.site,
    position: Annotated[str, Option(help="Where: answer, before_answer or last.")] = Settings.position,
    penalty: Annotated[float, Option(help="The probes' C. Smaller is stronger.")] = Settings.penalty,
    folds: Annotated[int, Option(help="Cross-fitting folds.")] = Settings.folds,
    probe_seed: Annotated[int, Option(help="Seeds the folds, and keeps the sample.")] = Settings.probe_seed,
    device: flags.Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate memory and disk, and load no weights.")
    ] = False,
) -> None:
    """From questions to the ΔP and accuracy figures. The same command carries on a stopped run."""
    given = locals() | {"prompt": prompt.replace("\\n", "\n")}
    settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__})
    loading = flags.loading(
        device=device,
        dtype=dtype,
        device_map=device_map,
        offload_folder=offload_folder,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    sources, columns = flags.named_data(data), flags.column_map(column)
    if dry_run:
        from anchorlens.data import load_sets
        from anchorlens.pipeline.estimate import estimate

        sets = load_sets(sources, limit=limit, seed=seed, columns=columns)
        print(f"{model} on {sum(len(one.questions) for one in sets.values()):,} questions needs about:")
        for item, count in estimate(model, sets, settings, **loading).items():
            print(f"  {item:<36}{printing.size(count):>12}")
        return
    out = out or flags.default_folder(model, settings, dtype, revision)
    study = al.run(
        model,
        sources,
        out=out,
        reuse=reuse,
        columns=columns,
        batch_tokens=batch_tokens,
        **asdict(settings),
        **loading,
    )
    if not study._workspace.progress.enabled:  # another rank does the talking
        return
    printing.print_table(study.overview, printing.OVERVIEW)
    if study.effects.empty:
        raise AnchorlensError(
            f"No data set has a probe, so there are no curves. The answers are in {out / 'examples.parquet'}."
        )
    print("Flips are the share of verdicts that knockout changes, in the later half of the layers.")
    printing.print_files(out, "delta_p.png", "accuracy.png", "report.html")


@app.command()
def inspect(
    source: Annotated[str, Argument(metavar="FILE", help="A file, or a set's name.")],
    column: flags.Columns = None,
) -> None:
    """Print the questions as read, one JSON object a line. Loads no model."""
    from anchorlens.data import load_sets

    for questions in load_sets(source, columns=flags.column_map(column)).values():
        for question in questions.questions:
            print(
                json.dumps(
                    {name: value for name, value in vars(question).items() if value is not None},
                    ensure_ascii=False,
                )
            )
        for note in questions.notes:
            print(f"Note: {note}", file=sys.stderr)


@app.command()
def plot(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Run folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The figure's file: .png, .pdf or .svg.")],
    figure: Annotated[str, Option(help="delta_p or accuracy.")] = "delta_p",
    verdict: Annotated[
        str, Option(help="Only examples whose first verdict was right or wrong, or all.")
    ] = "all",
) -> None:
    """Draw a figure with one panel a run. Loads no model."""
    flags.check_picture(output)
    check_choice("--figure", figure, ("delta_p", "accuracy"))
    draw = al.plot_delta_p if figure == "delta_p" else al.plot_accuracy
    _save(draw([al.load(folder) for folder in folders], verdict=verdict), output)


@app.command()
def report(
    folder: flags.Folder,
    output: Annotated[Path | None, Option("--output", "-o", help="By default DIR/report.html.")] = None,
) -> None:
    """Write the report again. Loads no model."""
    print(f"Wrote {al.load(folder).report(output)}")


@app.command()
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
    result = open_study(**locals()).patch(
        span=span or "question",
        site=site or "resid_post",
        source=source,
        readout=readout,
        read_layer=read_layer,
        datasets=dataset,
        limit=limit,
    )
    printing.print_files(folder, "patches.parquet", "report.html")
    save_figures(result, folder / "patch.png", output)


@app.command()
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
    study = open_study(**locals())
    for name in names:
        check_choice("NAME", name, _EXPERIMENTS)
    methods = tuple(_EXPERIMENTS[name] for name in names)
    for method in methods:
        extra = {"layer": layer} if method == "saliency" else {}
        save_figures(getattr(study, method)(datasets=dataset, limit=limit, **extra), folder / f"{method}.png")
    printing.print_table(study.findings[study.findings["claim"].str.startswith(methods)], printing.FINDINGS)
    printing.print_files(folder, "report.html")


def open_study(**given: Any) -> Any:
    """The study that a command's flags name."""
    flags.check_picture(given.get("output"))
    names = ("device", "device_map", "offload_folder", "trust_remote_code", "batch_tokens")
    return al.load(
        given["folder"], model=given["model"], **flags.loading(**{name: given[name] for name in names})
    )


def save_figures(result: Any, *paths: Path | None) -> None:
    figure = result.plot()
    for path in filter(None, paths):
        _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    from anchorlens.store.files import write_file

    write_file(path, figure.savefig)
    print(f"Wrote {path}")

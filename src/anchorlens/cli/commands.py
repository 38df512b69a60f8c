"""The commands that make a run or read one."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.core.errors import AnchorlensError, check_choice, worded
from anchorlens.core.paths import user_path
from anchorlens.core.ranks import rank
from anchorlens.core.settings import DEFAULT_MODEL, PLANTED_ROWS, Settings


def example(
    out: Annotated[Path, Option(help="The folder to copy it to.")] = Path("runs/example"),
) -> None:
    """Copy the finished example to a run folder, with its figures and report. Downloads nothing."""
    study = al.load_example(out=out)
    if rank():  # another rank does the talking
        return
    printing.print_summary(study)
    printing.print_pictures(out)


def run(
    context: Context,
    model: flags.Model = DEFAULT_MODEL,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]DATA",
            help="A file, or popqa, triviaqa, hotpotqa, nq or a built-in set. Repeat for several. "
            "By default all built-in sets.",
        ),
    ] = None,
    limit: flags.Limit = None,
    seed: Annotated[int, Option(help="Seeds the sample and the random control.")] = Settings.seed,
    out: flags.Out = None,
    reuse: Annotated[
        Path | None, Option(help="Another run folder whose answers and activations may be used.")
    ] = None,
    column: flags.Columns = None,
    encoding: flags.Encoding = None,
    prompt: Annotated[
        str, Option(help="short, chat, raw, or a template with {question}, in which \\n is a new line.")
    ] = Settings.prompt,
    chat: Annotated[bool, Option("--chat", help="Send the template through the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message, for chat prompts.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Let a reasoning model think first.")] = False,
    add_bos: Annotated[bool, Option("--add-bos", help="Open prompts with BOS on any model.")] = False,
    max_new_tokens: Annotated[
        int | None, Option(help="By default 16, or 64 for chat, or 1,024 with thinking.")
    ] = None,
    block: Annotated[str, Option(help="What to knock out: question, context or both.")] = Settings.block,
    mode: Annotated[str, Option(help="mask (before the softmax) or zero (after it).")] = Settings.mode,
    site: Annotated[str, Option(help="What is probed: resid_post, attn_out or mlp_out.")] = Settings.site,
    position: Annotated[
        str, Option(help="Where: answer, before_answer, last or mean. Sentences take mean.")
    ] = Settings.position,
    penalty: Annotated[
        float, Option(help="The probes' C. Smaller is stronger. Sentences take 0.001.")
    ] = Settings.penalty,
    folds: Annotated[int, Option(help="Cross-fitting folds.")] = Settings.folds,
    probe_seed: Annotated[int, Option(help="Seeds the folds, and keeps the sample.")] = Settings.probe_seed,
    probe: flags.Probe = Settings.probe,
    probe_dataset: flags.ProbeDataset = None,
    reader: flags.Reader = Settings.reader,
    sources: Annotated[bool, Option(help="Measure where the probe's signal comes from.")] = True,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
    tensor_parallel: flags.TensorParallel = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate memory and disk, and load no weights.")
    ] = False,
) -> None:
    """From questions to a verdict, the figures and a report. The same command carries on a stopped run."""
    given: dict[str, Any] = locals() | {"prompt": prompt.replace("\\n", "\n")}
    settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__})
    loading = flags.loading(given)
    files = flags.named_data(data)
    columns = flags.column_map(column)
    if dry_run:
        from anchorlens.data import load_sets
        from anchorlens.pipeline.estimate import estimate
        from anchorlens.pipeline.sentences import with_sentences

        sets = with_sentences(load_sets(files, limit=limit, seed=seed, columns=columns, encoding=encoding))
        for name, question_set in sets.items():
            for note in question_set.notes:
                print(worded(f"Note: {name}: {note}"), file=sys.stderr)
        n_questions = sum(len(question_set.questions) for question_set in sets.values())
        print(f"{model} on {n_questions:,} questions needs about:")
        for item, count in estimate(model, sets, settings, sources=sources, **loading).items():
            print(f"  {item:<36}{printing.size(count):>12}")
        return
    out = out or flags.default_folder(model, settings, dtype, revision, *filter(None, [probe_dataset]))
    study = al.run(
        model,
        files,
        sources=sources,
        out=out,
        reuse=reuse,
        columns=columns,
        encoding=encoding,
        probe_dataset=probe_dataset,
        **flags.typed_settings(context, settings),
        **loading,
    )
    if rank():  # another rank does the talking
        return
    printing.print_summary(study)
    printing.print_table(study.overview, printing.OVERVIEW)
    if study.effects.empty:
        raise AnchorlensError(
            f"No data set has a probe, so there are no curves. The answers are in {out / 'examples.parquet'}."
        )
    print(
        "Flips are the share of the probe's guesses that hiding words changes, in the later half of the layers."
    )
    printing.print_pictures(out)


def calibrate(
    model: flags.Model = DEFAULT_MODEL,
    out: flags.Out = None,
    limit: Annotated[int, Option(help="The most rows in each planted set.")] = PLANTED_ROWS,
    seed: Annotated[int, Option(help="Seeds the pairs, the made-up words and the donors.")] = Settings.seed,
    prompt: Annotated[str, Option(help="As for run.")] = Settings.prompt,
    probe: Annotated[str, Option(help="As for run.")] = Settings.probe,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
    tensor_parallel: flags.TensorParallel = None,
) -> None:
    """Check the method on a model: plant three known sources, and show what flips and shares recover."""
    loading = flags.loading(locals())
    chosen: dict[str, Any] = {
        "limit": limit,
        "seed": seed,
        "prompt": prompt.replace("\\n", "\n"),
        "probe": probe,
    }
    out = out or flags.default_folder(model, Settings(**chosen), dtype, revision, "calibrate")
    result = al.calibrate(model, out=out, **chosen, **loading)
    if rank():  # another rank does the talking
        return
    sentences = result.table.filter(like="sentence_").rename(
        columns=lambda name: name.removeprefix("sentence_")
    )
    for title, table in (("Bare answers", result.table), ("Sentences", result.table.assign(**sentences))):
        printing.print_paragraph(f"{title}:")
        printing.print_table(table, printing.CALIBRATION)
    printing.print_paragraph(
        f"These are for layers {result.table['first_layer'][0]} to {result.table['last_layer'][0]}, the middle third. "
        "Ideally the planted source has a share of 1, and it counts as recovered from 0.85 to 1.15. By the flip rule, "
        "no example of Answer should be Q-anchored, and all of the others should. A sentence shows the subject "
        "again, so knockout removes less there."
    )
    printing.print_pictures(out)


def inspect(
    source: Annotated[str, Argument(metavar="FILE", help="A file, or a set's name.")],
    column: flags.Columns = None,
    encoding: flags.Encoding = None,
) -> None:
    """Print the questions as read, one JSON object per line. Loads no model."""
    from anchorlens.data import load_sets

    sets = load_sets(source, columns=flags.column_map(column), encoding=encoding)
    prints_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    for question_set in sets.values():
        for question in question_set.questions:
            print(json.dumps(question.given(), ensure_ascii=not prints_unicode))
        for note in question_set.notes:
            print(worded(f"Note: {note}"), file=sys.stderr)


def label(
    source: Annotated[str, Argument(metavar="FILE", help="A file of questions, responses and gold answers.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .csv, .jsonl or .parquet file. By default it prints JSON lines."),
    ] = None,
    reader: flags.Reader = Settings.reader,
    column: flags.Columns = None,
    encoding: flags.Encoding = None,
) -> None:
    """Grade responses, and find their answers and subjects. Loads no model under study."""
    if output:
        check_choice("The ending of --output", output.suffix.lower(), printing.TABLE_FORMATS)
        source_file = user_path(source)
        if output.exists() and source_file.exists() and output.samefile(source_file):
            raise AnchorlensError(
                "--output is the input file, whose other columns would be lost. Choose another."
            )
    table = al.label(source, reader=reader, columns=flags.column_map(column), encoding=encoding)
    printing.save_table(table, output)
    right = table["correct"].sum()
    graded = table["correct"].count()
    print(f"{right:,} of {graded:,} graded responses are right, in {len(table):,} rows.", file=sys.stderr)


def plot(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Run folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The figure's file: .png, .pdf or .svg.")],
    figure: Annotated[str, Option(help="delta_p, accuracy, sources or patch.")] = "delta_p",
    verdict: Annotated[
        str, Option(help="Only examples whose first verdict was right or wrong, or all.")
    ] = "all",
    condition: Annotated[
        str, Option(help="Whose ΔP is drawn, such as random or an intervention's name.")
    ] = "knockout",
    grouped_by: Annotated[str, Option(help="The condition whose flips make the groups.")] = "knockout",
    by: flags.By = None,
    dataset: flags.Datasets = None,
    width: Annotated[float | None, Option(help="In inches, such as 3.25 for one column of a paper.")] = None,
) -> None:
    """Draw a figure with one panel per run. Loads no model."""
    flags.check_picture(output)
    check_choice("--figure", figure, ("delta_p", "accuracy", "sources", "patch"))
    draw: Any
    groups: dict[str, Any] = {"grouped_by": grouped_by, "verdict": verdict}
    if figure in ("sources", "patch"):
        if (verdict, condition, grouped_by) != ("all", "knockout", "knockout"):
            raise AnchorlensError(
                f"--figure {figure} has no groups by flips, so it takes no --verdict, --condition or --grouped-by."
            )
        draw = al.plot_sources if figure == "sources" else al.plot_patch
    elif figure == "accuracy":
        if condition != "knockout":
            raise AnchorlensError(
                "Accuracy is that of the original answers: choose its groups with --grouped-by."
            )
        draw = partial(al.plot_accuracy, **groups)
    else:
        draw = partial(al.plot_delta_p, condition=condition, **groups)
    studies = [al.load(folder) for folder in folders]
    printing.save_figure(draw(studies, by=by, datasets=dataset, figsize=width), output)


def report(
    folder: flags.Folder,
    output: Annotated[Path | None, Option("--output", "-o", help="By default DIR/report.html.")] = None,
) -> None:
    """Write the report again. Loads no model."""
    print(f"Wrote {al.load(folder).report(output)}")

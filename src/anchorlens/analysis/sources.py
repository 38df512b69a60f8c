"""Where the probe's signal comes from: the answer, the question, or their match. The measure is ours.

With z(q, a) the held-out probe's logit, the gap is the mean z of right answers less that of wrong ones, within
relations. A source's share is the part of that gap which is left when a donor supplies the other half:

    answer   = gap of z(donor's q, own a) / gap of z(q, a)
    question = gap of z(own q, donor's a) / gap of z(q, a)
    match    = 1 − answer − question

The donors of right and of wrong answers differ by chance, and a mixed input's logit carries its donor's. So the donor's
clean logit is a control variate: each gap loses the part that a regression on it explains.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from anchorlens.analysis.mixed_inputs import Mixer
from anchorlens.core.errors import Skip
from anchorlens.core.example import STATEMENT, Example
from anchorlens.core.results import Results, Runs, Tables, titled_notes
from anchorlens.engine.passes import Pass
from anchorlens.pipeline.analysis import NO_QUESTION, Analysis, Exhibit
from anchorlens.pipeline.donors import source_donors
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.pipeline.runner import Computed
from anchorlens.pipeline.shards import Shards
from anchorlens.pipeline.tasks import ReadActivations
from anchorlens.stats.estimates import Estimate, quotient
from anchorlens.stats.grid import Grid
from anchorlens.stats.tables import build, empty, of_type, usable
from anchorlens.visual.building import line_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, Style
from anchorlens.visual.words import NO_PROBE, what_to_run

SOURCES = ("answer", "question", "match")
LOGITS = ("z_clean", "z_knockout", "z_own_answer", "z_own_question", "z_donor")
SCORES = "source_scores"  # the table of logits by example
BY_LAYER = "sources"  # that of the shares by layer
LATER = "source_means"  # that of the shares over the later layers

_MANY = 10  # the percentage of a set above which a warning speaks up
_ESTIMATE_COLUMNS = of_type(
    float, "share low high knockout_share knockout_low knockout_high gap gap_low gap_high"
)
_ABOUT_EXAMPLES = {"n": "int64", "cut": str, "n_crossing": "int64"}
_BY_LAYER_COLUMNS = {"dataset": str, "layer": "int64", "source": str} | _ESTIMATE_COLUMNS | _ABOUT_EXAMPLES
_LATER_COLUMNS = {"dataset": str, "source": str} | _ESTIMATE_COLUMNS | _ABOUT_EXAMPLES

_NO_SIGNAL = "No layer has a signal that is clear enough to divide."


class Mix(NamedTuple):
    """An example's two mixed inputs: one with its own answer, and one with its own part of the prompt."""

    donor: Example
    own_answer: Pass
    own_part: Pass
    crosses_cut: bool = False  # whether one half says what the other should say alone


@dataclass(frozen=True, kw_only=True)
class Sources(Analysis):
    part: ClassVar[str] = "question"  # what is exchanged
    source_titles: ClassVar[dict[str, str]] = {
        "answer": "The answer alone",
        "question": "The question alone",
        "match": "Their match",
        "knockout": "Removed by knockout",
    }
    name = "sources"
    order = 10
    section = "main"
    tables = {SCORES: ("dataset",)}
    summaries = (BY_LAYER, LATER)
    result = BY_LAYER
    reuses_rows = True
    gets_probe_warnings = False  # `side_by_side` adds them, for each run
    title = "Where the signal comes from"
    caption = (
        "Our measure, not the paper's. The signal is how much higher the probe scores right answers than wrong "
        "ones. The answer's share is what is left of it after another example's question, and the question's "
        "is what is left with another example's answer. The rest needs both: it is their match. Knockout "
        "should remove about the question's share plus the match's, unless the responses restate the subject."
    )

    def obstacle(self, examples: ExampleSet) -> str | None:
        return NO_QUESTION if examples.kind == STATEMENT else None

    def mixer(self, examples: ExampleSet) -> Callable[[Example], Mix]:
        """Donors come from the whole set, so that an example's result does not depend on the sample."""
        donor_for = source_donors(examples.whole.examples, examples.settings.seed)
        mixer = Mixer(lambda: examples.runner.engine.adapter.tokenizer, examples.settings.position)

        def mix(example: Example) -> Mix:
            donor = donor_for(example)
            passes = mixer.mixed_pass(donor, example), mixer.mixed_pass(example, donor)
            return Mix(donor, *passes, mixer.crosses_cut(example))

        return mix

    def stored(self, results: Results, examples: ExampleSet) -> Tables | None:
        name = self.first_table()
        if name not in results.extras:
            return None
        scores = results.extras[name]
        rows = scores[(scores["dataset"] == examples.name) & scores["id"].isin(examples.rows["id"])]
        return {name: rows} if len(rows) == len(examples.rows) * len(examples.layers) else None

    def precompute(self, examples: ExampleSet, share: slice) -> None:
        with examples.runner.progress.timed(self.name):
            mixes = mix_with_donors(examples, self.mixer(examples))
            self._read_activations(examples, mixes.passes, mixes.shards[share])

    def run(self, examples: ExampleSet) -> Tables:
        """One row per example and layer, with the probe's logits. A skipped example has none."""
        with examples.runner.progress.timed(self.name):
            mixes = mix_with_donors(examples, self.mixer(examples))
            mixed = self._read_activations(examples, mixes.passes, mixes.shards)
            examples.say_skipped(self.name, mixes.skipped)
            logits = _logits(examples, mixes.donors, mixed)
        by_example = examples.rows[["dataset", "id"]].assign(
            donor=pd.Series(mixes.donors, dtype="string"), skipped=pd.Series(mixes.skipped, dtype="string")
        )
        table = by_example.loc[by_example.index.repeat(len(examples.layers))].reset_index(drop=True)
        table["layer"] = np.tile(examples.layers, len(by_example))
        for name, values in zip(LOGITS, logits, strict=True):
            table[name.replace("question", self.part)] = values[:, examples.layers].ravel()
        table["cut"] = "answer" if self.part == "question" else self.part
        table["crosses_cut"] = np.repeat(by_example.index.isin(mixes.crossing), len(examples.layers))
        return {self.first_table(): table}

    def _read_activations(self, examples: ExampleSet, passes: dict[int, Pass], shards: Shards) -> Computed:
        task = ReadActivations(examples.settings.site)
        label = f"{examples.name}: sources"
        return examples.runner.compute(task, passes, shards, step=self.name, label=label, delay=1)

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        return source_tables(results.examples, results.extras[SCORES])

    @classmethod
    def later_shares(cls, results: Results) -> pd.DataFrame:
        """The table of shares over the later layers, which has no rows if they are not measured."""
        return results.extras.get(cls.summaries[1], empty(_LATER_COLUMNS))

    @classmethod
    def confounded(cls, results: Results) -> dict[str, str]:
        return about_answer_shares(results)

    @classmethod
    def warnings(cls, results: Results) -> Iterator[str]:
        yield from cls.confounded(results).values()
        if cls.first_table() not in results.extras:
            return
        n_used = results.overview.set_index("dataset")["used"]
        scores = results.extras[cls.first_table()]
        for name, rows in scores[scores["layer"] == results.layers[0]].groupby("dataset", sort=False):
            n_measured = len(usable(rows))
            if 100 * (n_used[name] - n_measured) > _MANY * n_used[name]:
                causes = [f"{n:,} skipped: {reason}" for reason, n in rows["skipped"].value_counts().items()]
                if len(rows) < n_used[name]:
                    causes.append(f"a sample of {len(rows):,}")
                yield f"{name}: the sources rest on {n_measured:,} of {n_used[name]:,} examples ({'; '.join(causes)})."

    @classmethod
    def can_chart(cls, results: Results) -> bool:
        return cls.summaries[0] in results.extras

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return cls.side_by_side([(results.model_name, results)])

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        """Under the model's full name, like the charts beside it."""
        if cls.can_chart(results):
            yield Exhibit(
                cls.title, cls.caption, cls.side_by_side([(results.record["model"]["name"], results)])
            )

    @classmethod
    def side_by_side(cls, runs: Runs) -> Chart:
        models = []
        notes = []
        for title, results in runs:
            table = results.extras.get(cls.summaries[0], empty(_BY_LAYER_COLUMNS))
            shown = sets_in(table)
            restating = [text for name, text in cls.confounded(results).items() if name in shown]
            notes += titled_notes(runs, title, [*probe_notes(results, shown), *restating])
            models.append((title, table))
        sets = [name for _, results in runs for name in results.probed()]
        return sources_chart(models, sets, cls).with_notes(notes)


# The passes


class Mixes(NamedTuple):
    """By row of the set. Pass 2·row has the row's own answer, and pass 2·row + 1 its own question."""

    donors: dict[int, str]
    skipped: dict[int, str]
    passes: dict[int, Pass]
    shards: Shards
    crossing: list[int]  # the rows in which one half says what the other should say alone


def mix_with_donors(examples: ExampleSet, mixer: Callable[[Example], Mix]) -> Mixes:
    whole = examples.whole
    n_ctx = examples.model.get("n_ctx") or examples.runner.engine.adapter.n_ctx

    def fitting_mix(example: Example) -> Mix:
        mix = mixer(example)
        if max(len(mix.own_answer.tokens), len(mix.own_part.tokens)) > n_ctx:
            raise Skip("with the donor's tokens it would not fit the model's context")
        return mix

    mixed, skipped = examples.prepare(fitting_mix)
    passes = {}
    numbers_by_prompt = defaultdict(list)
    for row, mix in mixed.items():
        passes[2 * row] = mix.own_answer
        passes[2 * row + 1] = mix.own_part
        numbers_by_prompt[mix.donor.id].append(2 * row)
        numbers_by_prompt[examples.examples[row].id].append(2 * row + 1)
    # Passes go with the shard of their prompt, which is then computed once. The last shard's may still be there.
    shards = []
    for rows in reversed(whole.shards):
        shard = []
        for row in rows:
            shard += sorted(
                numbers_by_prompt[whole.examples[row].id], key=lambda number: passes[number].tokens
            )
        shards.append(shard)
    donors = {row: mix.donor.id for row, mix in mixed.items()}
    crossing = [row for row, mix in mixed.items() if mix.crosses_cut]
    return Mixes(donors, skipped, passes, shards, crossing)


def _logits(
    examples: ExampleSet, donors: dict[int, str], mixed: Computed
) -> Float[np.ndarray, "5 example layer"]:
    """In the order of `LOGITS`, and NaN for a row with no donor."""
    assert examples.probes is not None
    logits = np.full((len(LOGITS), len(examples.rows), examples.n_layers), np.nan)
    if not donors:
        return logits
    whole = examples.whole
    rows = sorted(donors)
    fold = examples.rows["fold"].to_numpy(int)[rows]
    whole_ids = pd.Index(whole.rows["id"])
    rows_in_whole = whole_ids.get_indexer(examples.rows["id"][rows])
    donor_rows = whole_ids.get_indexer(pd.Index([donors[row] for row in rows]))
    for layer in examples.layers:
        clean = whole.read("clean", layer)
        knockout = whole.read("knockout", layer)
        mixes = mixed.layer(layer)
        inputs = [clean[rows_in_whole], knockout[rows_in_whole], mixes[0::2], mixes[1::2], clean[donor_rows]]
        for index, activations in enumerate(inputs):
            logits[index, rows, layer] = examples.probes.logit(layer, fold, activations)
    return logits


# The shares


def source_tables(examples: pd.DataFrame, scores: pd.DataFrame, pooled: range | None = None) -> Tables:
    """The shares by layer, and those of the mean logit over the `pooled` layers: by default the later half."""
    by_layer = []
    means = []
    for name in examples["dataset"].unique():
        set_scores = scores[scores["dataset"] == name]
        if set_scores.empty:
            continue
        layers = np.sort(set_scores["layer"].unique())
        n_crossing = set_scores.loc[set_scores["crosses_cut"], "id"].nunique()
        about_cut = {"cut": set_scores["cut"].iloc[0], "n_crossing": n_crossing}
        for source, columns in _set_shares(examples[examples["dataset"] == name], set_scores, pooled).items():
            key = {"dataset": name, "source": source} | about_cut
            by_layer.append(
                key | {"layer": layers} | {column: values[:-1] for column, values in columns.items()}
            )
            means.append(key | {column: values[-1:] for column, values in columns.items()})
    return {BY_LAYER: build(by_layer, _BY_LAYER_COLUMNS), LATER: build(means, _LATER_COLUMNS)}


class Signal(NamedTuple):
    """One set's gap and its parts. Each has a column per layer, then one for the pooled layers."""

    gap: Estimate
    parts: dict[str, Estimate]  # by source
    removed: Estimate  # by knockout
    has_share: Bool[np.ndarray, " column"]  # whether the gap is clear enough to divide


def divide_signal(examples: pd.DataFrame, scores: pd.DataFrame, pooled: range | None = None) -> Signal | None:
    """The signal among these `examples`, which may be only part of the set that has these `scores`.

    It is None if none of them was measured. Rows with no relation count as one relation.
    """
    measured = usable(scores[scores["id"].isin(examples["id"])])
    if measured.empty:
        return None
    grid = Grid(scores["dataset"].iloc[0], examples[examples["id"].isin(measured["id"])], scores["layer"])
    layers = pooled or grid.later
    logits = [np.column_stack([z, z[:, layers].mean(axis=1)]) for z in grid.spread(measured, LOGITS).values()]
    *own_logits, donor_logits = logits
    relation = grid.examples["relation"].fillna("")
    cells = list(zip(relation, grid.correct, strict=True))
    width = donor_logits.shape[1]
    gaps = grid.bootstrap.gap(np.hstack(logits), grid.correct, relation)
    *raw_gaps, donor_gap = (
        gaps.take(slice(index * width, (index + 1) * width)) for index in range(len(logits))
    )
    clean, knockout, answer, question = (
        raw_gap - grid.bootstrap.slope(z, donor_logits, cells) * donor_gap
        for z, raw_gap in zip(own_logits, raw_gaps, strict=True)
    )
    tested = clean.against_chance()
    # Among dozens of layers, one would often have a gap by chance alone.
    has_share = (tested.interval().low > 0) & tested.any_above_zero()
    parts = {"answer": answer, "question": question, "match": clean - answer - question}
    return Signal(clean, parts, clean - knockout, has_share)


def _set_shares(
    examples: pd.DataFrame, scores: pd.DataFrame, pooled: range | None
) -> dict[str, dict[str, Any]]:
    """For each source, its columns: an entry per layer, then one for the pooled layers."""
    signal = divide_signal(examples, scores, pooled)
    if signal is None:
        n_entries = scores["layer"].nunique() + 1
        absent = dict.fromkeys(_ESTIMATE_COLUMNS, np.full(n_entries, np.nan)) | {
            "n": np.zeros(n_entries, int)
        }
        return dict.fromkeys(SOURCES, absent)

    def share(part: Estimate, *names: str) -> dict[str, np.ndarray]:
        value, low, high, _ = quotient(part, signal.gap)
        return {
            name: np.where(signal.has_share, values, np.nan)
            for name, values in zip(names, (value, low, high), strict=True)
        }

    gap = signal.gap.against_chance().interval()
    beside = share(signal.removed, "knockout_share", "knockout_low", "knockout_high")
    beside |= {"gap": gap.value, "gap_low": gap.low, "gap_high": gap.high, "n": gap.n}
    return {source: share(part, "share", "low", "high") | beside for source, part in signal.parts.items()}


def about_answer_shares(results: Results) -> dict[str, str]:
    """A sentence for each set in which the answer's share of the signal does not mean what it says."""
    if LATER not in results.extras:
        return {}
    warnings = {}
    for row in results.extras[LATER].drop_duplicates("dataset").to_dict("records"):
        name = row["dataset"]
        are_many = 100 * row["n_crossing"] > _MANY * row["n"] > 0
        if are_many and row["cut"] == "response":
            warnings[name] = (
                f"{name}: {row['n_crossing']:,} responses repeat words of the question before the probed token. An "
                "earlier release cut them at the response's start, so the answer's share includes their match. To cut "
                "at the exact answer, run into a new folder and name this one with reuse."
            )
        elif are_many:
            warnings[name] = (
                f"{name}: {row['n_crossing']:,} responses name their answer before the exact answer, or repeat words "
                "of the question after it and before the probed token. So the answer's or the question's share "
                "includes their match."
            )
        elif results.record["settings"]["position"] == "before_answer":
            warnings[name] = (
                f"{name}: the probe reads the token before the answer, so the answer can have no share."
            )
    return warnings


# The chart


def sources_chart(
    models: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str], kind: type[Sources] = Sources
) -> Chart:
    """`models` holds a title and a table of sources for each model. `sets` fixes the colours, as in other charts."""
    is_one_model = len(models) == 1
    tables = [(model, _with_knockout(table)) for model, table in models]
    y = _share_axis([table for _, table in tables])

    not_measured = f"This run has no sources. {what_to_run('sources')}" if sets else NO_PROBE
    panels = []
    for model, table in tables:
        for source, source_title in kind.source_titles.items():
            panel = line_panel(
                source_title if is_one_model else f"{model}\n{source_title}",
                table,
                "share",
                y=y,
                by="source",
                styles={source: Style(source_title)},
                band=("low", "high"),
                why_empty=not_measured if table.empty else _NO_SIGNAL,
            )
            panels.append(replace(panel, run=model, levels=[] if panel.is_empty else [0, 1]))

    if is_one_model:
        arrangement = Arrangement(max_columns=2, panel_size=(2.35, 1.25), share_y=True, bottom_margin=0.5)
    else:
        arrangement = Arrangement(max_columns=4, panel_size=(2.5, 1.6), share_y=True, bottom_margin=0.5)
    shown_sets = {dataset for _, table in tables for dataset in sets_in(table)}
    return Chart(
        panels,
        heading=models[0][0] if is_one_model else "",
        legend=split_legend([dataset for dataset in dict.fromkeys(sets) if dataset in shown_sets]),
        why_missing="no layer has a signal that is clear enough to divide",
        arrangement=arrangement,
        sets=sets,
    )


def _with_knockout(table: pd.DataFrame) -> pd.DataFrame:
    """The table with what knockout removes as a fourth source."""
    names = {"knockout_share": "share", "knockout_low": "low", "knockout_high": "high"}
    by_layer = table.drop_duplicates(["dataset", "layer"])
    removed = by_layer[["dataset", "layer", *names]].rename(columns=names)
    return pd.concat([table, removed.assign(source="knockout")], ignore_index=True)


def _share_axis(tables: Sequence[pd.DataFrame]) -> Axis:
    """Every share is in view. A band can be many times as wide where the signal is faint, and may leave the frame."""
    shares = [0.0, 1.0]
    for table in tables:
        shares += table["share"].dropna().tolist()
    return Axis("Share of signal", limits=(min(shares) - 0.15, max(shares) + 0.15))

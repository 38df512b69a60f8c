"""What the patch and knockout sweeps share: an edit in each window of layers alone, its mean effect, and the chart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, ClassVar, NamedTuple, get_args

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example
from anchorlens.core.remembering import remembered
from anchorlens.core.results import Results, Runs, Tables, titled_notes
from anchorlens.core.settings import Span
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass
from anchorlens.engine.readouts import Readout
from anchorlens.patching.measure import sweep
from anchorlens.patching.measured import Measured
from anchorlens.pipeline.analysis import Exhibit
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.pipeline.shards import SMALL_SHARD
from anchorlens.pipeline.tasks import Task
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.pathways import delta_p
from anchorlens.stats.tables import Columns, build, of_type, split_by, usable
from anchorlens.store.cache import Tensors
from anchorlens.visual.building import empty_chart, line_panel, sets_in, split_legend
from anchorlens.visual.chart import DASH_DOT, DASHED, DOTTED, SOLID, Arrangement, Axis, Chart, Panel, Style
from anchorlens.visual.lettering import shorten
from anchorlens.visual.words import ANSWER_CHANGE, DELTA_P

RESULT_COLUMNS = of_type(float, "before after delta") | of_type("string", "pathway group skipped")
MEAN_COLUMNS = {"n": "int64"} | of_type(float, "delta delta_low delta_high")

_PATHWAY_WORDS = {"all": "", "Q": "Q-anchored examples", "A": "A-anchored examples"}
# Plain dashes come late: in the other charts they mean A-anchored.
_DASHES = (SOLID, DOTTED, DASH_DOT, (9, 2), (1, 3.5), (4, 1.2, 1, 1.2, 1, 1.2), DASHED)


@dataclass(frozen=True)
class SweepWindows(Task[Pass]):
    """Each pass's score with no edit, and then with its edit in each window alone."""

    step: str
    readout: Readout
    windows: list[list[int]]

    @property
    def kind(self) -> str:
        return self.step

    def compute(self, engine: Engine, items: list[Pass]) -> Tensors:
        return {"scores": sweep(engine, items, self.windows, self.readout)}

    def released_inputs(self, items: list[Pass]) -> object:
        return [[self.readout, self.windows], items]


class _PanelRows(NamedTuple):
    model: str
    key: dict[str, Any]  # the values of the sweep's `panel_columns`
    pathway: str
    rows: pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class Sweep(Measured):
    """Sweeps with equal `panel_columns` are compared in one panel, where the `line_columns` tell them apart."""

    extra_splits = ("pathway",)
    has_pathways = True
    panel_columns: ClassVar[tuple[str, ...]]
    line_columns: ClassVar[tuple[str, ...]]
    layer_column: ClassVar[str]
    curve_columns: ClassVar[Columns]

    @classmethod
    def line_name(cls, row: Any) -> str:
        raise NotImplementedError

    @classmethod
    def panel_order(cls, curves: pd.DataFrame) -> pd.Series:
        raise NotImplementedError

    @classmethod
    def layer_label(cls, key: dict[str, Any]) -> str:
        raise NotImplementedError

    @classmethod
    def edit_words(cls, key: dict[str, Any]) -> str:
        raise NotImplementedError

    @classmethod
    def panel_caveats(cls, key: dict[str, Any], rows: pd.DataFrame) -> dict[str, str]:
        """Lines for a panel's title, each with the sentence that explains it under the figure."""
        return {}

    @classmethod
    def caption_of(cls, curves: pd.DataFrame) -> str:
        """The caption, with what only some sweeps need."""
        panels = split_by(curves, ("dataset", *cls.panel_columns))
        if any(len(rows.drop_duplicates(list(cls.line_columns))) > 1 for _, rows in panels):
            return f"{cls.caption} A set's lines in one panel are on the same examples."
        return cls.caption

    def swept_rows(
        self, examples: ExampleSet, step: str, edited: Callable[[Example], Pass], windows: Sequence[range]
    ) -> Iterator[tuple[Example, list[dict[str, Any]]]]:
        """Each example with its row for each window, or with one row that says why it was skipped."""
        measure = self.measure(examples)
        passes, skipped = examples.prepare(edited)
        task = SweepWindows(step, measure.readout, [list(window) for window in windows])
        scores = examples.compute(task, passes, SMALL_SHARD).by_item()
        examples.say_skipped(f"the {step.replace('_', ' ')}", skipped)
        pathways = None
        if examples.probes:
            pathways = examples.under_knockout("pathway")[:, self.verdict_layer(examples)]
        for row, example in sorted(enumerate(examples.examples), key=lambda pair: pair[1].token_ids):
            shared = examples.identify(row) | {"pathway": None if pathways is None else pathways[row]}
            if row in skipped:
                yield example, [shared | {"skipped": skipped[row]}]
                continue
            probabilities = measure.probability(scores[row].numpy())
            before = probabilities[0]
            after = probabilities[1:]
            deltas = delta_p(before, after) if self.readout == "probe" else 100 * (after - before)
            rows = []
            for layer, window in enumerate(windows):
                where = {self.layer_column: layer, "first_layer": window[0], "last_layer": window[-1]}
                rows.append(
                    shared | where | {"before": before, "after": after[layer], "delta": deltas[layer]}
                )
            yield example, rows

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        return {cls.summaries[0]: cls.mean_curves(results.extras[cls.first_table()])}

    def curves(self, results: Results, tables: Tables) -> pd.DataFrame:
        return self.paired_curves(tables[self.first_table()])

    @classmethod
    def mean_curves(cls, table: pd.DataFrame) -> pd.DataFrame:
        """The mean change for each sweep, pathway and layer. Skipped rows are left out."""
        blocks = []
        for key, rows in split_by(usable(table), cls.tables[cls.first_table()]):
            blocks += [key | means for means in cls._means(rows)]
        return build(blocks, cls.curve_columns)

    @classmethod
    def paired_curves(cls, table: pd.DataFrame) -> pd.DataFrame:
        """The curves over the examples that all sweeps of a panel have, so that its lines can be compared."""
        table = usable(table).reset_index(drop=True)
        is_shared = np.zeros(len(table), bool)
        for _, rows in split_by(table, ("dataset", *cls.panel_columns)):
            ids_by_line = [set(line["id"]) for _, line in split_by(rows, cls.line_columns)]
            is_shared[rows.index] = rows["id"].isin(set.intersection(*ids_by_line))
        return cls.mean_curves(table[is_shared])

    @classmethod
    @remembered
    def _saved_curves(cls, table: pd.DataFrame) -> pd.DataFrame:
        """For the report, which is written again at every save."""
        return cls.paired_curves(table)

    @classmethod
    def _means(cls, rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
        if rows.duplicated(["id", cls.layer_column]).any():
            dataset = rows["dataset"].iloc[0]
            raise AnchorlensError(f"The {cls.first_table()} of {dataset!r} repeat an example at a layer.")
        example_index, ids = pd.factorize(rows["id"], sort=True)
        layers, layer_index = np.unique(rows[cls.layer_column].to_numpy(dtype=int), return_inverse=True)

        def by_example_and_layer(values: pd.Series, fill: Any) -> np.ndarray:
            array = np.full((len(ids), len(layers)), fill)
            array[example_index, layer_index] = values.to_numpy(dtype=array.dtype, na_value=fill)
            return array

        bootstrap = Bootstrap(rows.groupby(example_index)["group"].first().fillna(pd.Series(ids)))
        delta = by_example_and_layer(rows["delta"], np.nan)
        pathways = ["Q", "A", "all"] if rows["pathway"].notna().any() else ["all"]
        for pathway in pathways:
            members = (
                None if pathway == "all" else by_example_and_layer(rows["pathway"].isin([pathway]), False)
            )
            mean = bootstrap.mean(delta, where=members).interval()
            yield {
                "pathway": pathway,
                cls.layer_column: layers,
                "n": mean.n,
                "delta": mean.value,
                "delta_low": mean.low.clip(min=-100),
                "delta_high": mean.high.clip(max=100),
            }

    @classmethod
    def can_chart(cls, results: Results) -> bool:
        return cls.first_table() in results.extras

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return cls.side_by_side([(results.model_name, results)])

    @classmethod
    def split_chart(cls, results: Results, by: str) -> Chart:
        return cls.side_by_side([(results.model_name, results)], by_pathway=True)

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        if not cls.can_chart(results):
            return
        caption = cls.caption_of(cls._saved_curves(results.extras[cls.first_table()]))
        yield Exhibit(cls.title, caption, cls.side_by_side([("", results)], curves_of=cls._saved_curves))

    @classmethod
    def side_by_side(
        cls,
        runs: Runs,
        *,
        by_pathway: bool = False,
        curves_of: Callable[[pd.DataFrame], pd.DataFrame] | None = None,
    ) -> Chart:
        """The sweeps of several runs. A note names any set that lacks a span."""
        models = []
        notes = []
        sets = []
        for title, results in runs:
            table = results.extras[cls.first_table()]
            if by_pathway and table["pathway"].isna().all():
                raise AnchorlensError(f"{title} has no probe for these sets, and so no pathways.")
            curves = (curves_of or cls.paired_curves)(table)
            models.append((title, curves))
            sets += [*results.probed(), *sets_in(table)]
            if by_pathway or (table["readout"] == "probe").any():
                notes += titled_notes(runs, title, probe_notes(results, sets_in(table)))
            spans = table[["dataset", "span"]].drop_duplicates().merge(curves, how="left")
            undrawn = spans[spans["n"].isna()].itertuples()
            lacking = [f"{row.dataset}: no example is drawn for the {row.span}." for row in undrawn]
            notes += titled_notes(runs, title, lacking)
        return cls.curves_chart(models, sets, by_pathway=by_pathway).with_notes(notes)

    @classmethod
    def curves_chart(
        cls, models: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str], *, by_pathway: bool = False
    ) -> Chart:
        """`models` holds a title and the paired curves of each model. `sets` fixes the colours, as in other charts."""
        pathways = ["Q", "A"] if by_pathway else ["all"]
        parts = []
        for model, curves in models:
            for key, rows in split_by(cls._named_and_sorted(curves), cls.panel_columns):
                parts += [
                    _PanelRows(model, key, pathway, rows[rows["pathway"] == pathway]) for pathway in pathways
                ]
        if not parts:
            return empty_chart(cls.first_table().capitalize(), "No example could be used for every span.")

        all_rows = pd.concat([part.rows for part in parts])
        line_names = all_rows.sort_values("span_order", kind="stable")["line"].unique()
        styles = {name: Style(name, dashes) for name, dashes in zip(line_names, cycle(_DASHES))}
        shown_sets = [dataset for dataset in dict.fromkeys(sets) if dataset in sets_in(all_rows)]
        max_columns = 3 if len(parts) % 3 == 0 and not by_pathway else 2
        caveats: dict[str, str] = {}
        for part in parts:
            caveats |= cls.panel_caveats(part.key, part.rows)
        return Chart(
            [cls._panel(part, styles) for part in parts],
            legend=split_legend(shown_sets, styles),
            definitions=list(caveats.values()),
            arrangement=Arrangement(max_columns=max_columns, side_margin=0.9),
            sets=sets,
        )

    @classmethod
    def _named_and_sorted(cls, curves: pd.DataFrame) -> pd.DataFrame:
        """The curves with each line's name, in an order that does not depend on which sweep ran first."""
        named = curves.assign(
            line=[cls.line_name(row) for row in curves.itertuples()],
            span_order=[get_args(Span).index(span.split("+")[0]) for span in curves["span"]],
            panel_order=cls.panel_order(curves),
        )
        return named.sort_values(
            ["readout", "read_layer", "panel_order"], ascending=[False, True, True], kind="stable"
        )

    @classmethod
    def _panel(cls, part: _PanelRows, styles: dict[str, Style]) -> Panel:
        readout = part.key["readout"]
        edit = cls.edit_words(part.key)
        if readout == "probe":
            edit += f", probe at layer {part.key['read_layer']}"
        elif part.pathway != "all":
            edit += f", pathways at layer {part.key['read_layer']}"
        subject = ", ".join(filter(None, [part.model, _PATHWAY_WORDS[part.pathway]]))
        line_names = part.rows["line"].unique()
        title_lines = [
            subject,
            line_names[0] if len(line_names) == 1 else "",  # several are told apart in the legend
            edit,
            f"n = {_sample_sizes(part.rows)}",
            *cls.panel_caveats(part.key, part.rows),
        ]
        panel = line_panel(
            "\n".join(filter(None, title_lines)),
            part.rows,
            "delta",
            y=Axis(DELTA_P if readout == "probe" else ANSWER_CHANGE),
            by="line",
            styles=styles,
            step=cls.layer_column,
            x_label=cls.layer_label(part.key),
            levels=[0],
            y_group=readout,  # so that panels can be compared by eye
        )
        return replace(panel, run=part.model, reads_probe=readout == "probe" or part.pathway != "all")


def _sample_sizes(rows: pd.DataFrame) -> str:
    sizes = rows.groupby("dataset", sort=False)["n"].max()
    if len(sizes) <= 1:
        return f"{max(sizes, default=0):,}"
    return ", ".join(f"{n:,} ({shorten(str(dataset), 20)})" for dataset, n in sizes.items())

"""The result of a search for heads."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis import heads as analysis
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.example import from_table
from anchorlens.core.results import Experiment, Results
from anchorlens.core.settings import Verdict, check_integer
from anchorlens.patching.prompt import attention_of
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.visual.html import Html


class Circuit(Experiment):
    """The heads that carry a span, from `Study.heads`.

    Attributes:
        table: A row per `dataset`, `verdict`, `layer` and `head`. `effect` is the head's part of the full knockout's
            change in the probe's logit, or in the answer's log-probability, with its 95% interval in `low` and `high`.
            `exact` is the change when that head alone is knocked out, or NaN if it was not checked.
            `held_out` is the same, on only those examples that did not help to choose the head.
        curves: The `share` of the full effect that the "top" `k` heads give together on examples that did not
            choose them, and that of `k` "random" heads.
        checks: A row per map: the effects' `total` beside the `full` knockout, and their `agreement` with `exact`.
        warnings: A sentence for each check that failed.
    """

    def __init__(
        self,
        tables: dict[str, pd.DataFrame],
        draw: Callable[..., Figure],
        results: Results,
        model: RecordedModel,
    ) -> None:
        self._scores, self._examples, self._model = tables[analysis.SCORES], results.examples, model
        super().__init__(tables[analysis.HEADS], draw, curves=analysis.head_curves(self._scores))
        self.checks = analysis.head_checks(self.table).drop(columns=[*analysis.CIRCUIT, "has_intervals"])
        self.warnings = list(analysis.about_heads(self.table))

    def top(
        self, k: int = 3, *, dataset: str | None = None, verdict: Verdict | None = None
    ) -> list[tuple[int, int]]:
        """The `k` heads that give most of the effect, as (layer, head) pairs for `Knockout(heads=...)`.

        They were chosen on these examples, so their effect on these is too high. `curves` is the fair figure.

        Args:
            k: How many.
            dataset: Needed if several sets were searched.
            verdict: Whose map to read. By default that of the "right" verdicts, which knockout changes most.
        """
        rows = self._map(dataset, verdict)
        return analysis.top_heads(rows, check_integer("k", k, 1, len(rows)))

    def attention(
        self,
        k: int = 3,
        *,
        id: str | int | None = None,
        dataset: str | None = None,
        verdict: Verdict | None = None,
    ) -> Html:
        """The attention of the `top` heads in circuitsvis, clean beside the span knocked out everywhere.

        `id` names the example. By default it is the one with the map's median effect.
        """
        first, heads = (
            self._map(dataset, verdict).iloc[0],
            sorted(self.top(k, dataset=dataset, verdict=verdict)),
        )
        if id is None:
            scores = self._scores[
                self._scores[["dataset", "verdict"]].eq(first[["dataset", "verdict"]]).all(axis=1)
            ]
            id = (
                scores.dropna(subset="full")
                .sort_values("full")["id"]
                .pipe(lambda ids: ids.iloc[len(ids) // 2])
            )
        rows = self._examples[
            (self._examples["dataset"] == first["dataset"]) & self._examples["skipped"].isna()
        ]
        for example in from_table(rows[rows["id"] == str(id)]):
            end = replace(example, probe_position=max(example.answer_positions))
            if keys := tuple(end.span(first["span"].split("+"))):
                engine, shown = self._model.engine(), replace(example, blocked_positions=keys)
                chosen = f"among the {k} that carry most of the knockout's effect on {first['dataset']}"
                views = [
                    attention_of(
                        engine, shown, layer, [head for _, head in own], self._model.name, chosen=chosen
                    )
                    for layer, own in groupby(heads, lambda pair: pair[0])
                ]
                return sum(views[1:], replace(views[0], title="Attention of the top heads"))
        raise AnchorlensError(f"{first['dataset']} has no usable example {id!r} with that span.")

    def _map(self, dataset: str | None, verdict: Verdict | None) -> pd.DataFrame:
        names = self.table["dataset"].unique().tolist()
        if dataset is not None or len(names) > 1:
            check_choice("dataset", dataset, names)
        rows = self.table[self.table["dataset"] == (dataset or names[0])]
        verdicts = rows["verdict"].unique().tolist()
        check_choice("verdict", verdict := verdict or ("all" if "all" in verdicts else "right"), verdicts)
        return rows[rows["verdict"] == verdict]

    def __repr__(self) -> str:
        return f"<Circuit with {len(self.table):,} rows: see .table, .plot(), .top() and .attention()>"

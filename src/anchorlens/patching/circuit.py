"""The result of a search for heads."""

from dataclasses import replace
from itertools import groupby

import pandas as pd

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.example import Example, from_table
from anchorlens.core.results import Experiment
from anchorlens.core.settings import Verdict, check_integer
from anchorlens.patching.heads import CIRCUIT, about_heads, head_checks, top_heads
from anchorlens.patching.prompt import attention_of
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.stats.tables import usable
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

    def __init__(self, search: Experiment, model: RecordedModel) -> None:
        results = search._results
        assert results is not None
        super().__init__(search.table, search._draw, curves=results.extras["head_curves"], results=results)
        self._scores = results.extras["head_scores"]
        self._examples = results.examples
        self._model = model
        self.checks = head_checks(self.table).drop(columns=[*CIRCUIT, "has_intervals"])
        self.warnings = list(about_heads(self.table))

    def top(
        self, k: int = 3, *, dataset: str | None = None, verdict: Verdict | None = None
    ) -> list[tuple[int, int]]:
        """The `k` heads that give most of the effect, as (layer, head) pairs for `Knockout(heads=...)`.

        They go furthest in the direction of the full knockout, so a larger head of the other sign is not among them.
        They were chosen on these examples, so their effect on these is too high. `curves` is the fair figure.

        Args:
            k: How many.
            dataset: Needed if several sets were searched.
            verdict: Whose map to read. By default that of the "right" verdicts, which knockout changes most.
        """
        rows = self._map(dataset, verdict)
        return top_heads(rows, check_integer("k", k, 1, len(rows)))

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
        map_key = self._map(dataset, verdict).iloc[0]
        heads = sorted(self.top(k, dataset=dataset, verdict=verdict))
        example = self._blocked_example(map_key, self._median_example(map_key) if id is None else id)
        engine = self._model.engine()
        chosen = f"among the {k} that carry most of the knockout's effect on {map_key['dataset']}"
        views = []
        for layer, pairs in groupby(heads, lambda pair: pair[0]):
            in_layer = [head for _, head in pairs]
            views.append(attention_of(engine, example, layer, in_layer, self._model.name, chosen=chosen))
        return sum(views[1:], replace(views[0], title="Attention of the top heads"))

    def _median_example(self, map_key: pd.Series) -> str:
        in_map = self._scores[["dataset", "verdict"]].eq(map_key[["dataset", "verdict"]]).all(axis=1)
        ids = self._scores[in_map].dropna(subset="full").sort_values("full")["id"]
        return ids.iloc[len(ids) // 2]

    def _blocked_example(self, map_key: pd.Series, id: str | int) -> Example:
        rows = usable(self._examples, map_key["dataset"])
        for example in from_table(rows[rows["id"] == str(id)]):
            to_answers_end = replace(example, probe_position=max(example.answer_positions))
            if blocked := to_answers_end.span(map_key["span"].split("+")):
                return replace(example, blocked_positions=tuple(blocked))
        raise AnchorlensError(f"{map_key['dataset']} has no usable example {id!r} with that span.")

    def _map(self, dataset: str | None, verdict: Verdict | None) -> pd.DataFrame:
        names = self.table["dataset"].unique().tolist()
        if dataset is not None or len(names) > 1:
            check_choice("dataset", dataset, names)
        rows = self.table[self.table["dataset"] == (dataset or names[0])]
        verdicts = rows["verdict"].unique().tolist()
        if verdict is None:
            verdict = "all" if "all" in verdicts else "right"
        check_choice("verdict", verdict, verdicts)
        return rows[rows["verdict"] == verdict]

    def __repr__(self) -> str:
        return f"<Circuit with {len(self.table):,} rows: see .table, .plot(), .top() and .attention()>"

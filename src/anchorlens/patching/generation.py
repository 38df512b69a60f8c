"""Does an intervention change the model's answer, and not only the probe's verdict?"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Record, Results, Tables
from anchorlens.core.settings import check_integer, check_number
from anchorlens.patching.intervene import as_intervention, check_name
from anchorlens.patching.user_function import Function, in_call
from anchorlens.pipeline.analysis import Analysis, Draft, Exhibit, applies_to_none, needs_short_answers
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Intervention, Knockout, Patch, Swap
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.new_answers import NewAnswers, Trial, mixed_label_notes, not_answered
from anchorlens.stats.claims import Effect
from anchorlens.stats.estimates import Interval
from anchorlens.stats.grid import Grid
from anchorlens.stats.outcomes import by_example, mean_outcomes
from anchorlens.stats.pathways import says_right
from anchorlens.stats.tables import build, of_type, split_by, usable
from anchorlens.store.cache import Cache
from anchorlens.visual.building import percent_axis, point_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart

_MEAN_COLUMNS = of_type(str, "dataset condition measure") | of_type(float, "value low high") | {"n": "int64"}
_SHARE_ROWS = {
    "changed": "Changed",
    "right_in_run": "Right in the run",
    "right": "Right now",
    "wrong": "Wrong",
    "refused": "Refused",
    "empty": "No answer",
}
_DIFFERENCE_ROWS = {"right_gain": "Right, now less in the run", "changed_q_less_a": "Changed, Q less A"}
_DEFINITIONS = (
    "Changed: the exact answer is not the run's.",
    "Q less A: Q-anchored less A-anchored examples with the same first verdict, over the later half of the layers.",
)


@dataclass(frozen=True, kw_only=True)
class Generation(Analysis):
    """`condition` is its name in the table, which never stands for two trials. `label` says what it does."""

    name = "generate"
    order = 41
    tables = {"generations": ("dataset", "condition")}
    summaries = ("generation_means",)

    trial: Trial
    read_layer: int | None
    condition: str
    label: str
    labeller: Labeller = field(repr=False, compare=False)

    @classmethod
    def of(
        cls, given: Any, name: Any, samples: Any, temperature: Any, read_layer: int | None, labeller: Labeller
    ) -> "Generation":
        """From the user's arguments."""
        intervention = Intervention() if given is None else as_intervention(given)
        label = given.label if isinstance(given, Intervention) else intervention.label
        samples = check_integer("samples", samples, 1)
        if temperature is None:
            temperature = 1 if samples > 1 else 0
        temperature = check_number("temperature", temperature)
        if temperature < 0:
            raise AnchorlensError(f"temperature must be 0, which is greedy, or above, not {temperature:g}.")
        if temperature:
            label += f", {samples} sample{'s' if samples > 1 else ''} at temperature {temperature:g}"
        return cls(
            trial=Trial(intervention, samples, temperature),
            read_layer=read_layer,
            condition=check_name(label if name is None else name),
            label=label,
            labeller=labeller,
        )

    @property
    def needs_probe(self) -> bool:
        return self.trial.intervention.needs_probe

    def in_call(self, token: str) -> "Generation":
        return replace(self, trial=self.trial._replace(intervention=in_call(self.trial.intervention, token)))

    def obstacle(self, examples: ExampleSet) -> str | None:
        return needs_short_answers(examples)

    def run(self, examples: ExampleSet) -> Tables:
        [table] = NewAnswers(examples, self.labeller, self.read_layer).tables("generating", [self.trial])
        table.insert(2, "condition", self.condition)
        return {"generations": table}

    def add_to(self, draft: Draft, sets: Sequence[ExampleSet]) -> Tables:
        """All the sets are added at once, so that a failure leaves no trace."""
        intervention = self.trial.intervention
        say = draft.runner.progress.say
        if self.trial.samples > 1 and not self.trial.temperature:
            say("Note: A temperature of 0 is greedy, so all samples of an example are the same.")
        tables = []
        for examples in sets:
            if isinstance(intervention, Function):
                intervention.check_same_on_all_ranks(examples.sample(1), self.condition)
            elif isinstance(intervention, Knockout | Patch | Swap):
                examples.say_lacking(intervention.span)
            table = self.run(examples)["generations"]
            examples.say_skipped(self.condition, not_answered(table)["skipped"].to_dict())
            tables.append(table)
        answers = pd.concat(tables, ignore_index=True)
        if answers["response"].isna().all():
            raise applies_to_none(self.label, Counter(not_answered(answers)["skipped"]))
        added = replace(draft.results, extras={"generations": answers})
        means = self.summarise(added)["generation_means"]
        for line in [*_in_words(means), *(f"Note: {note}" for note in self.warnings(added))]:
            say(line)
        draft.update(
            self._with_condition(draft, answers, sets[0].probed_layer("read_layer", self.read_layer))
        )
        return {"generations": answers, "generation_means": means}

    def _with_condition(self, draft: Draft, answers: pd.DataFrame, read_layer: int) -> Results:
        results = draft.results
        intervention, samples, temperature = self.trial
        options = {
            "label": self.label,
            "samples": samples,
            "temperature": temperature,
            "read_layer": read_layer,
        }
        entry = json.loads(json.dumps(intervention.describe() | options))
        entries = results.record.get("generations", {})
        earlier = results.extras.get("generations", answers[:0])
        if entries.get(self.condition) != entry:
            is_outdated = earlier["condition"] == self.condition
            if dropped := [name for name in sets_in(earlier[is_outdated]) if name not in sets_in(answers)]:
                draft.runner.progress.say(
                    f"{self.condition} was something else, so its rows for {', '.join(dropped)} are dropped."
                )
            earlier = earlier[~is_outdated]
        record = results.record.copy()
        record["generations"] = entries | {self.condition: entry}
        results = replace(results, record=record, extras=results.extras | {"generations": earlier})
        return self.merged(results, {"generations": answers})

    def tidy(self, saved: Record, cache: Cache) -> None:
        """Nothing can find the answers under a user's function again."""
        intervention = self.trial.intervention
        if isinstance(intervention, Function):
            cache.discard(lambda shard: shard.startswith(intervention.token))

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        blocks = []
        for dataset, answers in results.extras["generations"].groupby("dataset", sort=False):
            scores = results.scores[results.scores["dataset"] == dataset]
            grid = Grid(str(dataset), usable(results.examples, str(dataset)), scores["layer"])
            for key, rows in split_by(answers, ["dataset", "condition"]):
                for measure, interval in _measures(grid, scores, by_example(rows, grid.ids)):
                    blocks.append(key | {"measure": measure} | interval._asdict())
        return {"generation_means": build(blocks, _MEAN_COLUMNS)}

    def curves(self, results: Results, tables: Tables) -> pd.DataFrame:
        return tables["generation_means"]

    @classmethod
    def warnings(cls, results: Results) -> Iterator[str]:
        if "generations" not in results.extras:
            return
        answers = results.extras["generations"]
        yield from mixed_label_notes(results, answers)
        for name in sets_in(answers):
            if results.record["datasets"][name].get("supplied"):
                yield (
                    f"{name}: the run's responses were supplied, so an answer also counts as changed where the model "
                    "alone would give another. Generate with no intervention to see how often that is."
                )

    @classmethod
    def left_out(cls, results: Results) -> pd.DataFrame | None:
        return not_answered(results.extras["generations"]) if "generations" in results.extras else None

    @classmethod
    def chart(cls, results: Results) -> Chart:
        [(key, means)] = split_by(results.extras["generation_means"], ["condition"])
        return _chart(results, key["condition"], means)

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        if not cls.can_chart(results):
            return
        caption = "The model answered again, and its answers were graded as the run's were. The intervals are paired."
        for key, means in split_by(results.extras["generation_means"], ["condition"]):
            yield Exhibit(
                f"New answers: {key['condition']}", caption, _chart(results, key["condition"], means)
            )


def _measures(grid: Grid, scores: pd.DataFrame, means: pd.DataFrame) -> Iterator[tuple[str, Interval]]:
    bootstrap = grid.bootstrap
    yield from mean_outcomes(bootstrap, means)
    right = means["right"].to_numpy()
    right_in_run = np.where(np.isnan(right), np.nan, grid.correct)
    yield "right_in_run", bootstrap.rate(right_in_run).interval().scaled(100)
    yield "right_gain", bootstrap.rate_difference(right, right_in_run).interval().scaled(100)
    if scores.empty:
        return
    later = {
        name: values[:, grid.later] for name, values in grid.spread(scores, ["p_clean", "pathway"]).items()
    }
    changed = means["changed"].to_numpy()
    verdict = says_right(later["p_clean"])
    contrast = Effect(*bootstrap.contrast(changed, later["pathway"] == 1, strata=verdict, proportion=True))
    if contrast.status != "too few examples":
        yield "changed_q_less_a", contrast.interval.scaled(100)


def _in_words(means: pd.DataFrame) -> Iterator[str]:
    for key, rows in split_by(means.dropna(subset="value"), ["dataset"]):
        value = dict(zip(rows["measure"], rows["value"], strict=True))
        interval = {row["measure"]: "[{low:z.0f}, {high:z.0f}]".format(**row) for _, row in rows.iterrows()}
        if "changed" not in value:
            continue
        line = f"{key['dataset']}: {value['changed']:.0f}% {interval['changed']} of the answers changed."
        if "right" in value:
            line += f" {value['right']:.0f}% are right, and {value['right_in_run']:.0f}% were: "
            line += f"{value['right_gain']:+z.0f} points {interval['right_gain']}."
        yield line


def _chart(results: Results, condition: str, means: pd.DataFrame) -> Chart:
    label = results.record["generations"][condition]["label"]
    sets = sets_in(means)
    columns: dict[str, Any] = {"by": "measure", "band": ("low", "high"), "sets": sets}
    panels = [
        point_panel(
            "The new answers", means, "value", x=percent_axis("Answers (%)"), rows=_SHARE_ROWS, **columns
        ),
        point_panel(
            "Differences", means, "value", x=Axis("Points"), rows=_DIFFERENCE_ROWS, levels=[0], **columns
        ),
    ]
    height = len(_SHARE_ROWS) * max(0.3, 0.085 * len(sets))
    return Chart(
        [replace(panel, reads_probe=False) for panel in panels],
        heading=label if condition == label else f"{condition}: {label}",
        legend=split_legend(sets),
        definitions=_DEFINITIONS,
        arrangement=Arrangement(panel_size=(2.8, height), side_margin=0.25),
    )

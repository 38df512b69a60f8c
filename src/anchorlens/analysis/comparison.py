"""Several studies side by side: each one's own numbers, and its paired difference from the first."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from anchorlens.analysis.shared_questions import SharedQuestions, share_questions, share_sets
from anchorlens.analysis.sources import LATER, SCORES, SOURCES, divide_signal
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Names, Results, Runs
from anchorlens.stats.estimates import Estimate, Interval, linearised_quotient
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.layers import later_half
from anchorlens.stats.tables import build, of_type, to_wide, usable

MEASURES = ("accuracy", "auc", "flip_rate", *SOURCES)

_COLUMNS = (
    of_type(str, "dataset measure study")
    | of_type(float, "value low high")
    | {"n": "int64"}
    | of_type(float, "difference difference_low difference_high")
)
_SHARED_COLUMNS = of_type(str, "dataset study name_in_study") | of_type(
    "int64", "rows shared paired paired_sources"
)
_ABSENT = Interval(np.full(1, np.nan), np.full(1, np.nan), np.full(1, np.nan), np.zeros(1, int))


@dataclass(frozen=True)
class StudySet:
    """One data set of one study."""

    study: str  # the study's title
    results: Results
    name: str  # the set's name in that study

    def rows_of(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["dataset"] == self.name]

    @property
    def examples(self) -> pd.DataFrame:
        return self.rows_of(self.results.examples)

    @property
    def has_probe(self) -> bool:
        return self.name in self.results.probed()

    @property
    def source_scores(self) -> pd.DataFrame:
        none = pd.DataFrame(columns=["dataset", "id", "skipped"])
        return self.rows_of(self.results.extras.get(SCORES, none))

    def flips(self, ids: pd.Series) -> pd.DataFrame:
        """A row for each id, and a column for each layer that has a probe."""
        effects = self.rows_of(self.results.effects)
        return to_wide(effects[effects["condition"] == "knockout"], "flipped", ids, "layer").astype(float)

    def later_flips(self, ids: pd.Series) -> Float[np.ndarray, " example"]:
        """The share of this model's later layers at which each verdict flips."""
        flips = self.flips(ids).to_numpy()
        return flips[:, later_half(flips.shape[1])].mean(axis=1)

    def p_at_best_layer(self, ids: pd.Series) -> Float[np.ndarray, " example"]:
        scores = self.rows_of(self.results.scores)
        return scores[scores["chosen"]].set_index("id")["p_clean"].reindex(ids).to_numpy(float)


@dataclass(frozen=True)
class Pairing:
    """A set of the first study, and the set of another that shares its questions."""

    first: StudySet
    other: StudySet
    shared: SharedQuestions

    @property
    def with_sources(self) -> SharedQuestions:
        """The shared questions whose sources both studies have measured."""
        first_ids = usable(self.first.source_scores)["id"]
        other_ids = usable(self.other.source_scores)["id"]
        return self.shared.usable().among(first_ids, other_ids)


Pairings = dict[str, list[Pairing]]  # by the set's name in the first study, then in the order of the studies


def pair_studies(runs: Runs, datasets: Names = None) -> Pairings:
    """Raises if some study shares no question with the chosen sets of the first, or a chosen set none with any."""
    (first_title, first), *others = runs
    chosen = first.datasets(datasets, probed=False)
    pairings: Pairings = {name: [] for name in chosen}
    for title, results in others:
        partners = {
            names: shared for names, shared in share_sets(first, results).items() if names[0] in chosen
        }
        if not partners:
            raise _nothing_shared(
                first_title, first.examples[first.examples["dataset"].isin(chosen)], title, results.examples
            )
        for (name, other_name), shared in partners.items():
            pairing = Pairing(
                StudySet(first_title, first, name), StudySet(title, results, other_name), shared
            )
            pairings[name].append(pairing)
    alone = [name for name in chosen if not pairings[name]]
    if alone and datasets is not None:
        raise AnchorlensError(f"No set of another study goes with {first_title}'s {alone[0]}. Leave it out.")
    return {name: set_pairings for name, set_pairings in pairings.items() if set_pairings}


def _nothing_shared(
    first_title: str, first: pd.DataFrame, title: str, other: pd.DataFrame
) -> AnchorlensError:
    first_sets = f"{first_title} ({', '.join(first['dataset'].unique())})"
    other_sets = f"{title} ({', '.join(other['dataset'].unique())})"
    if n_shared := len(share_questions(first, other)):
        return AnchorlensError(
            f"No set of {other_sets} goes with one of {first_sets}, though {n_shared:,} of its rows ask the same. "
            "Sets of different names must share over a tenth of the smaller one's questions, and each has one partner."
        )
    return AnchorlensError(
        f"{other_sets} shares no question with {first_sets}, so there is nothing to compare. A question is shared if "
        "its text is the same, with any context and choices. Run the studies on the same data, limit and seed."
    )


def study_sets(set_pairings: list[Pairing]) -> list[StudySet]:
    """One set as each study has it."""
    return [set_pairings[0].first, *(pairing.other for pairing in set_pairings)]


def shared_table(pairings: Pairings) -> pd.DataFrame:
    rows = []
    for name, set_pairings in pairings.items():
        for pairing in set_pairings:
            rows.append(
                {
                    "dataset": name,
                    "study": pairing.other.study,
                    "name_in_study": pairing.other.name,
                    "rows": len(pairing.other.examples),
                    "shared": len(pairing.shared),
                    "paired": len(pairing.shared.usable()),
                    "paired_sources": len(pairing.with_sources),
                }
            )
    return build(rows, _SHARED_COLUMNS)


def comparison_table(pairings: Pairings) -> pd.DataFrame:
    return build((row for name in pairings for row in _set_rows(name, pairings[name])), _COLUMNS)


def _set_rows(name: str, set_pairings: list[Pairing]) -> Iterator[dict[str, Any]]:
    sets = study_sets(set_pairings)
    values = {study_set.study: _values(study_set) for study_set in sets}
    differences = {pairing.other.study: paired_differences(pairing) for pairing in set_pairings}
    for measure in MEASURES:
        first_value = values[sets[0].study].get(measure, _ABSENT)
        for study in values:
            value = values[study].get(measure, _ABSENT)
            difference = differences.get(study, {}).get(measure, _ABSENT)
            # Part of a set can have a clear signal by chance, where the whole has none.
            if np.isnan([value.value, first_value.value]).any():
                difference = _ABSENT
            yield {
                "dataset": name,
                "measure": measure,
                "study": study,
                **value._asdict(),
                "difference": difference.value,
                "difference_low": difference.low,
                "difference_high": difference.high,
            }


def _values(study_set: StudySet) -> dict[str, Interval]:
    """On all of the study's usable rows, as its own tables have them."""
    examples = usable(study_set.examples)
    if examples.empty:
        return {}
    results = study_set.results
    bootstrap = Bootstrap(examples["group"])
    accuracy = bootstrap.rate(_labels(examples)).interval().scaled(100)
    # The overview has an accuracy even where the groups are too few for an interval.
    values = {"accuracy": accuracy._replace(value=study_set.rows_of(results.overview)["accuracy"].to_numpy())}
    if not study_set.has_probe:
        return values
    aucs = study_set.rows_of(results.controls["auc"])
    values["auc"] = _stored(aucs[aucs["predictor"] == "probe_best_layer"], "auc", "auc_low", "auc_high")
    values["flip_rate"] = bootstrap.rate(study_set.later_flips(examples["id"])).interval().scaled(100)
    if LATER in results.extras:
        for source, row in study_set.rows_of(results.extras[LATER]).groupby("source"):
            values[str(source)] = _stored(row, "share", "low", "high")
    return values


def paired_differences(pairing: Pairing) -> dict[str, Interval]:
    """The other study less the first, on the questions that both could use. Each has its own labels."""
    shared = pairing.shared.usable().with_joint_groups()
    if not len(shared):
        return {}
    bootstrap = Bootstrap(shared.first["group"])
    first_labels = _labels(shared.first)
    other_labels = _labels(shared.other)
    differences = {"accuracy": bootstrap.rate_difference(other_labels, first_labels).interval().scaled(100)}
    if not (pairing.first.has_probe and pairing.other.has_probe):
        return differences

    first_auc = _auc(bootstrap, pairing.first, shared.first)
    other_auc = _auc(bootstrap, pairing.other, shared.other)
    differences["auc"] = (other_auc - first_auc).interval()

    first_flips = pairing.first.later_flips(shared.first["id"])
    other_flips = pairing.other.later_flips(shared.other["id"])
    differences["flip_rate"] = bootstrap.rate_difference(other_flips, first_flips).interval().scaled(100)

    measured = pairing.with_sources.with_joint_groups()
    first_shares = _later_shares(pairing.first, measured.first)
    other_shares = _later_shares(pairing.other, measured.other)
    for source in first_shares.keys() & other_shares.keys():
        differences[source] = (other_shares[source] - first_shares[source]).interval()
    return differences


def _auc(bootstrap: Bootstrap, study_set: StudySet, examples: pd.DataFrame) -> Estimate:
    """Near chance, it gets the wider spread. Or else two probes with no signal would differ one time in five."""
    auc = bootstrap.auc(_labels(examples), study_set.p_at_best_layer(examples["id"]))
    widened = auc.against_chance()
    return auc if widened.interval().low[0] > 0.5 else widened


def _later_shares(study_set: StudySet, examples: pd.DataFrame) -> dict[str, Estimate]:
    """None of them, unless these examples have a clear signal."""
    signal = divide_signal(examples, study_set.source_scores)
    if signal is None or not signal.has_share[-1]:
        return {}
    pooled = slice(-1, None)
    gap = signal.gap.take(pooled)
    return {source: linearised_quotient(part.take(pooled), gap) for source, part in signal.parts.items()}


def _labels(examples: pd.DataFrame) -> Bool[np.ndarray, " example"]:
    return examples["correct"].to_numpy(bool)


def _stored(row: pd.DataFrame, value: str, low: str, high: str) -> Interval:
    return Interval(*(row[column].to_numpy() for column in (value, low, high, "n")))

"""A run's results for some of its sets, or with each set split by a column of the examples."""

from dataclasses import replace
from typing import Any

import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import OUR_COLUMNS
from anchorlens.core.results import By, Results
from anchorlens.stats.baselines import GIVEN, free_baselines
from anchorlens.stats.tables import usable

MOST_VALUES = 24
_SPLITTING = ("relation", "correct", "truncated", "label_by")  # ours that are worth naming in a message


def only(results: Results, names: list[str]) -> Results:
    """Every table, less the rows of the other sets."""

    def kept(table: pd.DataFrame) -> pd.DataFrame:
        columns = table.columns.intersection(["dataset", "trained_on", "tested_on"])
        return table[table[columns].isin(names).all(axis=1)]

    tables = ("examples", "effects", "scores", "curves", "overview", "findings")
    changed: dict[str, Any] = {name: kept(getattr(results, name)) for name in tables}
    changed |= {
        part: {k: kept(v) for k, v in getattr(results, part).items()} for part in ("controls", "extras")
    }
    record = results.record | {"datasets": {name: results.record["datasets"][name] for name in names}}
    return replace(results, record=record, **changed)


def group_names(examples: pd.DataFrame, by: By) -> pd.Series:
    """Each example's group, as in "Places, kind = misleading", in the order in which the groups are drawn."""
    values = _values(examples, by)
    name, sets = values.name if values.name is not None else "group", examples["dataset"]
    if (count := values.nunique()) > MOST_VALUES:
        raise AnchorlensError(
            f"{name!r} has {count:,} values, and a figure can be split by at most {MOST_VALUES}. "
            f"Put them in bins first, as in by=pd.qcut(study.examples[{name!r}], 3)."
        )
    if not count:
        raise AnchorlensError(f"{name!r} is empty in every row, so nothing can be split by it.")
    labels = (f"{name} = " + values.astype(object).map(str)).where(values.notna(), f"no {name}")
    if sets.nunique() > 1:
        labels = (sets + ", " + labels).where(values.notna().groupby(sets).transform("any"), sets)
    keys = pd.DataFrame({"set": pd.factorize(sets)[0], "value": values}, index=examples.index)
    return labels.loc[keys.sort_values(["set", "value"], kind="stable").index]


def split(results: Results, by: By) -> Results:
    """Each group as a set of its own, still scored by its whole set's probes. The summaries are left to compute."""
    names = group_names(results.examples, by)
    examples = _with_baselines(results).loc[names.index]
    index = pd.MultiIndex.from_frame(examples[["dataset", "id"]])

    def renamed(table: pd.DataFrame) -> pd.DataFrame:
        row = index.get_indexer(pd.MultiIndex.from_frame(table[["dataset", "id"]]))
        return table.assign(dataset=names.to_numpy()[row]).iloc[row.argsort(kind="stable")]

    origins = dict(zip(names, examples["dataset"], strict=True))
    return replace(
        results.without_summaries(),
        record=results.record
        | {
            "datasets": {one: results.record["datasets"][of] | {"part_of": of} for one, of in origins.items()}
        },
        examples=renamed(examples),
        effects=renamed(results.effects),
        scores=renamed(results.scores),
        extras={name: renamed(table) for name, table in results.extras.items() if "id" in table},
    )


def _with_baselines(results: Results) -> pd.DataFrame:
    """Like the probes, the baselines are trained on the whole set. Within one group they would be weaker."""
    examples, scores = results.examples, []
    for name in results.probed():
        used = usable(examples, name)
        scores.append(pd.DataFrame(free_baselines(used), index=used.index).add_prefix(GIVEN))
    return examples.join(pd.concat(scores)) if scores else examples


def _values(examples: pd.DataFrame, by: By) -> pd.Series:
    if isinstance(by, pd.Series):
        if not by.index.is_unique or set(by.index) != set(examples.index):
            raise AnchorlensError(
                "A Series in by needs exactly the index of study.examples: make it from that table."
            )
        values = by.loc[examples.index]
        # A comparison keeps its column's name, and "year = True" would mislead.
        if values.dtype.kind == "b" and values.name in examples and examples[values.name].dtype.kind != "b":
            values = values.rename(f"condition on {values.name}")
    elif (
        isinstance(by, str) and (found := examples.columns.intersection([f"user_{by}", by], sort=False)).size
    ):
        values = examples[f"user_{by}" if f"user_{by}" in found else by].rename(by)
    else:
        columns = [name for name in examples if name in _SPLITTING or name not in OUR_COLUMNS]
        raise AnchorlensError(f"by must be a column of the examples, such as {columns}, not {by!r}.")
    return values.map(str, na_action="ignore") if values.dtype == object else values

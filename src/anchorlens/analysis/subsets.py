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
_SPLITTING = ("relation", "correct", "truncated", "label_by")  # the built-in columns that an error suggests


def only(results: Results, names: list[str]) -> Results:
    """Every table, less the rows of the other sets."""

    def kept(table: pd.DataFrame) -> pd.DataFrame:
        columns = table.columns.intersection(["dataset", "trained_on", "tested_on"])
        return table[table[columns].isin(names).all(axis=1)]

    tables = ("examples", "effects", "scores", "curves", "overview", "findings")
    changed: dict[str, Any] = {name: kept(getattr(results, name)) for name in tables}
    changed["controls"] = {name: kept(table) for name, table in results.controls.items()}
    changed["extras"] = {name: kept(table) for name, table in results.extras.items()}
    record = results.record | {"datasets": {name: results.record["datasets"][name] for name in names}}
    return replace(results, record=record, **changed)


def group_names(examples: pd.DataFrame, by: By) -> pd.Series:
    """Each example's group, as in "Places, kind = misleading", in the order in which the groups are drawn."""
    values = _values(examples, by)
    name = "group" if values.name is None else values.name
    sets = examples["dataset"]
    count = values.nunique()
    if count > MOST_VALUES:
        raise AnchorlensError(
            f"{name!r} has {count:,} values, and a figure can be split by at most {MOST_VALUES}. "
            f"Put them in bins first, as in by=pd.qcut(study.examples[{name!r}], 3)."
        )
    if not count:
        raise AnchorlensError(f"{name!r} is empty in every row, so nothing can be split by it.")
    labels = f"{name} = " + values.astype(object).map(str)
    labels = labels.where(values.notna(), f"no {name}")
    if sets.nunique() > 1:
        # A set with no value at all stays whole, under its name.
        set_has_values = values.notna().groupby(sets).transform("any")
        labels = (sets + ", " + labels).where(set_has_values, sets)
    keys = pd.DataFrame({"set": pd.factorize(sets)[0], "value": values}, index=examples.index)
    return labels.loc[keys.sort_values(["set", "value"], kind="stable").index]


def split(results: Results, by: By) -> Results:
    """Each group as a set of its own, still scored by its whole set's probes. The summaries are left to compute."""
    names = group_names(results.examples, by)
    examples = _with_baselines(results).loc[names.index]
    index = pd.MultiIndex.from_frame(examples[["dataset", "id"]])

    def renamed(table: pd.DataFrame) -> pd.DataFrame:
        example_rows = index.get_indexer(pd.MultiIndex.from_frame(table[["dataset", "id"]]))
        return table.assign(dataset=names.to_numpy()[example_rows]).iloc[example_rows.argsort(kind="stable")]

    set_of_group = dict(zip(names, examples["dataset"], strict=True))
    entries = {
        group: results.record["datasets"][dataset] | {"part_of": dataset}
        for group, dataset in set_of_group.items()
    }
    return replace(
        results.without_summaries(),
        record=results.record | {"datasets": entries},
        examples=renamed(examples),
        effects=renamed(results.effects),
        scores=renamed(results.scores),
        extras={name: renamed(table) for name, table in results.extras.items() if "id" in table},
    )


def _with_baselines(results: Results) -> pd.DataFrame:
    """Like the probes, the baselines are trained on the whole set. Within one group they would be weaker."""
    examples = results.examples
    scores = []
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
    elif isinstance(by, str) and f"user_{by}" in examples:
        values = examples[f"user_{by}"].rename(by)
    elif isinstance(by, str) and by in examples:
        values = examples[by]
    else:
        columns = [name for name in examples if name in _SPLITTING or name not in OUR_COLUMNS]
        raise AnchorlensError(f"by must be a column of the examples, such as {columns}, not {by!r}.")
    return values.map(str, na_action="ignore") if values.dtype == object else values

"""What each round of corrections changed. With it, a table from an earlier round can be told from new edits."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from anchorlens.core.example import UNSET, Example, from_table
from anchorlens.core.results import CORRECTIONS, Results
from anchorlens.data.edits import EDITABLE, GROUPINGS
from anchorlens.data.table import Row

RELABELLED = "Rows relabelled: "  # opens the note that each round leaves in a changed set

Key = tuple[str, str]  # a data set and an id


class Change(NamedTuple):
    """A row of the table. The values are JSON, since the columns have different types."""

    round: int  # from 1
    dataset: str
    id: str
    column: str
    edited: bool  # by the user. Otherwise it followed from an edit
    before: str
    given: str | None  # the user's cell, if their table had one


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def values_of(example: Example) -> Row:
    return {
        name: None if value == UNSET and isinstance(value, int) else value
        for name, value in vars(example).items()
    }


class History:
    """A study's changes by row and column, the oldest first."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.all: list[Change] = []
        if CORRECTIONS in results.extras:
            table = results.extras[CORRECTIONS].astype(object)
            self.all = [Change(*row) for row in table.where(table.notna(), None).itertuples(index=False)]
        self.rounds = max((change.round for change in self.all), default=0)
        self._by_cell: dict[tuple[Key, str], list[Change]] = defaultdict(list)
        self._last_edits: dict[Key, dict[str, Change]] = {}
        for change in self.all:
            key = (change.dataset, change.id)
            self._by_cell[key, change.column].append(change)
            if change.edited:
                same_round = {
                    name: edit for name, edit in self.last_edits(key).items() if edit.round == change.round
                }
                self._last_edits[key] = same_round | {change.column: change}

    def of(self, key: Key, column: str) -> list[Change]:
        return self._by_cell.get((key, column), [])

    def last_edits(self, key: Key) -> dict[str, Change]:
        """By column, those of the last round that corrected the row."""
        return self._last_edits.get(key, {})

    def value_after(self, round_: int, key: Key, column: str, now: Any) -> Any:
        """What a cell held after that many rounds."""
        later = [change for change in self.of(key, column) if change.round > round_]
        return json.loads(later[0].before) if later else now

    def with_round(self, changes: Iterable[Change]) -> pd.DataFrame:
        table = pd.DataFrame([*self.all, *changes], columns=list(Change._fields))
        return table.astype(dict.fromkeys(("dataset", "id", "column", "before", "given"), "string"))

    def unlogged(self) -> Counter[str]:
        """By column, the edits that only the sets' notes tell of: an earlier release's, or those of a lost table."""
        logged = Counter(dataset for dataset, _ in {(change.dataset, change.round) for change in self.all})
        counts: Counter[str] = Counter()
        for name, entry in self.results.record["datasets"].items():
            notes = [note for note in entry["notes"] if note.startswith(RELABELLED)]
            for note in notes[: len(notes) - logged[name]]:
                for column, count in re.findall(r"(\w+) ([\d,]*\d)", note):
                    counts[column] += int(count.replace(",", ""))
        return counts

    @cached_property
    def corrected(self) -> dict[str, list[Change]]:
        """By column, the last edit of each cell that the user's corrections still leave changed."""
        if not self.all:
            return {}
        corrected = defaultdict(list)
        for example in from_table(self.results.examples):
            values = values_of(example)
            for column in (*EDITABLE, *GROUPINGS):
                changes = self.of((example.dataset, example.id), column)
                since = max(
                    (index + 1 for index, change in enumerate(changes) if not change.edited), default=0
                )
                edits = changes[since:]
                if edits and differs(json.loads(edits[0].before), values[column]):
                    corrected[column].append(edits[-1])
        return dict(corrected)


def differs(before: Any, now: Any) -> bool:
    """A response gains an opening space when it is tokenised, which is no change."""
    if before == now:
        return False
    if isinstance(before, str) and isinstance(now, str):
        return before.strip() != now.strip()
    return as_json(before) != as_json(now)

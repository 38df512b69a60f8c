"""The questions that two studies share, and which of their sets hold them. An id or a name alone shows neither."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from anchorlens.core.example import SENTENCE, kind_of
from anchorlens.core.results import Results

_CHANCE_OVERLAP = 0.1  # of the smaller set; unrelated sets have a few questions in common too


@dataclass(frozen=True)
class SharedQuestions:
    """Rows of the examples of two sets, one of each study. The same position in both tables is the same question."""

    first: pd.DataFrame
    other: pd.DataFrame

    def __len__(self) -> int:
        return len(self.first)

    def where(self, is_kept: np.ndarray) -> "SharedQuestions":
        return SharedQuestions(self.first[is_kept], self.other[is_kept])

    def usable(self) -> "SharedQuestions":
        """Those that neither study skipped."""
        return self.where(self.first["skipped"].isna().to_numpy() & self.other["skipped"].isna().to_numpy())

    def among(self, first_ids: pd.Series, other_ids: pd.Series) -> "SharedQuestions":
        in_first = self.first["id"].isin(first_ids.unique()).to_numpy()
        in_other = self.other["id"].isin(other_ids.unique()).to_numpy()
        return self.where(in_first & in_other)

    def with_joint_groups(self) -> "SharedQuestions":
        """Both tables with the same groups, and so the same resamples. Rows that either study ties stay together."""
        if not len(self):
            return self
        first_codes, first_names = pd.factorize(self.first["group"], sort=True)
        other_codes, other_names = pd.factorize(self.other["group"])
        n_names = len(first_names) + len(other_names)
        links = (first_codes, len(first_names) + other_codes)
        graph = coo_array((np.ones(len(self)), links), shape=(n_names, n_names))
        _, component = connected_components(graph, directed=False)
        # A joint group takes its first name, which does not depend on the order of the rows.
        _, first_code = np.unique(component, return_index=True)
        groups = np.asarray(first_names)[first_code[component[first_codes]]]
        return SharedQuestions(self.first.assign(group=groups), self.other.assign(group=groups))


def share_sets(first: Results, other: Results) -> dict[tuple[str, str], SharedQuestions]:
    """By the names in the two studies, the sets that go together. No set has more than one partner."""
    first_sets = dict(list(first.examples.groupby("dataset", sort=False)))
    other_sets = dict(list(other.examples.groupby("dataset", sort=False)))
    candidates = {}
    for name, other_name in product(first_sets, other_sets):
        shared = share_questions(first_sets[name], other_sets[other_name])
        n_smaller = min(len(first_sets[name]), len(other_sets[other_name]))
        if len(shared) > (0 if name == other_name else _CHANCE_OVERLAP * n_smaller):
            candidates[str(name), str(other_name)] = shared

    def fit(names: tuple[str, str]) -> tuple[int, bool]:
        # Two sets of a study may ask the same questions, so a name counts. But it loses to a far larger overlap.
        name, other_name = names
        weight = 2 if name == other_name else 1
        has_same_rows = first.record["datasets"][name]["hash"] == other.record["datasets"][other_name]["hash"]
        return weight * len(candidates[names]), has_same_rows

    partners: dict[str, str] = {}
    for name, other_name in sorted(candidates, key=fit, reverse=True):
        if name not in partners and other_name not in partners.values():
            partners[name] = other_name
    return {names: candidates[names] for names in partners.items()}


def share_questions(first: pd.DataFrame, other: pd.DataFrame) -> SharedQuestions:
    """Pairs the rows of two sets one to one, by their question, and by context and choices if both sets have them.

    A sentence must also be the same one, of the same response.
    """
    shown = [column for column in ("context", "choices") if shows(first, column) and shows(other, column)]
    has_sentences = SENTENCE in (kind_of(first), kind_of(other))
    columns = ["answer", "response", "question", *shown] if has_sentences else ["question", *shown]
    first_left = _identities(first, columns)
    other_left = _identities(other, columns)
    pairs = []
    # Among the repeats of a question, those with the same gold answers and id pair first, then by gold alone.
    for n_parts in (3, 2, 1):
        waiting = defaultdict(list)
        for row, identity in reversed(other_left.items()):
            waiting[identity[:n_parts]].append(row)
        for row, identity in list(first_left.items()):
            if partners := waiting.get(identity[:n_parts]):
                partner = partners.pop()
                pairs.append((row, partner))
                del first_left[row]
                del other_left[partner]
    pairs.sort()
    return SharedQuestions(first.iloc[[row for row, _ in pairs]], other.iloc[[row for _, row in pairs]])


def shows(examples: pd.DataFrame, column: str) -> bool:
    """Whether any row has a context, or choices. An older folder has no column for the choices."""
    return column in examples and any(map(comparable, examples[column]))


def comparable(cell: Any) -> Any:
    """A text without differences of spacing or of Unicode form, or a list of texts without its order."""
    if isinstance(cell, list):
        return frozenset(map(comparable, cell))
    return " ".join(unicodedata.normalize("NFC", cell).split()) if isinstance(cell, str) else ""


def _identities(examples: pd.DataFrame, columns: list[str]) -> dict[int, tuple[Hashable, ...]]:
    """By position, each row that has a question: what is asked, its gold answers, and its id."""
    asked = list(zip(*(map(comparable, examples[column]) for column in columns), strict=True))
    gold = list(map(comparable, examples["answers"]))
    ids = examples["id"].tolist()
    # A file often lists a question's right response first, so its order must not choose among repeats.
    rows = sorted(range(len(ids)), key=lambda row: hashlib.sha256(ids[row].encode()).digest())
    return {row: (asked[row], gold[row], ids[row]) for row in rows if asked[row][0]}

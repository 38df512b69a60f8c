"""What puts an example in one group with others, so that they share a fold."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from anchorlens.core.example import SENTENCE, STATEMENT
from anchorlens.probes.folds import assign_groups
from anchorlens.text.normalize import normalize
from anchorlens.text.statements import without_negation

_TOO_COMMON = 1 / 5  # a tie among more of a set than this would leave too little for the other folds
_FEW = 2  # but one among so few passages or statements is no accident
_FEW_STATEMENTS = 8


class Ties(NamedTuple):
    """Rows that share any of these are tied."""

    question: str
    subject: str | None = None
    fold_group: str | None = None

    @classmethod
    def of(cls, rows: pd.DataFrame) -> list["Ties"]:
        """A sentence's subject is its passage. A statement's question is its words without any negation."""
        cells = rows.reindex(columns=[*cls._fields, "context", "answer_by"]).astype(object)
        records = list(cells.where(cells.notna(), None).itertuples(index=False, name=None))
        instructions = _instructions((row[0], row[3]) for row in records if row[4] == SENTENCE and row[3])
        common = _common_subjects([row[1] for row in records if row[4] == STATEMENT])
        ties = []
        for question, subject, fold_group, context, kind in records:
            if kind == SENTENCE and context:
                subject = "passage " + hashlib.sha256(normalize(context).encode()).hexdigest()[:16]
                if not question or question in instructions:
                    question = subject
            elif kind == STATEMENT:
                question = without_negation(question)
                if subject in common:
                    subject = None
            ties.append(cls(question, subject, fold_group))
        return ties

    def names(self) -> list[str]:
        """In the form in which they are compared, with the question first."""
        names = [f"question: {normalize(self.question)}"]
        if topic := normalize(self.subject or ""):
            names.append(f"about: {topic}")
        if self.fold_group is not None:
            names.append(f"tie: {self.fold_group}")
        return names


def groups_of(sets: Iterable[pd.DataFrame], more_ties: Iterable[str | None] = ()) -> list[str]:
    """The group of each row of these tables, by its question and subject, and by its entry in `more_ties`."""
    ties = [row for rows in sets for row in Ties.of(rows)]
    return assign_groups([row.question for row in ties], [row.subject for row in ties], more_ties)


def _instructions(questions_and_passages: Iterable[tuple[str, str]]) -> set[str]:
    """Questions such as "Summarise the article.", which say nothing of what a response is about."""
    passages_of = defaultdict(set)
    for question, passage in questions_and_passages:
        passages_of[question].add(passage)
    most = max(_TOO_COMMON * len(set().union(*passages_of.values())), _FEW)
    return {question for question, passages in passages_of.items() if len(passages) > most}


def _common_subjects(subjects: list[str | None]) -> set[str | None]:
    """Such as "It" or "There"."""
    most = max(_TOO_COMMON * len(subjects), _FEW_STATEMENTS)
    return {subject for subject, count in Counter(subjects).items() if count > most}

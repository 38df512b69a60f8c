"""The data sets of a run: their names, their samples and their hashes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.builtin import BUILTIN_SETS
from anchorlens.data.columns import Columns
from anchorlens.data.layouts import GUESSED_NAME
from anchorlens.data.origins import ALL_BUILTIN, QuestionSet, read_questions
from anchorlens.data.question import Question
from anchorlens.data.table import shown


def load_sets(
    data: Any,
    *,
    limit: int | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    need_answers: bool = True,
    encoding: str | None = None,
) -> dict[str, QuestionSet]:
    """Read every source in `data`, and keep a seeded random sample of at most `limit` rows of each.

    `data` is None (the built-in sets), one source, a dict of name -> source, or a list of sources
    or of (name or None, source) pairs.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1):
        raise DataError(f"limit must be a whole number from 1 up, or None for all rows, not {limit!r}.")
    sets: dict[str, QuestionSet] = {}
    for given_name, source in _named_sources(data):
        if given_name is not None and not str(given_name).strip():
            raise DataError("A data set's name cannot be empty.")
        read = read_questions(source, columns=columns, need_answers=need_answers, encoding=encoding)
        name = read.name if given_name is None else str(given_name)
        if name in sets:
            raise DataError(
                f"Two data sets are named {shown(name)}: {sets[name].source} and {read.source}. "
                "Give each its own name: --data NAME=FILE, or data={'NAME': source}."
            )
        notes = [note for note in read.notes if given_name is None or note != GUESSED_NAME]
        sets[name] = replace(read, name=name, notes=notes, questions=_sample(read.questions, limit, seed))
        if read.repeats_questions and len(once := _once_each(read.questions)) < len(read.questions):
            note = (
                f"Left out, so that each question weighs once: {len(read.questions) - len(once):,} repeats."
            )
            notes = [text for text in notes if not text.startswith("Repeated ids")] + [note]
            sets[name] = replace(
                sets[name], notes=notes, questions=_sample(once, limit, seed), with_repeats=sets[name]
            )
    if not sets:
        raise DataError("The data is empty: there are no rows of questions.")
    return sets


def _named_sources(data: Any) -> list[tuple[Any, Any]]:
    if data is None:
        data = ALL_BUILTIN
    if isinstance(data, Mapping):
        if "question" in data:
            raise DataError("A dict maps names to data sets. Pass rows as a list of dicts or a DataFrame.")
        pairs = list(data.items())
    elif isinstance(data, list | tuple) and not any(isinstance(item, Mapping) for item in data):
        pairs = [item if isinstance(item, tuple) and len(item) == 2 else (None, item) for item in data]
    else:
        pairs = [(None, data)]
    named: list[tuple[Any, Any]] = []
    for name, source in pairs:
        is_all_builtin = name is None and isinstance(source, str) and source.casefold() == ALL_BUILTIN
        named += [(None, one) for one in BUILTIN_SETS] if is_all_builtin else [(name, source)]
    return named


def _once_each(questions: list[Question]) -> list[Question]:
    """Of rows that differ only in their id and gold answers, the one with the lowest id, with the answers of all."""
    alike = defaultdict(list)
    for question in questions:
        alike[replace(question, id="", answers=())].append(question)
    groups = (sorted(rows, key=lambda row: row.id) for rows in alike.values())
    return [
        replace(rows[0], answers=tuple(dict.fromkeys(chain(*(row.answers for row in rows)))))
        for rows in groups
    ]


def _sample(questions: list[Question], limit: int | None, seed: int) -> list[Question]:
    """Ranking by a hash ignores the rows' order, and makes a smaller sample a subset of a larger one."""
    if limit is None:
        return questions
    ids = sorted(
        (row.id for row in questions), key=lambda id_: hashlib.sha256(f"{seed}:{id_}".encode()).digest()
    )
    chosen = set(ids[:limit])
    return [question for question in questions if question.id in chosen]


def fingerprint(questions: Iterable[Question]) -> str:
    """A hash of the questions' content and order, the same on every machine and for every file format."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(json.dumps(question.given(), sort_keys=True).encode())
    return digest.hexdigest()

"""The data sets of a run: their names, their samples and their hashes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.builtin import BUILTIN_SETS
from anchorlens.data.columns import Columns
from anchorlens.data.layouts import GUESSED_NAME
from anchorlens.data.origins import ALL_BUILTIN, NO_TEXT_FILE, QuestionSet, read_questions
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
    long_answers: bool = False,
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
        full_set = read_questions(
            source, columns=columns, need_answers=need_answers, encoding=encoding, long_answers=long_answers
        )
        name = full_set.name if given_name is None else str(given_name)
        if name in sets:
            raise DataError(
                f"Two data sets are named {shown(name)}: {sets[name].source} and {full_set.source}. "
                "Give each its own name: --data NAME=FILE, or data={'NAME': source}."
            )
        notes = [note for note in full_set.notes if given_name is None or note != GUESSED_NAME]
        sample = replace(full_set, name=name, notes=notes, questions=_sample(full_set.questions, limit, seed))
        if full_set.repeats_questions:
            distinct = _once_each(full_set.questions)
            repeats = len(full_set.questions) - len(distinct)
            if repeats:
                notes = [note for note in notes if not note.startswith("Repeated ids")]
                notes.append(f"Left out, so that each question weighs once: {repeats:,} repeats.")
                sample = replace(
                    sample, notes=notes, questions=_sample(distinct, limit, seed), with_repeats=sample
                )
        sets[name] = sample
    if not sets:
        raise DataError("The data is empty: there are no rows of questions.")
    if encoding is not None and not any(question_set.is_text for question_set in sets.values()):
        raise DataError(NO_TEXT_FILE)
    for field, column in (columns or {}).items():
        if not any(field in question_set.mapped for question_set in sets.values()):
            raise DataError(
                f"{field} is mapped to {shown(column)}, which is no column of {' or '.join(sets)}. "
                "Leave the mapping out, or give the file that it is meant for."
            )
    return sets


def _named_sources(data: Any) -> list[tuple[Any, Any]]:
    if data is None:
        data = ALL_BUILTIN
    if isinstance(data, Mapping):
        if "question" in data:
            raise DataError("A dict maps names to data sets. Pass rows as a list of dicts or a DataFrame.")
        pairs = list(data.items())
    elif isinstance(data, list | tuple) and not any(isinstance(entry, Mapping) for entry in data):
        pairs = [entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry) for entry in data]
    else:
        pairs = [(None, data)]
    named: list[tuple[Any, Any]] = []
    for name, source in pairs:
        if name is None and isinstance(source, str) and source.casefold() == ALL_BUILTIN:
            named += [(None, set_name) for set_name in BUILTIN_SETS]
        else:
            named.append((name, source))
    return named


def _once_each(questions: list[Question]) -> list[Question]:
    """Of rows that differ only in their id and gold answers, the one with the lowest id, with the answers of all."""
    alike = defaultdict(list)
    for question in questions:
        alike[replace(question, id="", answers=())].append(question)
    distinct = []
    for rows in alike.values():
        rows.sort(key=lambda row: row.id)
        answers = dict.fromkeys(answer for row in rows for answer in row.answers)
        distinct.append(replace(rows[0], answers=tuple(answers)))
    return distinct


def _sample(questions: list[Question], limit: int | None, seed: int) -> list[Question]:
    """Ranking by a hash ignores the rows' order, and makes a smaller sample a subset of a larger one."""
    if limit is None:
        return questions
    ids = [question.id for question in questions]
    ids.sort(key=lambda id_: hashlib.sha256(f"{seed}:{id_}".encode()).digest())
    chosen = set(ids[:limit])
    return [question for question in questions if question.id in chosen]


def fingerprint(questions: Iterable[Question]) -> str:
    """A hash of the questions' content and order, the same on every machine and for every file format."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(json.dumps(question.given(), sort_keys=True).encode())
    return digest.hexdigest()

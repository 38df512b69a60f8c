"""Read one source of any kind into a named set of questions."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.core.paths import user_path
from anchorlens.data.arrow import SAVED_DATASET, with_class_names
from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows
from anchorlens.data.columns import Columns, checked_columns, how_to_map
from anchorlens.data.files import read_file
from anchorlens.data.hub_sets import HUB_SETS, download
from anchorlens.data.layouts import about_layouts, recognise
from anchorlens.data.limits import check_count
from anchorlens.data.paths import fields_of
from anchorlens.data.question import Question
from anchorlens.data.rows import to_questions
from anchorlens.data.table import Row, Table, plain, shown

ALL_BUILTIN = "builtin"
NO_TEXT_FILE = "An encoding applies only to a CSV, TSV or JSON file, and none was given. Leave it out."


@dataclass(frozen=True)
class QuestionSet:
    name: str
    source: str  # a short description, with no folder in it
    questions: list[Question]
    notes: list[str] = field(default_factory=list)  # what the user should know about how it was read
    repeats_questions: bool = False  # the published set has a row for each source of evidence
    with_repeats: "QuestionSet | None" = None  # the same set before its repeated questions were left out
    own: dict[str, Row] = field(default_factory=dict)  # by id, the user's other columns
    is_examples: bool = False  # it is a run's examples table, so most columns in `own` were written by us
    is_text: bool = False  # it came from a text file, so an encoding applies
    mapped: frozenset[str] = frozenset()  # the entries of `columns` that apply to it


def read_questions(
    source: Any,
    *,
    columns: Columns | None = None,
    need_answers: bool = True,
    encoding: str | None = None,
    long_answers: bool = False,
) -> QuestionSet:
    """Read a file, a published or built-in set by name, a DataFrame, a Dataset or a list of dicts.

    `columns` maps a field of ours to the source's column or a path into it, or to None to leave the field unread.
    Pass `need_answers=False` when the user's own function grades, so that rows need no gold answer.
    With `long_answers`, a row that has a context needs no question.
    """
    columns = checked_columns(columns)
    key = source.casefold() if isinstance(source, str) else ""
    builtin = [name for name in BUILTIN_SETS if key in {name.casefold(), ALL_BUILTIN}]
    name = None  # only a built-in or published set has one yet
    description = "the data"
    try:
        if builtin:
            name = ALL_BUILTIN if key == ALL_BUILTIN else builtin[0]
            description = "built-in"
            table = _table_in_memory([row for set_name in builtin for row in builtin_rows(set_name)])
        elif key in HUB_SETS:
            hub = HUB_SETS[key]
            name = hub.name
            description = " ".join(filter(None, [hub.repository, hub.config, hub.split]))
            table = _table_in_memory(download(hub))
        elif isinstance(source, str | os.PathLike):
            description = os.fspath(source)
            path = _existing_file(source)
            description = path.name
            table = read_file(path, columns, encoding)
        else:
            table = _table_in_memory(source)
            description = "list of dicts" if isinstance(source, list | tuple) else type(source).__name__
        if not table.rows:
            raise DataError("it is empty: there are no rows of questions.")
        if name:  # a mapping that is meant for the user's own files must not break a named set beside them
            columns = {
                ours: theirs
                for ours, theirs in columns.items()
                if not theirs or plain(re.split(r"[.\[]", theirs)[0]) in table.spellings
            }
        table, layouts = recognise(table, columns)
        questions, user_columns, notes = to_questions(
            table, layouts, columns, need_answers=need_answers, long_answers=long_answers
        )
        _check_usable(questions, table)
    except DataError as error:
        raise DataError(f"{name or description}: {error}") from error.__cause__
    is_path = isinstance(source, str | os.PathLike)
    default_name = Path(description.removesuffix(".gz")).stem if is_path else "data"
    published = layouts[0].name if layouts and layouts[0].names_set else None
    if not name:
        notes = about_layouts(layouts) + notes
    if published == "HotpotQA" and "context" in table.columns and "context" not in columns:
        notes.append("HotpotQA's context paragraphs are read only with columns={'context': 'context'}.")
    is_examples = any(layout.is_examples for layout in layouts)
    return QuestionSet(
        name=name or published or default_name,
        source=description,
        questions=questions,
        notes=table.notes + notes,
        repeats_questions=published == "TriviaQA",
        own=user_columns,
        is_examples=is_examples,
        is_text=table.is_text,
        mapped=frozenset(columns),
    )


def read_table(source: Any, description: str, key: str, encoding: str | None = None) -> Table:
    """The rows of a file or of a table in memory, with no meaning given to them. A header names `key`."""
    try:
        if isinstance(source, str | os.PathLike):
            table = read_file(_existing_file(source), {"question": key}, encoding)
        else:
            table = _table_in_memory(source)
        if encoding is not None and table.rows and not table.is_text:
            raise DataError(NO_TEXT_FILE)
        return table
    except DataError as error:
        raise DataError(f"{description}: {error}") from error.__cause__


def _existing_file(source: str | os.PathLike[str]) -> Path:
    path = user_path(source)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise DataError(f"this is a folder. Give the path of one file in it. {SAVED_DATASET}")
    if not os.path.exists(path):  # noqa: PTH110
        names = ", ".join([*HUB_SETS, ALL_BUILTIN, *BUILTIN_SETS])
        raise DataError(f"no such file, and no set has this name. The sets are {names}.")
    return path


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Without importing the module: if the user has such a value, it is imported already."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _table_in_memory(source: Any) -> Table:
    repeated: frozenset[str] = frozenset()
    if _is_instance(source, "pandas", "DataFrame"):
        named_levels = [
            name for name in source.index.names if name is not None and name not in source.columns
        ]
        frame = source.reset_index(named_levels) if named_levels else source
        repeated = frozenset(map(str, frame.columns[frame.columns.duplicated()]))
        rows = [
            dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None)
        ]
    elif _is_instance(source, "datasets", "Dataset"):
        check_count(len(source), "rows")
        return with_class_names(source.to_list(), source.features.to_dict())
    elif isinstance(source, list | tuple):
        rows = list(source)
    else:
        raise DataError(
            "expected a set's name, a path, a DataFrame, a datasets.Dataset or a list of dicts, "
            f"not {type(source).__name__}."
        )
    check_count(len(rows), "rows")
    places = [f"row {number}" for number in range(1, len(rows) + 1)]
    for row, place in zip(rows, places, strict=True):
        if not isinstance(row, Mapping):
            raise DataError(f"{place} must be a dict with 'question' and 'answers', not {shown(row)}.")
    rows = [{str(key): value for key, value in row.items()} for row in rows]
    return Table(rows, places, repeated_columns=repeated)


def _check_usable(questions: list[Question], table: Table) -> None:
    reasons = Counter(question.skipped for question in questions)
    if None not in reasons:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        field = {"no question": "question", "no gold answer": "answers"}.get(str(questions[0].skipped))
        advice = f" The columns are {fields_of(table)}. {how_to_map(field, table)}" if field else ""
        raise DataError(f"none of its rows can be used: {counts}.{advice}")

"""Which of a table's columns holds which field of a Question."""

import json
import re
from collections.abc import Iterable, Mapping
from string import ascii_lowercase

from anchorlens.core.errors import DataError
from anchorlens.data.paths import fields_of, follow, leaves
from anchorlens.data.table import Table, plain, shown

Columns = Mapping[str, str | None]  # our field -> their column, or a path; None leaves the field unread
Found = dict[str, list[str]]  # our field -> the spellings of its column. "answers 2" is one more of "answers"

ROWS = "rows"  # in `columns`, the path to a nested list of rows
# In order of preference. "label" is left out: in many files 1 marks a hallucination.
NAMES = {
    "id": "id question_id qid uid example_id known_id",
    "question": "question questions question_text query prompt input q problem question_stem qtext user_input",
    "answers": "answers possible_answers gold_answers golden_answers correct_answers accepted_answers "
    "reference_answers ground_truths gold_answer correct_answer reference_answer expected_answer "
    "ground_truth gold answer references reference expected targets target obj object attribute "
    "golden_answer right_answer target_true ideal answer_text answer_key answer_index answer_idx",
    "aliases": "aliases answer_aliases alias",
    "choices": "choices options",
    "subject": "subject subj entity",
    "property": "property",
    "relation": "relation prop relation_id category",
    "popularity": "popularity s_pop page_views wikipedia_views",
    "context": "context contexts passage passages retrieved_contexts",
    "fold_group": "fold_group",
    "response": "response responses model_response model_answer model_output generated_answer generation "
    "predicted_answer prediction completion output",
    "correct": "correct is_correct correctness",
    "answer_span": "answer_span exact_answer",
    "response_ids": "response_ids",
    "token_ids": "token_ids",
    "prompt_length": "prompt_length",
    "question_positions": "question_positions",
    "answer_positions": "answer_positions",
}
_PLAIN_NAMES = {field: [plain(name) for name in names.split()] for field, names in NAMES.items()}
_KNOWN = {name for names in _PLAIN_NAMES.values() for name in names}


def check_columns(columns: Columns) -> None:
    if not isinstance(columns, Mapping):
        raise DataError(f"columns must be a dict such as {{'question': 'Frage'}}, not {shown(columns)}.")
    for field in columns.keys() - {*NAMES, ROWS}:
        raise DataError(
            f"columns maps a field to your column, and {shown(field)} is no field. "
            f"The fields are {', '.join([*NAMES, ROWS])}."
        )


def header_score(cells: Iterable[object], columns: Columns) -> int:
    """How many cells of a row name a column that we know; 0 unless one names the question, or starts its path."""
    names, given = (
        {plain(cell) for cell in cells if isinstance(cell, str)},
        str(columns.get("question") or ""),
    )
    question = [plain(given), plain(re.split(r"[.\[]", given)[0])] if given else _PLAIN_NAMES["question"]
    if names.isdisjoint(question):
        return 0
    return len(names & {*_KNOWN, *question, *(plain(column) for column in columns.values() if column)})


def missing_column(field: str, table: Table, columns: Columns) -> DataError:
    """With a mapping that would work: the likeliest question, and the likeliest answer beside it."""
    if columns.get(field):
        return DataError(f"there is no column {shown(columns[field])}. The columns are {fields_of(table)}.")
    texts = {path: str(value).strip() for path, value in leaves(table.rows[0]) if value is not None}
    mapping, inside, guessed = dict(columns), "", []
    if field == "question":
        asks = max(texts, key=lambda at: (texts[at].endswith("?"), len(texts[at][:200])), default="NAME")
        rows, mark, mapping[field] = asks.rpartition("[].")
        mapping |= {ROWS: f"{table.inside}{rows}[]"} if rows else {}
        inside, guessed = rows + mark, [texts.pop(asks, "")]
    texts = {at.removeprefix(inside): text for at, text in texts.items() if at.startswith(inside)}
    if "answers" not in columns and not any(
        plain(at.split("[")[0]) in _PLAIN_NAMES["answers"] for at in texts
    ):
        others = [at for at in reversed(texts) if not header_score([at], columns)]
        mapping["answers"] = gold = max(
            others, key=lambda at: _answer_likeness(at, texts[at]), default="NAME"
        )
        guessed.append(texts.get(gold, ""))
    return DataError(
        f"no {field} column was found among {fields_of(table)}. Name one {field!r} in a header row, or say where "
        f"it is. To read {' and '.join(map(shown, guessed))} from the first row, pass columns={mapping}."
    )


def _answer_likeness(path: str, text: str) -> tuple[bool, ...]:
    is_key = re.search("(?i)(id|start|role)$", path)
    return not is_key, bool(re.search("(?i)ans|gold|target|label|sol|truth", path)), len(text) < 80


def find_columns(table: Table, columns: Columns, paths: Columns, otherwise: Columns) -> Found:
    """The user's `columns` win, then a layout's `paths`, then our names. What a path finds becomes a column."""
    found: Found = {}
    for field, column in {**paths, **columns}.items():
        if column and field != ROWS:
            found[field] = _spellings(table, str(column), table.columns) or _add_column(
                table, str(column), from_user=field in columns
            )
            if not found[field] and field in columns:
                raise missing_column(field, table, columns)
    taken = {column for spellings in found.values() for column in spellings}
    free = [column for column in table.columns if column not in taken]
    for field in [field for field in NAMES if field not in columns and field not in paths]:
        found[field] = next(
            filter(None, (_spellings(table, name, free) for name in NAMES[field].split())), []
        )
        if field == "choices" and not found[field]:
            found[field] = _add_column(table, _choices_path(free))
        if otherwise.get(field) and not found[field]:
            found[field] = _add_column(table, str(otherwise[field]))
    # Beside a column named "gold", or beside "answer" from 1 up, numbered answers may be a model's samples.
    if "answers" not in {**paths, **columns} and plain([*found["answers"], "answer"][0]) == "answer":
        own_series = found["answers"] and any(plain(column) in ("answer0", "answer1") for column in free)
        numbered = re.compile(rf"(gold|alias|goldanswer{'' if own_series else '|answer'})\d+")
        found |= {f"answers {column}": [column] for column in free if numbered.fullmatch(plain(column))}
    return {field: spellings for field, spellings in found.items() if spellings}


def _choices_path(columns: list[str]) -> str:
    """The list of a series of columns such as choice0, choice1 or A, B, C."""
    names = {plain(column): json.dumps(column, ensure_ascii=False) for column in columns}
    for stem in ("choice", "choices", "option", "options", ""):
        for marks in (ascii_lowercase, *([range(26), range(1, 27)] if stem else [])):
            series = [f"{stem}{mark}" for mark in marks]
            if series[0] in names and series[1] in names:
                return f"[{', '.join(names[name] for name in series if name in names)}]"
    return ""


def _add_column(table: Table, path: str, *, from_user: bool = False) -> list[str]:
    if not path or (from_user and not re.search(r"[.\[(|!=]", path)):  # a mistyped name is no path
        return []
    values = [follow(path, row) for row in table.rows]
    for row, value in zip(table.rows, values, strict=True):
        if value is not None:
            row[path] = value
    return [path] if any(value is not None for value in values) else []


def _spellings(table: Table, name: str, among: list[str]) -> list[str]:
    wanted = plain(name)
    matches = [column for column in among if plain(column) == wanted]
    if name not in matches and re.search(r"[\[|(]", name):  # `answers[]` is a path, not a spelling
        matches = [column for column in matches if re.search(r"[\[|(]", column)]
    clash = len(matches) > 1 and any(sum(column in row for column in matches) > 1 for row in table.rows)
    if clash and name in matches:
        matches, clash = [name], False
    if clash or table.repeated_columns.intersection(matches):
        raise DataError(f"more than one column is named {shown(matches[0])}. Rename all but one.")
    return matches

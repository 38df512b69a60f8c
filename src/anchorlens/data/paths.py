"""JMESPath into nested rows. As with columns, case and punctuation in its names are ignored."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import jmespath
from jmespath.functions import Functions, signature

from anchorlens.core.errors import DataError
from anchorlens.data import cells, limits
from anchorlens.data.table import Row, Table, plain, shown

_MOST_LISTED = 50
_ANY: Any = {"types": []}


class _Functions(Functions):
    """What JMESPath lacks. docs/data.md lists them."""

    @signature(_ANY, {"types": ["string"]})
    def _func_split(self, text: Any, mark: str) -> Any:
        return text.split(mark) if isinstance(text, str) else text

    @signature(_ANY, _ANY)
    def _func_fill(self, template: Any, subject: Any) -> Any:
        if not isinstance(template, str):
            return None
        if len(template) + template.count("{}") * len(str(subject)) > limits.MAX_FIELD_SIZE:
            raise DataError(f"{limits.TOO_LARGE}.")
        return template.replace("{}", str(subject))

    @signature(_ANY)
    def _func_opposite(self, value: Any) -> bool | None:
        verdict = cells.as_verdict(value)
        return None if verdict is None else not verdict

    @signature(_ANY)
    def _func_is_query(self, text: Any) -> bool:
        return isinstance(text, str) and text.islower() and not text.endswith("?")

    @signature(_ANY, _ANY)
    def _func_likeliest(self, options: Any, scores: Any) -> Any:
        with suppress(TypeError, ValueError):
            return max(zip(options, scores, strict=True), key=lambda pair: float(pair[1]))[0]
        return None


_OPTIONS = jmespath.Options(custom_functions=_Functions())


class _Object(dict[str, Any]):
    """A dict in which JMESPath finds a key however it is spelt."""

    is_row = False  # a row's cell may hold a list or an object written as text

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            name = next((key for key in self if plain(key) == plain(name)), name)
        value = super().get(name, default)
        return _open(cells.unpacked(value) if self.is_row else value)


def _open(value: Any) -> Any:
    value = cells.native(value)
    if isinstance(value, list | tuple):
        return list(map(_open, value))
    return _Object(value) if isinstance(value, dict) else value


def follow(path: str, row: Row) -> Any:
    """What the path finds in a row, or None. One that starts with a filter, `[?...]`, finds the row or nothing."""
    top = _Object(row)
    top.is_row = True
    try:
        return jmespath.search(path, [top] if path.startswith("[?") else top, _OPTIONS)
    except DataError:
        raise
    except RecursionError:
        raise DataError(f"{limits.TOO_DEEP}.") from None
    except (ValueError, TypeError) as error:
        reason = str(error).split("\n")[0][:120].rstrip(" :,.")
        raise DataError(f"{shown(path)} is no column, and fails as a path: {reason}.") from None


def nested_rows(table: Table, path: str) -> Table:
    """The rows in the lists that a path such as `data[].qas[]` leads through. Each has its parents' fields too."""
    rows = table.rows
    places = table.places
    allowance = limits.Allowance(table.file_size)
    steps = [part.strip(". ") for part in path.split("[]")]
    for step in filter(None, steps):
        parents = list(zip(rows, places, strict=True))
        rows = []
        places = []
        for parent, place in parents:
            children = follow(step, parent)
            if not isinstance(children, list):
                children = [children]
            children = [child for child in children if isinstance(child, dict)]
            shared = {key: value for key, value in parent.items() if plain(key) not in ("id", plain(step))}
            size, n_cells = _shared_size(shared)
            allowance.spend(size=size * len(children), cells=n_cells * len(children))
            for number, child in enumerate(children, 1):
                rows.append(shared | child)
                places.append(f"{place}, item {number}")
            limits.check_count(len(rows), "rows")
    if not rows:
        raise DataError(f"{shown(path)} leads to no rows. The fields are {fields_of(table)}.")
    return replace(table, rows=rows, places=places, inside=f"{path}.")


def _shared_size(shared: Row) -> tuple[int, int]:
    """The characters and cells that each child gains. Other lists of rows cost nothing unless they are read."""
    size = 0
    values = list(shared.values())
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    n_cells = len(values)
    for value in values:
        if isinstance(value, list) and not any(isinstance(part, dict | list) for part in value[:1]):
            n_cells += len(value)
            size += sum(len(part) for part in value if isinstance(part, str))
        elif isinstance(value, str):
            size += len(value)
    return size, n_cells


def field_paths(table: Table) -> list[str]:
    """The source's own fields, as a user would give them in `columns`. The shallowest come first."""
    paths: dict[str, None] = {}
    own_columns = set(table.columns)  # the rows also hold what our paths found
    for row in table.rows:
        for column in filter(own_columns.__contains__, row):
            nested = list(islice(_leaves(row[column], as_path(column)), _MOST_LISTED))
            paths |= dict.fromkeys([column] if nested == [as_path(column)] else nested)
        if len(paths) > 10 * _MOST_LISTED:
            break
    return sorted(paths, key=lambda path: path.count("."))


def _leaves(value: Any, path: str, depth: int = 5) -> Iterator[str]:
    """The path to each value. Of a list of objects, only the first is entered."""
    value = cells.native(value)
    if depth and isinstance(value, dict) and value:
        for key, part in value.items():
            yield from _leaves(part, f"{path}.{as_path(str(key))}", depth - 1)
    elif depth and isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _leaves(value[0], f"{path}[]", depth - 1)
    else:
        yield path


def as_path(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else json.dumps(key, ensure_ascii=False)


def fields_of(table: Table) -> str:
    paths = field_paths(table)
    return ", ".join(map(shown, paths[:_MOST_LISTED])) + (" and more" if paths[_MOST_LISTED:] else "")

"""A memo for results and tables, which cannot be hashed. Nothing in the package changes one in place."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Value = TypeVar("Value")


def remembered(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute once for the very same objects.

    The value is dropped when the last argument is collected. The other arguments must outlive that one, or a new
    object could take over their id.
    """
    values: dict[tuple[int, ...], Value] = {}

    @wraps(function)
    def wrapped(*arguments: Any) -> Value:
        key = tuple(map(id, arguments))
        if key not in values:
            values[key] = function(*arguments)
            weakref.finalize(arguments[-1], values.pop, key, None)
        return values[key]

    return wrapped

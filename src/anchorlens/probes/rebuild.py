"""A scikit-learn estimator from its repr, which is all that a run folder keeps of it.

The folder may be someone else's, so the text is parsed and never evaluated. It can name only plain values and
scikit-learn's own classes.
"""

import ast
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.utils import all_estimators

_NAMED_NUMBERS = {"inf": math.inf, "nan": math.nan}
_COLLECTIONS = {ast.List: list, ast.Tuple: tuple, ast.Set: set}


def rebuild(text: str) -> Any:
    """The object whose repr is `text`, or None if the text does not say all that is needed to make it."""
    try:
        return _build(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _build(node: Any) -> Any:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return _call(name, node)
        case ast.List() | ast.Tuple() | ast.Set():
            return _COLLECTIONS[type(node)](_build(element) for element in node.elts)
        case ast.Dict():
            entries = {_build(key): _build(value) for key, value in zip(node.keys, node.values, strict=True)}
            return _without_memory(entries)
        case ast.Name(id=name):
            return _NAMED_NUMBERS[name]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id=name)):
            return -_NAMED_NUMBERS[name]
    value = ast.literal_eval(node)
    if value is Ellipsis:
        raise ValueError("The repr leaves out part of a long list or array.")
    return value


def _call(name: str, call: ast.Call) -> Any:
    constructor = _constructors()[name]
    arguments = [_build(argument) for argument in call.args]
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg == "dtype" and isinstance(keyword.value, ast.Name):
            keywords[keyword.arg] = np.dtype(keyword.value.id)  # NumPy prints dtype=float32, with no quotes
        else:
            keywords[str(keyword.arg)] = _build(keyword.value)
    return constructor(*arguments, **_without_memory(keywords))


def _without_memory(parameters: dict[Any, Any]) -> dict[Any, Any]:
    """`memory` names a cache that is read as pickles. A grid search can set it too, as "step__memory"."""
    return {name: value for name, value in parameters.items() if str(name).split("__")[-1] != "memory"}


@cache
def _constructors() -> dict[str, Callable[..., Any]]:
    """Everything that a repr may call."""
    plain = {"array": np.array, "range": range, "slice": slice, "set": set, "frozenset": frozenset}
    splitters = {
        name: member
        for name, member in vars(model_selection).items()
        if isinstance(member, type) and hasattr(member, "get_n_splits")
    }
    return {**plain, **splitters, **dict(all_estimators())}

"""The errors that a user can fix. The command line prints them as one message and exits with status 2."""

import ast
import re
import shlex
from collections.abc import Iterable
from contextvars import ContextVar

IN_SHELL = ContextVar("in_shell", default=False)
_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_COLUMNS = re.compile(rf"columns=(\{{(?:{_TEXT}: (?:{_TEXT}|None)(?:, )?)+\}})(?=(\.?))")


class AnchorlensError(ValueError):
    """A mistake in the input, with a message that names the cause."""


class DataError(AnchorlensError):
    """Questions that cannot be read or used."""


class ModelError(AnchorlensError):
    """A model that cannot be loaded, or that interventions do not work on."""


class FolderError(AnchorlensError):
    """A folder that cannot be read or written, or that holds another run."""


class RankError(AnchorlensError):
    """Another rank has failed, or the ranks are out of step."""


class Skip(Exception):
    """One example cannot be used, for the reason given. It is counted, and the others go on."""


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise unless `value` is one of `choices`, naming the valid ones."""
    valid = list(choices)
    if value not in valid:
        raise AnchorlensError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")


def option_name(keyword: str, value: object = None) -> str:
    """An option as the user gave it: a flag in a shell, and a keyword in Python."""
    name = f"--{keyword.replace('_', '-')}" if IN_SHELL.get() else keyword
    if value is None:
        return name
    return f"{name} {value}" if IN_SHELL.get() else f"{name}={value!r}"


def worded(message: str) -> str:
    """In a shell, the message with its advice on reading a file as flags that can be pasted."""

    def flags(mapping: re.Match[str]) -> str:
        pairs = ast.literal_eval(mapping[1]).items()
        words = [_quoted(f"{field}={column or ''}") for field, column in pairs]
        text = " ".join(f"--column {word}" for word in words)
        if mapping[2]:  # a full stop follows, which must not be pasted with the last flag
            text += " "
        return text

    if not IN_SHELL.get():
        return message
    return _COLUMNS.sub(flags, message).replace("encoding='cp1252'", "--encoding cp1252")


def _quoted(word: str) -> str:
    return f'"{word}"' if "'" in word and not re.search(r'["$`!\\]', word) else shlex.quote(word)

"""The errors that a user can fix. The command line prints them as one message and exits with status 2."""

from collections.abc import Iterable


class AnchorlensError(ValueError):
    """A mistake in the input, with a message that names the cause."""


class DataError(AnchorlensError):
    """Questions that cannot be read or used."""


class ModelError(AnchorlensError):
    """A model that cannot be loaded, or that interventions do not work on."""


class FolderError(AnchorlensError):
    """A folder that cannot be read or written, or that holds another run."""


class Skip(Exception):
    """One example cannot be used, for the reason given. It is counted, and the others go on."""


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise unless `value` is one of `choices`, naming the valid ones."""
    valid = list(choices)
    if value not in valid:
        raise AnchorlensError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")

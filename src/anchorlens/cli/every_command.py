"""What all commands do with their flags before they run."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from anchorlens.core.paths import user_path


class NotingRepeats(TyperCommand):
    """Some flags can be repeated, so it must be said when one cannot. Scripts append flags to override them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for flag, count in Counter(given).items():
            if count > 1 and not flag.multiple:
                print(f"Note: {flag.opts[0]} takes one value, so only the last counts.", file=sys.stderr)
        return super().parse_args(ctx, args)


def expanding_paths(command: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves the ~ in `--out=~/run` and in quotes."""

    @wraps(command)
    def wrapped(**given: Any) -> None:
        command(**{name: _expanded(value) for name, value in given.items()})

    return wrapped


def _expanded(value: Any) -> Any:
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return user_path(value) if isinstance(value, Path) else value

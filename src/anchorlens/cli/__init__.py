"""The command line: flags to calls. Commands import the library only when they run, so that --help is quick."""

import sys

from anchorlens.cli.commands import app
from anchorlens.errors import AnchorlensError

__all__ = ["app", "main"]


def main() -> None:
    try:
        app(prog_name="anchorlens")
    except AnchorlensError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

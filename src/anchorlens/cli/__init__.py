"""The command line: flags to calls. Commands import the library only when they run, so that --help is quick."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress

from typer import Typer

from anchorlens.cli import addons, circuits, commands, comparing, generated, highlighting, intervening
from anchorlens.cli.every_command import NotingRepeats, expanding_paths
from anchorlens.cli.threads import sleeping_threads
from anchorlens.core.errors import IN_SHELL, AnchorlensError, RankError, worded
from anchorlens.core.ranks import board

app = Typer(
    help="Shows where a language model's sense of being right comes from: the question or the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_WRITTEN: tuple[Callable[..., None], ...] = (
    commands.example,
    commands.run,
    commands.calibrate,
    commands.inspect,
    commands.label,
    addons.relabel,
    commands.plot,
    comparing.compare,
    commands.report,
    addons.sources,
    intervening.intervene,
    intervening.generate,
    circuits.knockout,
    circuits.heads,
    addons.detect,
    highlighting.highlight,
    addons.experiment,
)
_GENERATED = generated.analysis_commands(but=[command.__name__ for command in _WRITTEN])
for command in (*_WRITTEN, *_GENERATED):
    app.command(cls=NotingRepeats)(expanding_paths(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal's encoding has Δ
    token = IN_SHELL.set(True)
    try:
        with sleeping_threads():
            app(prog_name="anchorlens")
    except AnchorlensError as error:
        _print_once(worded(f"Error: {error}"))
        sys.exit(2)
    finally:
        IN_SHELL.reset(token)


def _print_once(message: str) -> None:
    """On the first rank that fails. The others wait for it, since torchrun kills them all once one has ended."""
    notes = board()
    if notes is None:
        print(message, file=sys.stderr)
        return
    key = notes.numbered(f"error of {sys.argv[1:]}")
    printer = notes.post_first(key, notes.rank)
    if printer == notes.rank:
        print(message, file=sys.stderr, flush=True)
        notes.post(f"{key}/printed", True)
    with suppress(RankError):
        notes.wait_for(f"{key}/printed", printer, seconds=10)

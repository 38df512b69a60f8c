"""Users' text in figures and pages: shown as it is, never as maths, and never as an empty box."""

import textwrap
import unicodedata
from contextlib import suppress
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.textpath import text_to_path

_WHITESPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"})
_NEVER_DRAWN = ("Cc", "Cs", "Co", "Cn")  # Unicode's controls, surrogates, private and unassigned characters
_fallback_families = ["DejaVu Sans"]  # it grows as `plain` meets other scripts


def show_whitespace(token: str) -> str:
    """A token with its spaces and line ends made visible."""
    return token.translate(_WHITESPACE) or "∅"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def plain(text: object) -> str:
    """Find a font for each character. One that no font has is written as an escape, which a reader can look up."""
    return "".join(char if _can_draw(char) else ascii(char)[1:-1] for char in str(text))


def literal() -> dict[str, Any]:
    """Text properties that switch maths off. They stay on the artist, so a later savefig is safe too."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families()}


def inches(text: str, size: float) -> float:
    """The width of one line of text."""
    font = font_manager.FontProperties(family=_families(), size=size)
    points, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return points / 72


def wrap(text: str, width: float, size: float, max_lines: int = 3) -> str:
    """Break each line of the text into at most `max_lines` that fit in `width` inches."""
    wrapped = []
    for line in plain(text).split("\n"):
        fitting_characters = len(line) * width / max(inches(line, size), 0.01)
        if len(line) <= fitting_characters:
            wrapped.append(line)
        else:
            line_length = max(int(fitting_characters * 0.95), 8)
            wrapped += textwrap.wrap(line, line_length, max_lines=max_lines)
    return "\n".join(wrapped)


def _families() -> list[str]:
    return [*rcParams["font.family"], *_fallback_families]


def _can_draw(char: str) -> bool:
    if char == "\n" or (char.isascii() and char.isprintable()):
        return True
    if any(_has_glyph(family, char) for family in _families()):
        return True
    if unicodedata.category(char) in _NEVER_DRAWN:
        return False
    family = _family_with(char, len(font_manager.fontManager.ttflist))
    if family is None:
        return False
    _fallback_families.append(family)
    return True


@cache
def _family_with(char: str, n_installed: int) -> str | None:
    """A sans-serif one if possible. `n_installed` makes it search again once the user has added a font."""
    regular = {font.name for font in font_manager.fontManager.ttflist if font.weight in (400, "normal")}
    for family in sorted(regular, key=lambda name: ("Sans" not in name, name)):
        # Last Resort has a box for every character, and a condensed font is too light.
        if "Last Resort" in family or "Condensed" in family:
            continue
        if _has_glyph(family, char):
            return family
    return None


def _has_glyph(family: str, char: str) -> bool:
    with suppress(RuntimeError, OSError):  # FreeType cannot scale a bitmap font, such as one of colour emoji
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        return bool(font_manager.get_font(path).get_char_index(ord(char)))
    return False

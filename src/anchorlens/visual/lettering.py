"""Users' text in figures and pages: shown as it is, never as maths, and never as an empty box."""

from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.textpath import text_to_path

_FALLBACK_FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK JP",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
)
_WHITESPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"})


def show_whitespace(token: str) -> str:
    """A token with its spaces and line ends made visible."""
    return token.translate(_WHITESPACE) or "∅"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def plain(text: object) -> str:
    """Write the characters that no installed font has as escapes, which a reader can look up."""
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        for family in _families()
    ]
    return "".join(
        char if char == "\n" or any(font.get_char_index(ord(char)) for font in fonts) else ascii(char)[1:-1]
        for char in str(text)
    )


def literal() -> dict[str, Any]:
    """Text properties that switch maths off. They stay on the artist, so a later savefig is safe too."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families()}


def inches(text: str, size: float) -> float:
    """The width of one line of text."""
    font = font_manager.FontProperties(family=_families(), size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _families() -> list[str]:
    return [*rcParams["font.family"], *_installed_fallbacks()]


@cache
def _installed_fallbacks() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in _FALLBACK_FONTS if name in installed]

"""The README and the manual's pages, and the code that they hold."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced(page):
    """Each code block in order, as its language (with any title) and its code."""
    return re.findall(r"^```([^\n]+)\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def blocks(page, language):
    return [code for found, code in fenced(page) if found == language]


def shell_commands(code):
    """The words of each line."""
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]

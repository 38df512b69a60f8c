"""Pieces of HTML that need no network, and work both in a notebook and as a saved page."""

import base64
import gzip
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from anchorlens.core.errors import FolderError
from anchorlens.core.paths import user_path


@dataclass(frozen=True, repr=False)
class Html:
    """A view. As a notebook cell's value it shows itself, and `save` writes it as a page.

    `first + second` is one view that holds both, with one copy of the scripts they share.
    """

    body: str
    title: str = "anchorlens"
    scripts: tuple[str, ...] = ()  # <script> elements, which run after the body is in place

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the view as one page that opens without a network."""
        file = user_path(path)
        page = render("page.html", title=self.title, content=Markup(str(self)))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(page, encoding="utf-8")
        except OSError as error:
            raise FolderError(f"Cannot write {file}: {error.strerror}.") from error
        return file

    def __add__(self, other: "Html") -> "Html":
        distinct_scripts = tuple(dict.fromkeys([*self.scripts, *other.scripts]))
        return Html(self.body + other.body, self.title, distinct_scripts)

    def __str__(self) -> str:
        return render(
            "view.html", body=Markup(self.body), scripts=[Markup(script) for script in self.scripts]
        )

    def __repr__(self) -> str:
        return f"<{self.title}: show it in a notebook, or call .save('view.html')>"

    def _repr_html_(self) -> str:
        return str(self)


def render(template: str, /, **values: Any) -> str:
    """Fill a template. Every value is escaped unless it is `Markup`."""
    return _environment().get_template(template).render(values)


@cache
def script(name: str) -> str:
    """One of our JavaScript files as a <script> element."""
    return f"<script>{render(name)}</script>"


def pack(content: bytes) -> str:
    """Compress bytes into text that no HTML parser can misread. unpack.js is the reverse."""
    return base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0)).decode()


def pack_json(value: object) -> str:
    return pack(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


def pack_records(records: Iterable[Mapping[str, Any]]) -> str:
    return pack(pd.DataFrame(list(records)).to_json(orient="records").encode())


def number(value: Any, digits: int = 0, unit: str = "") -> str:
    """A number for a reader, or a dash where there is none."""
    if pd.isna(value):
        return "–"
    return f"{value:z,.{digits}f}{unit}".replace("-", "−")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("anchorlens.visual"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "packed": pack_records}
    environment.tests["missing"] = pd.isna
    return environment

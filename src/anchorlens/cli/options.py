"""Flags that several commands share, and their text as Python values."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from anchorlens.errors import AnchorlensError
from anchorlens.settings import Settings

Folder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=COLUMN", help="Read a field from a column. FIELD= leaves it unread."),
]
Datasets = Annotated[list[str] | None, Option("--dataset", help="Only this data set. Repeat for several.")]
Limit = Annotated[int | None, Option(help="A seeded random sample of this many rows of each set.")]
Picture = Annotated[Path | None, Option("--output", "-o", help="Also save the figure: .png, .pdf or .svg.")]
RunModel = Annotated[str | None, Option("--model", help="Where the run's model is now, if it has moved.")]
Device = Annotated[str | None, Option(help="cuda, mps or cpu. Found by itself.")]
DeviceMap = Annotated[
    str | None, Option(help="Split the model over devices: auto, or a JSON object of module to device.")
]
OffloadFolder = Annotated[str | None, Option(help="Where a device map may offload weights to disk.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's repository run its own code.")
]
BatchTokens = Annotated[int | None, Option(help="The most new tokens in one pass.")]


def named_data(values: list[str] | None) -> list[tuple[str | None, str]] | None:
    """Each `[NAME=]DATA` as a pair. An existing file whose name holds "=" is still a file."""
    pairs: list[tuple[str | None, str]] = []
    for value in values or []:
        name, equals, source = value.partition("=")
        pairs.append((name, source) if equals and not Path(value).exists() else (None, value))
    return pairs or None


def column_map(values: list[str] | None) -> dict[str, str | None] | None:
    for value in values or []:
        if "=" not in value:
            raise AnchorlensError(f"--column takes FIELD=COLUMN, as in question=Query, not {value!r}.")
    return {
        field: column or None for field, _, column in (value.partition("=") for value in values or [])
    } or None


def loading(*, device_map: str | None, **options: Any) -> dict[str, Any]:
    """The model's options that were given."""
    if device_map is not None:
        try:
            options["device_map"] = (
                json.loads(device_map) if device_map.lstrip().startswith("{") else device_map
            )
        except ValueError as error:
            raise AnchorlensError(f"--device-map is not valid JSON: {error}.") from None
    return {name: value for name, value in options.items() if value not in (None, False)}


def default_folder(model: str, settings: Settings, *more: object) -> Path:
    """The same command finds its folder again, and other settings get another."""
    digest = hashlib.sha256(json.dumps([model, asdict(settings), *more]).encode()).hexdigest()[:6]
    return Path("runs") / (re.sub(r"[^\w.-]+", "-", Path(model).name) + f"-{digest}")


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise AnchorlensError(f"A figure's name must end in .png, .pdf or .svg, and {path.name} does not.")

"""Flags that several commands share, and their text as Python values."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.model_options import MODEL_OPTIONS
from anchorlens.core.paths import user_path
from anchorlens.core.settings import Settings

Folder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="FIELD=COLUMN",
        help="Read a field from a column or a path. FIELD= leaves it unread. rows=PATH reads a nested list.",
    ),
]
Encoding = Annotated[
    str | None, Option(help="That of a text file, such as cp1252. By default it is detected.")
]
Datasets = Annotated[list[str] | None, Option("--dataset", help="Only this data set. Repeat for several.")]
Limit = Annotated[int | None, Option(help="A seeded random sample of this many rows of each set.")]
Picture = Annotated[Path | None, Option("--output", "-o", help="Also save the figure: .png, .pdf or .svg.")]
By = Annotated[
    str | None, Option(help="Split the figure by this column of the examples, or a sweep by pathway.")
]
Model = Annotated[str, Option(help="A hub name or a local folder.")]
Out = Annotated[Path | None, Option(help="The run folder. By default runs/MODEL-HASH.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit.")]
RunModel = Annotated[str | None, Option("--model", help="Where the run's model is now, if it has moved.")]
Device = Annotated[str | None, Option(help="cuda, mps or cpu. By default cuda if there is one, or else cpu.")]
DeviceMap = Annotated[
    str | None, Option(help="Split the model over devices: auto, or a JSON object of module to device.")
]
OffloadFolder = Annotated[str | None, Option(help="Where a device map may offload weights to disk.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's repository run its own code.")
]
Reader = Annotated[
    str, Option(help="What finds the answer in a sentence: auto, rules, or a reading model's name or folder.")
]
Probe = Annotated[
    str,
    Option(
        help="logistic, mass_mean, a scikit-learn classifier such as 'LinearSVC(C=0.01)', or a run folder "
        "whose probes are used as they are."
    ),
]
ProbeDataset = Annotated[str | None, Option(help="With --probe DIR, use only the probes of this set.")]
TensorParallel = Annotated[
    int | None, Option(help="Under torchrun, split each copy of the model over this many ranks.")
]
BatchTokens = Annotated[int | None, Option(help="The most new tokens in one pass.")]

SPANS = "question, subject, property, context, answer, last_prompt_token, whole_question, random or restated"
_ALWAYS_HASHED = 14  # the first release's settings, which come first


def named_data(values: list[str] | None) -> list[tuple[str | None, str]] | None:
    """Each `[NAME=]DATA` as a pair. An existing file whose name holds "=" is still a file."""
    pairs: list[tuple[str | None, str]] = []
    for value in values or []:
        name, equals, source = value.partition("=")
        if equals and not user_path(value).exists():
            pairs.append((name, source))
        else:
            pairs.append((None, value))
    return pairs or None


def column_map(values: list[str] | None) -> dict[str, str | None] | None:
    columns: dict[str, str | None] = {}
    for value in values or []:
        field, equals, column = value.partition("=")
        if not equals:
            raise AnchorlensError(f"--column takes FIELD=COLUMN, as in question=Query, not {value!r}.")
        if columns.get(field, column or None) != (column or None):
            raise AnchorlensError(f"--column maps {field} twice, and a field is read from one column.")
        columns[field] = column or None
    return columns or None


def loading(given: dict[str, Any]) -> dict[str, Any]:
    """The model's options among a command's flags, where they were set."""
    options = {
        name: given[name]
        for name in MODEL_OPTIONS
        if given.get(name) is not None and given[name] is not False
    }
    if options.get("device_map", "").lstrip().startswith("{"):
        try:
            options["device_map"] = json.loads(options["device_map"])
        except ValueError as error:
            raise AnchorlensError(f"--device-map is not valid JSON: {error}.") from None
    return options


def typed_settings(context: Context, settings: Settings) -> dict[str, Any]:
    """Those whose flags were typed. Given probes bring their own defaults for the others."""
    typed = {}
    for name, value in asdict(settings).items():
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            typed[name] = value
    return typed


def numbers(flag: str, values: list[str] | None) -> list[Any] | None:
    """Each value is a list such as 0-5,9. An entry such as 5.1 is a pair."""
    if not values:
        return None
    parsed: list[Any] = []
    for entry in ",".join(values).split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:([-.:])(\d{1,4}))?\s*", entry)
        if not match:
            raise AnchorlensError(f"{flag} takes numbers from 0 and ranges, as in 0-5,9, not {entry!r}.")
        first = int(match[1])
        separator = match[2]
        last = int(match[3]) if separator else first
        if separator in (".", ":"):
            parsed.append((first, last))
        elif last < first:
            raise AnchorlensError(f"{flag} has the empty range {entry}.")
        else:
            parsed.extend(range(first, last + 1))
    return parsed


def default_folder(model: str, settings: Settings, *more: object) -> Path:
    """The same command finds its folder again, and other settings get another."""
    # A later setting counts only if it is set, so that earlier folders keep their names.
    hashed = {}
    for index, (name, value) in enumerate(asdict(settings).items()):
        if index < _ALWAYS_HASHED or value != getattr(Settings, name):
            hashed[name] = value
    digest = hashlib.sha256(json.dumps([model, hashed, *more]).encode()).hexdigest()[:6]
    model_name = re.sub(r"[^\w.-]+", "-", Path(model).name)
    return Path("runs") / f"{model_name}-{digest}"


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise AnchorlensError(f"A figure's name must end in .png, .pdf or .svg, and {path.name} does not.")

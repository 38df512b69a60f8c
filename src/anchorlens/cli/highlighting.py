"""The command that shades responses sentence by sentence."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.core.errors import AnchorlensError


def highlight(
    folder: Annotated[Path, Argument(metavar="DIR", help="A saved detector, or a run folder.")],
    data: Annotated[list[str], Argument(metavar="FILE...", help="Rows with a question, a context or both.")],
    output: Annotated[Path, Option("--output", "-o", help="The HTML file.")] = Path("highlights.html"),
    detector: Annotated[
        str | None, Option(help="For a run folder, the kind of detector to fit. By default probe.")
    ] = None,
    column: flags.Columns = None,
    encoding: flags.Encoding = None,
    max_new_tokens: Annotated[
        int | None, Option(help="For rows with no response, which the model answers. By default 256.")
    ] = None,
    model: flags.RunModel = None,
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
) -> None:
    """Shade each sentence of any responses by its P(right), in a page that needs no network."""
    loading: dict[str, Any] = flags.loading(locals()) | {"model": model}
    if output.suffix.lower() not in (".html", ".htm"):
        raise AnchorlensError(f"The page's name must end in .html, and {output.name} does not.")
    if (folder / "run.json").exists():
        fitted = al.load(folder, **loading).detector(detector or "probe")
    elif detector:
        raise AnchorlensError(f"--detector is for a run folder, and {folder} is none.")
    else:
        fitted = al.load_detector(folder, **loading)
    with printing.warnings_as_notes():
        highlights = fitted.highlight(
            flags.named_data(data),
            columns=flags.column_map(column),
            encoding=encoding,
            max_new_tokens=max_new_tokens,
        )
    p_right = highlights.table["p_right"]
    print(f"Sentences scored: {p_right.count():,}. With a P(right) under 0.5: {(p_right < 0.5).sum():,}.")
    print(f"Wrote {highlights.save(output)}")

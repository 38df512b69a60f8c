"""What the commands that add to a finished run share."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import anchorlens as al
from anchorlens.cli import options as flags
from anchorlens.cli import printing
from anchorlens.core.ranks import is_first


def _open(
    folder: flags.Folder,
    *,
    model: flags.RunModel = None,
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    offload_folder: flags.OffloadFolder = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    batch_tokens: flags.BatchTokens = None,
    tensor_parallel: flags.TensorParallel = None,
) -> Any:
    return al.load(folder, model=model, **flags.loading(locals()))


def on_a_run(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `_open`, and calls it with the study and its folder."""
    folder, *loading_flags = inspect.signature(_open).parameters.values()

    @wraps(command)
    def wrapped(**given: Any) -> None:
        flags.check_picture(given.get("output"))
        loading = {flag.name: given.pop(flag.name) for flag in loading_flags}
        study = _open(given["folder"], **loading)
        # Every rank takes part in the passes, and one prints and draws.
        speaks = is_first(f"{command.__name__} in {Path.cwd()} with {given}")
        with nullcontext() if speaks else printing.silenced():
            command(study, **given)

    _, _, *command_flags = inspect.signature(command).parameters.values()  # after the study and the folder
    wrapped.__signature__ = inspect.Signature([folder, *command_flags, *loading_flags])  # type: ignore[attr-defined]
    return wrapped


def save_plot(result: Any, *paths: Path | None, **options: Any) -> None:
    if printing.IS_SILENT.get():
        return
    figure = result.plot(**options)
    for path in filter(None, paths):
        printing.save_figure(figure, path)


def check_by(study: Any, by: str | None, extra_splits: Sequence[str] = ()) -> None:
    """Before the work, and not once it is done."""
    from anchorlens.analysis.subsets import group_names

    if by is not None and by not in extra_splits:
        group_names(study.examples, by)

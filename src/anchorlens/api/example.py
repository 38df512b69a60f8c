"""The finished study that ships with the package. `make example` makes it."""

from pathlib import Path
from typing import Any

from anchorlens.api.entry import Folder, open_state
from anchorlens.api.study import Study
from anchorlens.core.errors import FolderError
from anchorlens.core.model_options import ModelOptions
from anchorlens.core.progress import Progress
from anchorlens.core.results import Results
from anchorlens.pipeline.sharing import taking_turns
from anchorlens.report.publishing import publish
from anchorlens.store.folder import RunFolder, RunIdentity

SHIPPED = Path(__file__).with_name("example_study")
SETS = ("Countries", "Places")


def load_example(
    *, out: Folder | None = None, model: Any = None, progress: bool = True, **options: Any
) -> Study:
    """Open a finished study of SmolLM2-135M-Instruct on the built-in sets Countries and Places.

    Its summary, tables, figures and report need no download. An experiment on it loads the model.

    Args:
        out: A run folder to copy it to, with its figures and report. Experiments are then saved there, and the
            same call opens it again. By default they stay in memory, and `report()` writes `example-report.html`
            in the current folder.
        model: The model, if you have loaded it already or keep it in a folder. Another model is refused.
        progress: Show progress.
        **options: As for [`load`][anchorlens.load].
    """
    model_options = ModelOptions.from_keywords("load_example", options)
    reporter = Progress(progress)
    example = RunFolder(SHIPPED).read()
    if out is None:
        state = open_state(example, None, model, model_options, reporter)
        state.default_report = Path("example-report.html")
        return Study(state)
    folder = RunFolder(out)
    if folder.path.resolve().is_relative_to(SHIPPED.resolve()):
        raise FolderError(f"{folder.path} is part of the package. Choose another folder.")
    with taking_turns(folder):
        _copy_once(example, folder, reporter)
    return Study(open_state(folder.read(), folder, model, model_options, reporter))


def _copy_once(example: Results, folder: RunFolder, progress: Progress) -> None:
    with folder.locked():
        present = folder.started_record()
        if present is None:
            # It starts as any run does, so that a copy which is stopped is made again.
            folder.write_record(example.record | {"datasets": {}})
            publish(example, folder, progress)
        elif not RunIdentity.of(example.record).is_part_of(RunIdentity.of(present)):
            raise FolderError(f"{folder.path} holds another run. Choose another folder for the example.")

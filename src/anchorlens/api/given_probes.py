"""What `probe=` and `probe_dataset=` stand for, when they give probes and do not name a kind to fit."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anchorlens.api.study import Probe, Study
from anchorlens.core.errors import IN_SHELL, AnchorlensError, check_choice
from anchorlens.core.paths import user_path
from anchorlens.core.results import Results
from anchorlens.core.settings import GIVEN_PROBES, PROBES, Settings
from anchorlens.pipeline.given_probes import read_given
from anchorlens.probes.given import GivenProbes
from anchorlens.store.folder import RunFolder


def gives_probes(probe: Any) -> bool:
    """Whether it is a study, directions or a folder. Text in which brackets follow a name is a classifier."""
    if isinstance(probe, str):
        name, bracket, _ = probe.partition("(")
        is_classifier = bool(bracket) and name.strip().isidentifier() and not _is_folder(probe)
        return probe not in PROBES and not is_classifier
    return isinstance(probe, Study | Mapping | Probe | os.PathLike)


def settle_probes(
    options: dict[str, Any], dataset: str | None, out: RunFolder | None
) -> tuple[Settings, GivenProbes | None]:
    """The settings of a run with these options, and its probes if they are given."""
    probe = options.get("probe")
    if dataset is not None and (not gives_probes(probe) or isinstance(probe, Mapping)):
        raise AnchorlensError(
            f"{_named('probe_dataset')} chooses among a study's sets, "
            f"so {_named('probe')} must be a study or its folder."
        )
    if not gives_probes(probe):
        return Settings.from_keywords(options), None
    given = _read(probe, dataset, out)
    fitted_at = {}
    if given.study is not None:
        fitted_at = {name: given.study["settings"][name] for name in ("site", "position")}
    settings = Settings.from_keywords(fitted_at | options | {"probe": given.setting})
    for name, value in fitted_at.items():
        if getattr(settings, name) != value:
            raise AnchorlensError(
                f"The given probes were fitted at the {name} {value!r}, and cannot read {getattr(settings, name)!r}. "
                f"Leave out {_named(name)}, and the run uses theirs."
            )
    if settings.penalty != Settings.penalty:
        raise AnchorlensError(
            f"Given probes are not fitted again, so {_named('penalty')} cannot change them."
        )
    return settings, given


def _read(probe: Any, dataset: str | None, out: RunFolder | None) -> GivenProbes:
    if isinstance(probe, Probe):
        raise AnchorlensError("A Probe needs its layer: give probe={layer: Probe(direction, bias)}.")
    if isinstance(probe, Mapping):
        return GivenProbes.of_directions(probe)
    if isinstance(probe, Study):
        if given := probe._state.runner.given_probes:
            return _passed_on(given, dataset)
        return _fitted_by(probe._state.results, dataset, probe.folder)
    if not _is_folder(probe):
        return _passed_on(_kept_in(out, probe), dataset)
    folder = RunFolder(probe)
    if given := read_given(folder, folder.read_record()):
        return _passed_on(given, dataset)
    return _fitted_by(folder.read(), dataset, folder.path)


def _fitted_by(results: Results, dataset: str | None, folder: Path | None) -> GivenProbes:
    if dataset is not None:
        check_choice(_named("probe_dataset"), dataset, results.record["datasets"])
    return GivenProbes.of_study(results, results.datasets(dataset), str(folder) if folder else None)


def _passed_on(given: GivenProbes, dataset: str | None) -> GivenProbes:
    """A run that was given its probes hands on those, with the rows that they were fitted on."""
    if dataset is None:
        return given
    if given.study is None:
        raise AnchorlensError(
            f"These probes are directions, and {_named('probe_dataset')} has no set to choose."
        )
    check_choice(_named("probe_dataset"), dataset, given.sets)
    return GivenProbes(given.layers, {dataset: given.sets[dataset]}, given.study)


def _kept_in(out: RunFolder | None, probe: str | os.PathLike[str]) -> GivenProbes:
    """The run's own copy, so that the same command carries on after the study's folder is gone."""
    if out and out.read_file("run.json"):
        record = out.read_record()
        study = record.get("given_probes", {}).get("study") or {}
        is_its_folder = study.get("folder") == str(user_path(probe).absolute())
        is_its_setting = probe == record["settings"]["probe"]
        if (is_its_folder or is_its_setting) and (given := read_given(out, record)):
            return given
    if os.fspath(probe).startswith(GIVEN_PROBES):
        raise AnchorlensError(
            f"{probe!r} is only a checksum of given probes. Set {_named('probe')} to the study that has them."
        )
    raise AnchorlensError(
        f"{_named('probe')} must be 'logistic', 'mass_mean' or a linear scikit-learn classifier, or else name a "
        f"run folder. There is no folder {os.fspath(probe)!r}."
    )


def _is_folder(path: str | os.PathLike[str]) -> bool:
    try:
        return bool(os.fspath(path)) and user_path(path).is_dir()
    except OSError:  # a classifier's repr can be too long for a name
        return False


def _named(option: str) -> str:
    return f"--{option.replace('_', '-')}" if IN_SHELL.get() else option

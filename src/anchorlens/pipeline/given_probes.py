"""Given probes in a run's folder, and what a reader of such a run must be told."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError

from anchorlens.core.errors import FolderError
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import PROMPT_SETTINGS, Settings
from anchorlens.probes.given import GivenProbes
from anchorlens.stats.layers import later_half
from anchorlens.stats.pathways import says_right
from anchorlens.store.contents import GIVEN
from anchorlens.store.folder import RunFolder

_NEARLY_ALL = 95  # percent of the verdicts
_MANY_SATURATED = 5  # percent of a layer's probabilities


def files_of(given: GivenProbes | None) -> dict[str, bytes]:
    """What is saved with the record at the start of a run."""
    return {} if given is None else {GIVEN: given.to_bytes()}


def read_given(folder: RunFolder, record: Record) -> GivenProbes | None:
    """The probes that the folder's run was given, if it was. Its settings hold their checksum."""
    if "given_probes" not in record:
        return None
    with suppress(SafetensorError, ValueError, KeyError, TypeError):
        given = GivenProbes.from_bytes(folder.read_file(GIVEN) or b"")
        if given.setting == record["settings"]["probe"]:
            return given
    raise FolderError(
        f"{folder.path / GIVEN} is missing or damaged. Give the command that made the run again, with its probes."
    )


def layers_in_words(layers: Sequence[int]) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layers {', '.join(map(str, layers[:-1]))} and {layers[-1]}"


def later_layers(results: Results) -> list[int]:
    return results.layers[later_half(len(results.layers))]


def given_probes_in_brief(results: Results) -> Iterator[str]:
    """What a table of this run's numbers must say, to be read alone. They hold users' text, unescaped."""
    if results.has_given_directions:
        yield "The probes were given as directions. If they were fitted on any of these rows, the AUC is too high."
    elif results.has_given_probes:
        sets = ", ".join(results.record["given_probes"]["study"]["datasets"])
        yield f"The probes were given, and come from a study of {sets}."
    if len(results.layers) < results.record["model"]["n_layers"]:
        yield (
            f"They are only for {layers_in_words(results.layers)}, so the later half of the layers stands for "
            f"{layers_in_words(later_layers(results))}."
        )


def about_given_probes(results: Results) -> Iterator[str]:
    """Sentences for `Study.warnings`. They hold users' text, unescaped."""
    entry = results.record.get("given_probes")
    if entry is None:
        return
    study = entry["study"]
    if study is None:
        origin = (
            "They are your own directions: if they were fitted on any of these rows, the AUC is too high."
        )
    else:
        origin = f"They come from a study of {', '.join(study['datasets'])}."
    yield (
        f"The probes were given, and not fitted here. {origin} The shuffled-label control scores the same probes "
        "against shuffled labels, and there is no agreement with another probe seed."
    )
    layers = entry["layers"]
    if len(layers) < results.record["model"]["n_layers"]:
        later = layers_in_words(later_layers(results))
        yield f"Probes were given only for {layers_in_words(layers)}. “The later layers” means {later} here."
    if study is not None:
        yield from _about_prompts(study["settings"], results.record["settings"])
    for name in results.probed():
        if study is not None:
            yield f"{name}: {_about_seen_rows(results, name, study['datasets'])}"
        yield from _about_scale(results, name)


def _about_prompts(fitted_under: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    there = Settings(**fitted_under)
    here = Settings(**settings)
    changed = [
        f"{name} is {getattr(there, name)!r} there and {getattr(here, name)!r} here"
        for name in PROMPT_SETTINGS
        if getattr(there, name) != getattr(here, name)
    ]
    if changed:
        yield f"The given probes were fitted under another prompt: {'; '.join(changed)}."


def _about_seen_rows(results: Results, name: str, sources: list[str]) -> str:
    seen = results.record["datasets"][name]["seen"]
    n_seen = sum(seen.values())
    n_used = results.overview.set_index("dataset")["used"][name]
    is_pooled = len(sources) > 1 and name not in sources
    mean = "the mean of the folds' probes"
    if len(sources) > 1:
        mean += " over all the study's sets" if is_pooled else " of the study's set with this name"
    if not n_seen:
        return f"the probes were fitted on none of its {n_used:,} examples, which are scored by {mean}."
    counts = ", ".join(f"{count:,} with {source}" for source, count in seen.items())
    sentence = (
        f"{n_seen:,} of {n_used:,} examples share a question, a subject or a fold_group with the probes' training "
        f"rows ({counts}). Each is scored by the fold that never saw it"
    )
    if n_seen < n_used:
        advice = (
            " To score all rows with one set's probes, set probe_dataset (--probe-dataset)."
            if is_pooled
            else ""
        )
        return f"{sentence}, and the others by {mean}.{advice}"
    return f"{sentence}. That leaves no example for a pathway probe to learn from, so self-awareness is not tested."


def _about_scale(results: Results, name: str) -> Iterator[str]:
    """A fitted probe is centred and scaled for its data. A given one need not be."""
    scores = results.scores[results.scores["dataset"] == name]
    later = scores[scores["layer"].isin(later_layers(results))]
    share_right = 100 * says_right(later["p_clean"].to_numpy()).mean()
    for verdict, share in (("right", share_right), ("wrong", 100 - share_right)):
        if share > _NEARLY_ALL:
            yield (
                f"{name}: {share:.0f}% of the later layers' verdicts are “{verdict}”. If the probes' bias does not "
                "suit these data, flips and pathways say little. The AUC and the sources do not depend on it."
            )
    saturated = 100 * scores["p_clean"].isin([0, 1]).groupby(scores["layer"]).mean()
    if saturated.max() > _MANY_SATURATED:
        yield (
            f"{name}: at layer {saturated.idxmax()}, {saturated.max():.0f}% of the probabilities round to 0 or 1. "
            "They tie, which pulls the AUC towards 0.5. Divide the direction and the bias by the same large number."
        )

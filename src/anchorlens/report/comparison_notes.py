"""What a comparison rests on, and what could mislead its reader. The sentences hold users' text, unescaped."""

from collections.abc import Iterator
from typing import Any

from anchorlens.analysis.comparison import Pairing, Pairings, StudySet, study_sets
from anchorlens.analysis.shared_questions import SharedQuestions, comparable, shows
from anchorlens.analysis.sources import LATER, about_answer_shares
from anchorlens.core.results import Results, Runs
from anchorlens.core.settings import GIVEN_PROBES, Settings
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline.given_probes import given_probes_in_brief
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.report.paper import with_supplied_responses
from anchorlens.stats.estimates import MIN_GROUPS
from anchorlens.stats.tables import usable
from anchorlens.visual.lettering import shorten

_SAMPLING = ("limit", "seed")  # what these change shows in the count of shared questions


def about_sharing(pairings: Pairings) -> list[str]:
    """How many questions each other study shares with the first, set by set."""
    return [sharing_in_words(pairing) for set_pairings in pairings.values() for pairing in set_pairings]


def sharing_in_words(pairing: Pairing) -> str:
    first = pairing.first
    other = pairing.other
    alias = "" if other.name == first.name else f" (as {other.name})"
    of_all = "" if len(other.examples) == len(pairing.shared) else f", among its {len(other.examples):,}"
    return (
        f"{first.name}: {other.study}{alias} shares {len(pairing.shared):,} of the {len(first.examples):,} "
        f"questions of {first.study}{of_all}. Both have a usable answer to {len(pairing.shared.usable()):,}."
    )


def comparison_warnings(runs: Runs, pairings: Pairings, *, name_left_out: bool) -> list[str]:
    warnings = about_other_settings(runs)
    if name_left_out:
        warnings += _about_left_out(runs, pairings)
    for name, set_pairings in pairings.items():
        for pairing in set_pairings:
            warnings += [f"{name}: {text}" for text in (*_about_rows(pairing), *_about_inputs(pairing))]
    warnings += about_measures(pairings)
    supplied = []
    for title, results in runs:
        if names := [name for name in with_supplied_responses(results) if name in _names(title, pairings)]:
            supplied.append(f"{title} ({', '.join(names)})")
    if supplied:
        warnings.append(
            f"Responses were supplied in {', '.join(supplied)}, so the accuracy may not be the model's."
        )
    return warnings


def about_other_questions(pairings: Pairings) -> list[str]:
    """The sentences of `about_sharing` for the sets whose questions are not all the same."""
    sentences = []
    for set_pairings in pairings.values():
        for pairing in set_pairings:
            if len(pairing.shared) < max(len(pairing.first.examples), len(pairing.other.examples)):
                sentences.append(sharing_in_words(pairing))
    return sentences


def about_other_settings(runs: Runs) -> list[str]:
    """A sentence for each study that was run in another way than the first, and for each with given probes."""
    (first_title, first), *others = runs
    first_choices = _choices(first)
    sentences = []
    for title, results in others:
        changes = [
            _change(name, value, first_choices[name])
            for name, value in _choices(results).items()
            if value != first_choices[name]
        ]
        if changes:
            sentences.append(f"{title} differs from {first_title} in {', '.join(changes)}.")
    for title, results in runs:
        if results.has_given_probes:
            sentences.append(f"{title}: {' '.join(given_probes_in_brief(results))}")
    return sentences


def _change(name: str, value: Any, first_value: Any) -> str:
    """The checksum of given probes would tell a reader nothing."""
    other, first = (
        "given" if name == "probe" and choice.startswith(GIVEN_PROBES) else shorten(repr(choice), 60)
        for choice in (value, first_value)
    )
    return "the given probes" if other == first == "given" else f"{name} ({other} against {first})"


def about_measures(pairings: Pairings) -> list[str]:
    """Why a study lacks a measure, or why one is in doubt."""
    sentences = []
    for set_pairings in pairings.values():
        sets = study_sets(set_pairings)
        any_has_sources = any(len(study_set.source_scores) for study_set in sets)
        for study_set in sets:
            sentences += [f"{study_set.study}, {text}" for text in _about_set(study_set, any_has_sources)]
    return sentences


def _about_set(study_set: StudySet, any_has_sources: bool) -> Iterator[str]:
    name = study_set.name
    if not study_set.has_probe:
        yield f"{name}: there is no probe, so only the accuracy is compared."
        return
    yield from probe_notes(study_set.results, [name])
    if study_set.source_scores.empty:
        if any_has_sources:
            yield f"{name}: the sources were not measured, so there are no shares."
    elif study_set.rows_of(study_set.results.extras[LATER])["share"].isna().all():
        yield f"{name}: the later layers have no signal that is clear enough to divide into shares."
    elif name in (restating := about_answer_shares(study_set.results)):
        yield restating[name]


def _choices(results: Results) -> dict[str, Any]:
    """All that decides a study's numbers but its model and data. A setting that a folder lacks had its default."""
    record = results.record
    settings = vars(Settings(**record["settings"]))
    choices = {name: value for name, value in settings.items() if name not in _SAMPLING}
    return (
        choices
        | record["functions"]
        | {"hooks": sorted(editing_hooks(record["model"])), "anchorlens": record["packages"]["anchorlens"]}
    )


def _names(title: str, pairings: Pairings) -> list[str]:
    """The study's own names for its sets that are compared."""
    sets = [study_set for set_pairings in pairings.values() for study_set in study_sets(set_pairings)]
    return [study_set.name for study_set in sets if study_set.study == title]


def _about_left_out(runs: Runs, pairings: Pairings) -> Iterator[str]:
    for index, (title, results) in enumerate(runs):
        if left_out := [name for name in results.record["datasets"] if name not in _names(title, pairings)]:
            where = runs[0][0] if index else "another study"
            yield f"Left out, with no partner in {where}: {title}'s {', '.join(left_out)}."


def _about_rows(pairing: Pairing) -> Iterator[str]:
    first = pairing.first
    other = pairing.other
    paired = pairing.shared.usable()
    n_first = len(usable(first.examples))
    n_other = len(usable(other.examples))
    if not len(paired) or paired.with_joint_groups().first["group"].nunique() < MIN_GROUPS:
        yield f"{other.study} has no differences, which need shared questions on at least {MIN_GROUPS} subjects."
        return
    if len(paired) < max(n_first, n_other):
        yield (
            f"the values rest on {n_first:,} examples for {first.study} and {n_other:,} for {other.study}, and the "
            f"differences on the {len(paired):,} that both have. So a difference need not be one value less the other."
        )
    n_measured = len(pairing.with_sources)
    if len(first.source_scores) and len(other.source_scores) and n_measured < len(paired):
        yield f"{other.study}'s differences in the shares rest on the {n_measured:,} examples whose sources both have."


def _about_inputs(pairing: Pairing) -> Iterator[str]:
    """What differs between the two rows of a shared question, apart from the model's answer."""
    both = f"{pairing.first.study} and {pairing.other.study}"
    for column, what in (("context", "a context"), ("choices", "choices")):
        showing = [side.study for side in (pairing.first, pairing.other) if shows(side.examples, column)]
        if len(showing) == 1:
            yield f"of {both}, only {showing[0]} shows {what}."
    paired = pairing.shared.usable()
    gold = _cells(paired, "answers")
    if count := sum(bool(first and other) and first.isdisjoint(other) for first, other in gold):
        yield f"{both} have no gold answer in common for {_questions(count)}."
    graded = zip(_cells(paired, "response"), paired.first["correct"], paired.other["correct"], strict=True)
    if count := sum(first == other and label != other_label for (first, other), label, other_label in graded):
        yield f"{both} give the same response another label in {_questions(count)}."
    key_words = zip(_cells(paired, "subject"), _cells(paired, "property"), strict=True)
    if count := sum(subjects[0] != subjects[1] or asked[0] != asked[1] for subjects, asked in key_words):
        yield f"{both} knock out another subject or property in {_questions(count)}."


def _cells(shared: SharedQuestions, column: str) -> list[tuple[Any, Any]]:
    return list(
        zip(map(comparable, shared.first[column]), map(comparable, shared.other[column]), strict=True)
    )


def _questions(count: int) -> str:
    return "1 shared question" if count == 1 else f"{count:,} shared questions"

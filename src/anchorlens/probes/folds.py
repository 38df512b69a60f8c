"""Groups of examples that must stay together, and folds that keep them together."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from anchorlens.core.errors import AnchorlensError
from anchorlens.text.normalize import normalize

MIN_PER_CLASS = 10


class NoProbe(AnchorlensError):
    """A set that cannot train a probe. The message gives the counts and what to do."""


def assign_groups(
    questions: Iterable[str], subjects: Iterable[str | None] | None, ties: Iterable[str | None] = ()
) -> list[str]:
    """Name each row's group: rows are linked by a shared normalised subject or question, or tie, transitively."""
    asked = [f"question: {normalize(question)}" for question in questions]
    if not asked:
        return []
    if subjects is None:
        subjects = [None] * len(asked)
    topics = [normalize(subject) if isinstance(subject, str) else "" for subject in subjects]
    about = [f"about: {topic}" if topic else question for topic, question in zip(topics, asked, strict=True)]
    links = list(zip(asked, about, strict=True))
    links += [(asked[row], f"tie: {tie}") for row, tie in enumerate(ties) if isinstance(tie, str)]
    names = sorted({name for link in links for name in link})
    node = {name: index for index, name in enumerate(names)}
    sources = [node[name] for name, _ in links]
    targets = [node[name] for _, name in links]
    graph = coo_array((np.ones(len(links)), (sources, targets)), shape=(len(names), len(names)))
    _, component = connected_components(graph, directed=False)
    # A group takes its alphabetically first name, which does not depend on the order of the rows.
    _, first_node = np.unique(component, return_index=True)
    component_of_row = component[sources[: len(asked)]]
    return [names[index] for index in first_node[component_of_row]]


def assign_folds(
    groups: Sequence[str] | np.ndarray,
    labels: Bool[np.ndarray, " row"],
    *,
    n_folds: int,
    seed: int | Sequence[int],
) -> Int[np.ndarray, " row"]:
    """Stratified group folds that depend on the seed, but not on the order of the rows.

    Groups go, largest first and otherwise in random order, to the fold that most lacks their classes.
    This is the idea of scikit-learn's `StratifiedGroupKFold`, which takes seconds on 15,000 groups.
    """
    names, group = np.unique(np.asarray(groups, dtype=object), return_inverse=True)
    counts = np.zeros((len(names), 2))
    np.add.at(counts, (group, np.asarray(labels, dtype=int)), 1)
    shares = counts / counts.sum(axis=0).clip(min=1)
    order = np.random.default_rng(seed).permutation(len(names))
    order = order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]

    filled = [(0.0, 0.0)] * n_folds  # the shares of all wrong and of all right rows that each fold has
    fold_of_group = np.empty(len(names), dtype=np.int64)
    for index, (wrong, right) in zip(order.tolist(), shares[order].tolist(), strict=True):
        # First by how much of this group's classes a fold has, then by how much it has in all.
        *_, fold = min(
            (wrong * has_wrong + right * has_right, has_wrong + has_right, fold)
            for fold, (has_wrong, has_right) in enumerate(filled)
        )
        has_wrong, has_right = filled[fold]
        filled[fold] = (has_wrong + wrong, has_right + right)
        fold_of_group[index] = fold
    return fold_of_group[group]


def check_enough(groups: np.ndarray, correct: Bool[np.ndarray, " row"], *, n_folds: int) -> None:
    """Raise `NoProbe` unless right and wrong answers are both common enough to cross-fit."""
    right = int(correct.sum())
    wrong = int((~correct).sum())
    needed = max(MIN_PER_CLASS, n_folds)
    if min(right, wrong) < needed:
        advice = (
            "easier questions or a larger model" if right < wrong else "harder questions or a smaller model"
        )
        raise NoProbe(
            f"{right} answers are right and {wrong} are wrong, and a probe needs at least {needed} of each: "
            f"use more questions, {advice}."
        )
    right_groups = len(set(groups[correct]))
    wrong_groups = len(set(groups[~correct]))
    if min(right_groups, wrong_groups) < n_folds:
        raise NoProbe(
            f"The right answers cover {right_groups} distinct subjects or questions and the wrong ones "
            f"{wrong_groups}, and {n_folds} folds need at least {n_folds} of each: add questions about other "
            "subjects. Rows that share a fold_group count as one."
        )

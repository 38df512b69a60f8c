import numpy as np

from anchorlens.probes.folds import assign_folds, assign_groups


def test_groups_link_subjects_and_copies_of_a_question():
    rows = [
        ("Capital of France?", "France"),
        ("Currency of France?", "FRANCE "),
        ("currency of france", None),
        ("Currency of France?", "French Republic"),
        ("Its anthem?", "the French Republic"),
        ("Capital of Peru?", None),
        ("Capital of Chad?", float("nan")),
        ("Capital of Mali?", ""),
        ("Capital of Togo?", ""),
    ]
    groups = assign_groups(*zip(*rows, strict=True))
    assert len(set(groups[:5])) == 1 and len(set(groups)) == 5
    assert assign_groups(*zip(*rows[::-1], strict=True)) == groups[::-1]
    assert len(set(assign_groups([question for question, _ in rows], None))) == 7
    assert assign_groups([], []) == []


def test_folds_are_grouped_stratified_seeded_and_ignore_row_order():
    rng = np.random.default_rng(0)
    groups, labels = rng.integers(9000, size=15000).astype(str), rng.random(15000) < 0.07
    fold = assign_folds(groups, labels, n_folds=5, seed=0)
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))
    assert np.ptp(np.bincount(fold[labels])) <= 2 and np.ptp(np.bincount(fold)) <= 10
    order = rng.permutation(15000)
    assert np.array_equal(assign_folds(groups[order], labels[order], n_folds=5, seed=0), fold[order])
    assert (assign_folds(groups, labels, n_folds=5, seed=1) != fold).mean() > 0.7

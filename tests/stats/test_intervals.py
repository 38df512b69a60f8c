import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp
from sklearn.metrics import roc_auc_score

from anchorlens.stats.intervals import Bootstrap, auc_within


def singletons(n, **options):
    return Bootstrap([f"{i:04}" for i in range(n)], **options)


def pairwise_auc(labels, scores, strata, weights):
    pairs = np.outer(weights * labels, weights * ~labels) * (strata[:, None] == strata)
    return (pairs * (np.sign(scores[:, None] - scores) + 1) / 2).sum() / pairs.sum()


@pytest.fixture
def sample():
    rng = np.random.default_rng(0)
    labels = rng.random(120) < 0.4
    return labels, np.round(labels + rng.normal(size=120), 1), rng.integers(4, size=120)


def test_auc_and_its_replicates_equal_counting_pairs(sample):
    labels, scores, strata = sample
    bootstrap = singletons(120, n_draws=7)
    assert auc_within(labels, scores, None) == pytest.approx(roc_auc_score(labels, scores))
    assert auc_within(labels, scores, strata) == pytest.approx(pairwise_auc(*sample, np.ones(120)))
    for given, codes in ((None, 0 * strata), (strata, strata)):
        estimate = bootstrap.auc(labels, scores, strata=given)
        counted = np.array(
            [pairwise_auc(labels, scores, codes, w) for w in bootstrap._counts.T.astype(float)]
        )
        expected = estimate.value + (counted - estimate.value) * np.sqrt(120 / 119)
        np.testing.assert_allclose(estimate.replicates[:, 0], expected)


def test_missing_scores_and_strata_are_left_out(sample):
    labels, scores, strata = sample
    named = [None if stratum == 0 else f"r{stratum}" for stratum in strata]
    assert auc_within(labels, scores, named) == pytest.approx(pairwise_auc(*sample, 1.0 * (strata > 0)))
    assert np.isnan(auc_within(labels, scores, labels))
    gain = singletons(120).auc_gain(labels, scores, np.where(strata == 0, np.nan, scores)).interval()
    assert (gain.value, gain.low, gain.high, gain.n) == (0, 0, 0, (strata > 0).sum())


def test_independent_rows_give_the_textbook_intervals(sample):
    labels, scores, _ = sample
    bootstrap = singletons(120, n_draws=20000)
    mean, rate = bootstrap.mean(scores).interval(), bootstrap.rate(labels).interval()
    np.testing.assert_allclose(np.ravel(mean[1:3]), ttest_1samp(scores, 0).confidence_interval(), atol=0.01)
    wilson = binomtest(labels.sum(), 120).proportion_ci(method="wilson")
    np.testing.assert_allclose(np.ravel(rate[1:3]), wilson, atol=0.003)


def test_copies_within_a_group_add_no_certainty(sample):
    _, scores, _ = sample
    copied = Bootstrap([f"{i:04}" for i in range(120)] * 5).mean(np.tile(scores, 5)).interval()
    np.testing.assert_allclose(copied[:3], singletons(120).mean(scores).interval()[:3], atol=1e-6)


def test_perfect_rates_keep_a_width_and_small_groups_are_gaps():
    bootstrap, half = singletons(20), np.arange(20) < 10
    never, always = bootstrap.rate(np.zeros(20)).interval(), bootstrap.rate(np.ones(20)).interval()
    wilson = binomtest(0, 20).proportion_ci(method="wilson").high
    np.testing.assert_allclose(np.ravel([never[1:3], always[1:3]]), [0, wilson, 1 - wilson, 1], atol=1e-6)
    assert bootstrap.auc(half, half).interval().low < 0.9
    assert bootstrap.contrast(half, half, proportion=True)[0].low < 0.7
    assert bootstrap.rate_difference(half, half).interval().high > 0.1
    for size in (0, 4):
        few = bootstrap.rate(np.ones(20), where=np.arange(20) < size).interval()
        assert np.isnan(few[:3]).all() and few.n == size


def test_contrast_equals_a_regression_with_one_intercept_a_stratum():
    rng = np.random.default_rng(1)
    strata = rng.random((200, 3)) < 0.5
    side = rng.random((200, 3)) < np.where(strata, 0.8, 0.1)
    side[:, 2] = False
    values = 3 * strata + side + rng.normal(size=(200, 3))
    design = np.column_stack([side.ravel(), np.eye(6)[(2 * np.arange(3) + strata).ravel()]])
    effect, _ = singletons(200).contrast(values, side, strata=strata)
    assert effect.value[0] == pytest.approx(np.linalg.lstsq(design, values.ravel())[0][0], abs=1e-5)
    restated, groups = singletons(200).contrast(values, strata, strata=strata)
    assert np.isnan(restated.value) and groups == 0 and restated.n == 0

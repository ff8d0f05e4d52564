"""Verdicts on simulated runs, whose true scores are known."""

import os

import numpy as np
import pytest
from scipy import stats

from ddp_suite.reports.intervals import Scores, SeedNoise, half_width
from ddp_suite.reports.predictions import Predictions
from ddp_suite.reports.speed import Speed
from ddp_suite.tasks import metrics

TRIALS = int(os.environ.get("DDP_SUITE_TEST_TRIALS", 600))
AT_MOST = 0.07  # 5%, and what that many trials can add to it by chance.


def scores(hits, first_seed=0, guess=1e-12):
    by_seed = {str(first_seed + n): float(own.mean()) for n, own in enumerate(hits)}
    return Scores(by_seed, hits.astype(float), hits.shape[1], 0.25, guessed_noise=guess)


def simulate(random, skills, seeds, seed_noise, images, own_taste=0.3):
    """Images are hard for all, or for one setting. Seeds are lucky as a whole, and image by image."""
    shape = len(skills), seeds, images
    margin = np.array(skills)[:, None, None] + random.normal(0, 1, images)
    margin = margin + random.normal(0, own_taste, (shape[0], 1, images))
    margin = margin + random.normal(0, 1, (*shape[:2], 1)) * np.reshape(seed_noise, (-1, 1, 1))
    return margin + random.normal(0, 0.3, shape) > 0


def worse_rows(rows):
    """Each row is a list of its folds."""
    means = [np.mean([fold.mean for fold in row]) for row in rows]
    first = int(np.argmax(means))
    noise = SeedNoise.of(list(fold.by_seed.values()) for row in rows for fold in row)
    return {
        n
        for n, row in enumerate(rows)
        if n != first
        and means[first] - means[n] > half_width(list(zip(rows[first], row, strict=True)), len(rows), noise)
    }


def false_alarms(rows, seeds, seed_noise, images, shares_seeds):
    """The share of tables in which any row is called worse."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        hits = simulate(random, [1] * rows, seeds, seed_noise, images)
        alarms += bool(
            worse_rows([[scores(h, 0 if shares_seeds else n * seeds)] for n, h in enumerate(hits)])
        )
    print(f"false alarms: {alarms / TRIALS:.1%}")
    return alarms / TRIALS


@pytest.mark.parametrize(
    "rows, seeds, seed_noise, images, shares_seeds",
    [
        (2, 1, 0, 60, True),
        (2, 1, 0, 1000, True),
        (8, 1, 0, 1000, True),
        (2, 2, 0.3, 1000, True),
        (6, 2, 0.3, 500, True),
        (2, 3, 0.3, 1000, False),
        (4, 3, 0.05, 500, False),
        (2, 10, 0.02, 500, True),
    ],
)
def test_equal_settings_are_seldom_called_different(rows, seeds, seed_noise, images, shares_seeds):
    assert false_alarms(rows, seeds, seed_noise, images, shares_seeds) <= AT_MOST


def test_rows_that_are_far_noisier_than_the_rest_are_the_known_weak_spot():
    assert false_alarms(4, 3, [0.4, 0.4, 0.02, 0.02], 500, True) <= 0.15


@pytest.mark.parametrize("seeds, folds, gap", [(1, 1, 0.15), (2, 1, 0.3), (5, 1, 0.2), (1, 5, 0.25)])
def test_a_planted_gap_is_found_beside_an_equal_row(seeds, folds, gap):
    random, found = np.random.default_rng(1), []
    for _ in range(200):
        by_fold = [
            simulate(random, [1, 1, 1 - gap], seeds, 0.03 * (seeds * folds > 1), 2000) for _ in range(folds)
        ]
        found.append(worse_rows([[scores(hits[n]) for hits in by_fold] for n in range(3)]))
    power, alarms = np.mean([2 in rows for rows in found]), np.mean([bool(rows - {2}) for rows in found])
    print(f"found: {power:.1%}, false alarms: {alarms:.1%}")
    assert power >= 0.9 and alarms <= AT_MOST


def test_rows_with_nothing_random_give_scipys_paired_interval():
    first, other = simulate(np.random.default_rng(2), [1, 0.9], 1, 0, 5000)
    low, high = stats.ttest_rel(other[0] * 1.0, first[0] * 1.0).confidence_interval()
    width = half_width([(scores(first, guess=0), scores(other, guess=0))], 2, SeedNoise.of([]))
    assert width == pytest.approx((high - low) / 2, rel=0.005)


def test_a_few_images_that_agree_do_not_prove_equality():
    same = scores(np.ones((1, 20)))
    assert half_width([(same, same)], 2, SeedNoise.of([])) > 0.1


@pytest.mark.parametrize(
    "metric, function, is_multilabel",
    [
        ("macro_f1", metrics.macro_f1, False),
        ("balanced_accuracy", metrics.balanced_accuracy, False),
        ("auc", metrics.auc, False),
        ("macro_f1", metrics.multilabel_f1, True),
        ("map", metrics.mean_average_precision, True),
    ],
)
def test_the_jackknife_gives_the_spread_of_fresh_images(metric, function, is_multilabel):
    random, found, errors = np.random.default_rng(3), [], []
    for trial in range(400):
        true = random.random((300, 2)) < 0.2
        probabilities = stats.norm.cdf(true + random.normal(-0.7, 0.8, true.shape))
        labels = probabilities > 0.5
        if not is_multilabel:
            true, labels = true[:, 1].astype(int), labels[:, 1].astype(int)
        found.append(function(probabilities if metric in ("auc", "map") else labels, true))
        if trial < 15:
            predictions = Predictions([], true, labels, None, None, probabilities)
            errors.append(stats.sem(predictions.by_image(metric, found[-1])))
    assert np.mean(errors) == pytest.approx(np.std(found), rel=0.15)
    assert predictions.by_image(metric, 0.01) is None


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_images_of_one_group_are_not_independent(metric):
    random, found, errors = np.random.default_rng(4), [], []
    groups = np.repeat(np.arange(60), random.integers(1, 20, 60))
    for trial in range(400):
        true = random.integers(0, 2, 60)[groups]
        labels = true ^ (random.normal(0, 1, 60)[groups] + random.normal(0, 0.3, len(groups)) > 0.8)
        found.append(np.mean(true == labels) if metric == "accuracy" else metrics.macro_f1(labels, true))
        if trial < 20:
            both = (Predictions([], true, labels, None, None, None, own) for own in (groups, None))
            errors.append([stats.sem(each.by_image(metric, found[-1])) for each in both])
    grouped, independent = np.mean(errors, axis=0)
    assert grouped == pytest.approx(np.std(found), rel=0.15) and independent < 0.5 * grouped


def test_speeds_differ_only_beyond_their_spread():
    assert Speed(1202, 150, 1, 5).against(Speed(911, 150, 1, 5), 2) == "tied"
    assert Speed(1202, 150, 5, 25).against(Speed(911, 150, 5, 25), 2) == "faster"
    assert Speed(911, 10, 1, 5).against(Speed(1202, 10, 1, 5), 2) == "slower"
    assert Speed(1000, 1, 1, 5).against(Speed(1040, 1, 1, 5), 2) == "tied"
    assert Speed(1000, None, 1, 1).against(Speed(9000, 1, 1, 5), 2) is None

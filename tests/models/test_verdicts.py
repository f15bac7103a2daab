import numpy as np
import pytest
from scipy.stats import ttest_rel

from acatool.evaluation import comparison
from acatool.evaluation.comparison import compare


def with_accuracies(accuracies, images):
    return {seed: comparison.Tested(each, images) for seed, each in enumerate(accuracies)}


def with_answers(table):
    return {seed: comparison.Tested(row.mean(), len(row), row) for seed, row in enumerate(table)}


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([0.90, 0.91, 0.92], [0.80, 0.83, 0.81], "better"),
        ([0.70, 0.71, 0.72], [0.80, 0.83, 0.81], "worse"),
        ([0.80, 0.85, 0.82], [0.80, 0.83, 0.81], "within noise"),
        ([0.520, 0.721, 0.919], [0.5, 0.7, 0.9], "better"),  # only seed by seed
    ],
)
def test_with_endless_test_images_it_is_the_paired_t_test(ours, theirs, verdict):
    found = compare(with_accuracies(ours, 10**15), with_accuracies(theirs, 10**15))
    expected = ttest_rel(ours, theirs)
    assert found.verdict == verdict
    assert found.p_value == pytest.approx(expected.pvalue)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(("seeds", "verdict"), [(2, "too few seeds"), (5, "within noise")])
def test_seeds_that_tie_prove_nothing_by_one_image(seeds, verdict):
    perfect, nearly = np.ones((2, seeds, 359), bool)
    nearly[:, 0] = False
    assert compare(with_answers(nearly), with_answers(perfect)).verdict == verdict
    counted = (with_accuracies(each.mean(1), 359) for each in (nearly, perfect))
    assert compare(*counted).verdict == verdict


def test_equal_methods_are_told_apart_in_at_most_one_study_in_twenty():
    """Each is good at images of its own, whatever the seed. A test of seeds alone is fooled."""
    rng, verdicts, by_seeds_alone = np.random.default_rng(0), [], []
    for _ in range(300):
        chances = rng.beta(0.2, 0.1, (2, 1, 300))
        ours, theirs = rng.random((2, 5, 300)) < chances
        verdicts.append(compare(with_answers(ours), with_answers(theirs)).verdict)
        by_seeds_alone.append(ttest_rel(ours.mean(1), theirs.mean(1)).pvalue < 0.05)
    assert 0.01 < 1 - verdicts.count("within noise") / 300 < 0.07
    assert np.mean(by_seeds_alone) > 0.3


def test_only_shared_seeds_are_compared():
    ours = with_accuracies([0.5, 0.6, 0.7, 1.0], 1000)
    assert compare(ours, with_accuracies([0.4, 0.5, 0.6], 1000)).difference == pytest.approx(0.1)

"""Our intervals and tests against scipy's."""

import numpy as np
import pytest
from scipy import stats

from onnxmill.evaluation.scoring import compare
from onnxmill.evaluation.statistics import holm, interval, paired_p_value


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 20), (7, 20), (20, 20), (830, 1000)])
def test_right_and_wrong_rows_get_wilsons_interval(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (rows - right)) == pytest.approx(tuple(expected))


def test_partial_scores_get_students_interval_and_the_paired_t_test():
    first, second = np.random.default_rng(0).integers(0, 5, (2, 50)) / 4
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert interval(first) == pytest.approx(tuple(expected))
    assert paired_p_value(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue)


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (6, 0), (3, 3), (2, 9), (540, 460)])
def test_right_and_wrong_rows_get_mcnemars_exact_test(wins, losses):
    first, second = [1] * wins + [0] * losses + [1, 0], [0] * wins + [1] * losses + [1, 0]
    expected = stats.binomtest(wins, wins + losses).pvalue
    assert paired_p_value(first, second) == pytest.approx(expected)


def test_a_few_like_rows_prove_little():
    low, high = interval([0.5] * 3)
    assert low < 0.2 < 0.8 < high
    assert paired_p_value([0.5, 0.5, 0.6], [0, 0, 0]) == 0.25
    assert paired_p_value([1, 0], [1, 0]) == 1


def test_holms_steps():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_what_is_more_than_chance_for_one_pair_need_not_be_among_three():
    weak, strong = [0] * 6 + [1] * 4, [1] * 10
    [alone] = compare([weak, strong], [(0, 1)])
    assert (alone.first, alone.wins, alone.losses, alone.significant) == (1, 6, 0, True)
    among_three = compare([weak, strong, weak], [(0, 1), (0, 2), (1, 2)])
    assert [pair.significant for pair in among_three] == [False] * 3

"""The rule that turns measured values into pay, on made-up measurements."""

import numpy as np
import pytest

from fedmerit.valuation.aumann_shapley.worth import Measured, Worth, pooled


def measured(rows, values, noise=1.0, **more):
    """Each site's slope is the one that its value implies, and nothing else is known."""
    rows, values = np.array(rows, float), np.array(values, float)
    errors, unknown = noise / np.sqrt(rows), np.full((2, len(rows)), np.nan)
    fields = {"slopes": np.array([(1 + values) / 2, errors / 2]), "needs": np.ones(len(rows))}
    fields |= {"strengths": np.ones(len(rows))}
    fields |= dict.fromkeys(("bends", "agreements", "demands"), unknown)
    return Measured(rows, values, errors, errors, **fields | more)


def shares(own):
    merit = own.rows * Worth(own).paid.clip(0)
    return merit / merit.sum()


def pairs(*figures, error=0.01):
    return np.array([figures, [error] * len(figures)], float)


@pytest.mark.parametrize("seed", range(20))
def test_no_site_gains_by_raising_its_own_value_whatever_the_sizes(seed):
    random = np.random.default_rng(seed)
    rows = random.integers(50, 20_000, random.integers(2, 9))
    for site in range(len(rows)):
        for factor in (1.02, 1.05, 1.1, 1.3, 2, 10):
            raised = np.where(np.arange(len(rows)) == site, factor, 1)
            assert shares(measured(rows, raised))[site] <= rows[site] / rows.sum() + 1e-9


def test_a_difference_is_paid_only_beyond_its_noise_and_less_is_never_more():
    values = np.linspace(-0.5, 1, 60)
    paid = [Worth(measured([400] * 4, [1, 1, 1, value])).paid[3] for value in values]
    assert (np.diff(paid) >= 0).all() and paid[0] < 0
    # The error of the difference is 0.058.
    assert {own for own, value in zip(paid, values, strict=True) if value > 0.9} == {1}
    assert Worth(measured([400] * 4, [1, 1, 1, 0.8])).paid[3] == pytest.approx(0.8 * 0.9**2)


def test_rows_that_tell_less_but_have_right_labels_are_paid_in_proportion():
    own = measured([4000] * 4, [1, 1, 1, 0.5], slopes=pairs(1, 1, 1, 1))
    assert Worth(own).paid == pytest.approx([1, 1, 1, 0.5])


def test_more_than_a_typical_row_is_paid_as_far_as_the_others_bear_it_out():
    def paid(slope, agreement):
        more = {
            "slopes": pairs(1, 1, 1, slope),
            "agreements": pairs(1, 1, 1, agreement, error=1e-9),
        }
        return Worth(measured([4000] * 4, [1, 1, 1, 2], **more)).paid[3]

    assert [paid(1, 9), paid(1, 2.25), paid(1, 1), paid(2, 2)] == pytest.approx([2, 1.5, 1, 1])


def test_a_rule_that_holds_at_one_site_only_earns_nothing():
    worth = Worth(measured([4000] * 4, [1] * 4, agreements=pairs(1.1, 1.1, 1.1, 0)))
    assert worth.paid == pytest.approx([1, 1, 1, 0]) and worth.standings[3] == "unconfirmed"


def test_pieces_too_small_to_judge_get_what_the_whole_would():
    pieces = measured([3000] * 3 + [300] * 10, [1] * 3 + [0.8] * 10, noise=3)
    whole = pooled(pieces, np.array([0, 1, 2] + [3] * 10))
    assert shares(pieces)[3:].sum() == pytest.approx(shares(whole)[3])
    assert shares(whole)[3] < 0.2 and set(Worth(pieces).standings[3:]) == {"with-group"}


def test_one_bad_site_does_not_pull_down_another_of_its_size():
    assert Worth(measured([9000, 3000, 3000, 3000], [1, 1, 1, 0])).paid == pytest.approx(
        [1, 1, 1, 0]
    )


def test_a_dominant_site_is_held_against_the_others_both_ways():
    assert shares(measured([7000, 2000, 1000], [0.2, 1, 1]))[0] < 0.2
    assert shares(measured([7000, 2000, 1000], [3, 1, 1]))[0] == pytest.approx(0.7)


def test_a_validation_file_decides_which_of_two_sites_is_right():
    def first_share(file_slope):
        own = measured([4000] * 2, [1, 0.4], slopes=pairs(1, 0.7), file_slope=(file_slope, 0.02))
        return shares(own)[0]

    assert first_share(1) > 0.8 and first_share(0.7) == pytest.approx(0.5)

"""The sampler: its frozen order, its dealing, and the quality of its shuffle."""

import collections
import itertools
import math

import numpy as np
import pytest

from libddp import ArgumentError, Sampler

ALL_BITS = 2**64 - 1


def order(count, seed=0, epoch=0, start=0, length=None):
    sampler = Sampler(
        count, batch_size=length or count, shuffle=True, seed=seed, epoch=epoch, start=start
    )
    return sampler.batch(0)


def assert_even(counts):
    """Pearson's test, through Wilson and Hilferty's approximation, to 4 standard deviations."""
    freedom = len(counts) - 1
    chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    variance = 2 / (9 * freedom)
    assert (chi_squared / freedom) ** (1 / 3) < 1 - variance + 4 * math.sqrt(variance)


def mix(value):
    value &= ALL_BITS
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & ALL_BITS
    value = (value ^ value >> 27) * 0x94D049BB133111EB & ALL_BITS
    return value ^ value >> 31


def documented_sample(count, seed, epoch, place):
    """As docs/data.md defines it, in integers that cannot overflow."""
    step = 0x9E3779B97F4A7C15
    state = mix(mix(mix(seed + step) + epoch) + count)
    for number in range(24 + 2 * count.bit_length()):
        partner = (mix(state + (2 * number + 1) * step) - place) % count
        if mix(max(place, partner) ^ mix(state + (2 * number + 2) * step)) >> 63:
            place = partner
    return place


def test_the_order_is_frozen():
    """Saved places refer to these orders. If this fails, change the code back."""
    assert order(10) == [9, 2, 3, 1, 0, 6, 7, 5, 4, 8]
    assert order(10, seed=7, epoch=3) == [3, 8, 1, 0, 2, 4, 5, 9, 6, 7]
    assert order(1_281_167, seed=42, epoch=89, start=1_000_000, length=3) == [495442, 55316, 965626]
    assert order(ALL_BITS, ALL_BITS, ALL_BITS, start=ALL_BITS - 2, length=5) == [
        18234290250010970070,
        12490135101167459339,
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 64, 1000, 2**32 + 1, 2**63 + 5, ALL_BITS])
def test_the_order_is_the_documented_one(count):
    start = max(count - 20, 0)
    expected = [documented_sample(count, 2**63 + 9, 4, place) for place in range(start, count)]
    assert order(count, 2**63 + 9, 4, start, length=20) == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_deal_out_the_batches_of_one_process(drop_last):
    for count, ranks, size, start in itertools.product(range(26), (1, 2, 5), (1, 3), (0, 4)):
        start = min(start, count)
        whole = order(count, seed=1, length=count + 1)
        assert sorted(whole) == list(range(count))
        steps = [whole[at : at + ranks * size] for at in range(start, count, ranks * size)]
        steps = [step for step in steps if len(step) == ranks * size or not drop_last]
        options = {"batch_size": size, "ranks": ranks, "drop_last": drop_last, "start": start}
        sampler = Sampler(count, shuffle=True, seed=1, **options)
        assert sampler.steps == len(steps)
        for number, step in enumerate([*steps, []]):
            shares = [share.tolist() for share in np.array_split(np.array(step, int), ranks)]
            assert [sampler.batch(number, rank) for rank in range(ranks)] == shares
    assert Sampler(5, batch_size=2, ranks=2).batch(0, 1) == [2, 3]
    assert Sampler(5, batch_size=2**62).batch(0) == [0, 1, 2, 3, 4]
    assert Sampler(5, batch_size=2).batch(2**63) == []


@pytest.mark.parametrize("varied", ["seed", "epoch"])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_order_of_a_tiny_dataset_is_as_likely(count, varied):
    seen = collections.Counter(tuple(order(count, **{varied: n})) for n in range(6000))
    assert len(seen) == math.factorial(count)
    assert_even(np.array(list(seen.values())))


def assert_independent(first, second):
    cells = np.histogram2d(first, second, bins=16, range=[[0, 1], [0, 1]])[0]
    assert_even(cells.ravel())


@pytest.mark.parametrize("count", [20_011, 2**20, 10**12, 2**63 + 2**62, ALL_BITS])
def test_a_sample_says_nothing_of_its_neighbours_or_of_other_epochs(count):
    def fractions(seed, epoch):
        return np.array(order(count, seed, epoch, length=20_000), float) / count

    samples = fractions(0, 1)
    assert len(set(order(count, length=20_000))) == 20_000
    assert_independent(samples, np.arange(20_000) / 20_000)
    assert_independent(samples[::2], samples[1::2])
    assert_independent(samples, fractions(0, 2))
    assert_independent(samples, fractions(1, 0))
    low_bits = np.array(order(count, length=20_000), np.uint64) % 16 / 16
    assert_independent(low_bits[::2], low_bits[1::2])


def test_neighbours_stay_neighbours_no_more_than_by_chance():
    """Too few rounds show here first. A random order has 2 such pairs on average."""
    pairs = sum((abs(np.diff(order(5000, epoch=n))) == 1).sum() for n in range(100))
    assert 140 < pairs < 260


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sampler(-1), "count is -1"),
        (lambda: Sampler(2.0), "count is 2.0"),
        (lambda: Sampler(5, seed=2**64), "seed is"),
        (lambda: Sampler(5, batch_size=0), "batch_size is 0"),
        (lambda: Sampler(5, ranks=0), "ranks is 0"),
        (lambda: Sampler(5, start=6), "start is 6. It can be at most the count, 5"),
        (lambda: Sampler(5, batch_size=2**63, ranks=2), "do not fit"),
        (lambda: Sampler(5, ranks=2).batch(0, 2), "the ranks are 0 to 1"),
        (lambda: Sampler(5).batch(0, -1), "rank is -1"),
        (lambda: Sampler(5).batch(-1), "step is -1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()

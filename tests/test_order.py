"""Global batches, and how they are dealt."""

from collections import Counter
from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as strategy

import scaletrain as st
from scaletrain.data.dealing import deal
from scaletrain.data.order import GlobalBatch, Order, Position

START = Position(0, 0, 0)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(strategy.integers(1, 9000), strategy.integers(50, 700), strategy.booleans())
def test_an_epoch_holds_each_example_once(size, batch_size, shuffle):
    order = Order(size, batch_size, shuffle, False, 0)
    batches = list(islice(order.batches(START), order.steps_until(1, START)))
    indices = [index for batch in batches for index in batch.indices]
    assert (sorted(indices) if shuffle else indices) == list(range(size))
    assert batches[-1].end == Position(1, 0, 0)


def test_drop_last_leaves_out_the_short_batch():
    order = Order(10, 4, False, True, 0)
    assert [batch.indices for batch in islice(order.batches(START), 3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert order.steps_until(3, START) == 6


def test_shuffling_is_even_and_differs_by_epoch_and_seed():
    epochs = [tuple(batch.indices) for batch in islice(Order(4, 4, True, False, 0).batches(START), 1200)]
    assert len(Counter(epochs)) == 24 and max(Counter(epochs).values()) < 80  # 50 each, give or take 7
    first, other = (next(Order(100, 100, True, False, seed).batches(START)).indices for seed in (0, 1))
    assert first != other


def test_the_order_never_changes_between_releases():
    """Checkpoints store a position in it."""
    assert next(Order(1000, 5, True, False, 0).batches(START)).indices == [240, 961, 445, 816, 677]
    assert next(Order(10**6, 5, True, False, 0).batches(START)).indices == [642628, 149096, 603738, 787010, 718368]


def test_a_huge_dataset_needs_no_table():
    batch = next(Order(10**12, 64, True, False, 0).batches(Position(3, 10**12 - 100, 0)))
    assert len(set(batch.indices)) == 64 and max(batch.indices) < 10**12


@seeded
@given(strategy.integers(1, 60), strategy.integers(1, 9), strategy.integers(1, 9), strategy.booleans())
def test_dealing_drops_and_doubles_nothing(size, micro, ranks, by_length):
    batch = GlobalBatch(list(range(size)), START, START)
    data = st.Data([], length=(lambda index: index * 7 % 11) if by_length else None)
    hands = [deal(batch, data, micro, rank, ranks) for rank in range(ranks)]
    real = sorted((m.number, m.indices) for hand in hands for m in hand if not m.filler)
    assert len({len(hand) for hand in hands}) == 1 and not any(m.filler for m in hands[0])
    assert real == [(m.number, m.indices) for m in deal(batch, data, micro, 0, 1)]
    in_order = [index for _, indices in real for index in indices]
    assert in_order == (sorted(batch.indices, key=data.length, reverse=True) if by_length else batch.indices)

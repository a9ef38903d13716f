"""How a global batch is cut and dealt when it is packed, or when each micro-batch holds one source."""

import math
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as strategy

import scaletrain as st
from scaletrain.data.dealing import deal
from scaletrain.data.feed import IndexedFeed, Loading
from scaletrain.data.order import GlobalBatch, Group, Position
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.messages import Message
from scaletrain.distributed.once import Once
from toy import train, variant

START = Position(0, 0, 0)
seeded = settings(derandomize=True, deadline=None, max_examples=80)
LENGTHS = strategy.lists(strategy.integers(0, 100), min_size=1, max_size=70)
SIZES = strategy.integers(1, 80)
RANKS = strategy.integers(1, 8)
BUDGETS = strategy.none() | strategy.integers(20, 400)


def hands_of(lengths, size, ranks, budget=None, multiple=None, pack=True, sources=None):
    """The example `index` is of the source `index % sources`."""
    indices = list(range(len(lengths)))
    groups = None
    if sources:
        groups = [Group(str(number), indices[number::sources]) for number in indices[:sources]]
    batch = GlobalBatch(indices, START, START, groups=groups)
    data = st.Data([], length=lengths.__getitem__, pack=pack)
    return [deal(batch, data, size, rank, ranks, budget, multiple) for rank in range(ranks)]


def real(hands):
    return sorted((micro.number, micro.indices) for hand in hands for micro in hand if not micro.filler)


def tokens(indices, lengths):
    return sum(lengths[index] for index in indices)


@seeded
@given(LENGTHS, SIZES, RANKS, BUDGETS, strategy.booleans(), strategy.booleans(), strategy.integers(0, 4))
def test_every_example_comes_once_and_no_micro_batch_is_too_large(lengths, size, ranks, budget, free, pack, sources):
    hands = hands_of(lengths, size, ranks, budget, ranks if free else None, pack, sources)
    cuts = [indices for _, indices in real(hands)]
    assert sorted(index for cut in cuts for index in cut) == list(range(len(lengths))) and all(cuts)
    assert len({len(hand) for hand in hands}) == 1 and not any(micro.filler for micro in hands[0])
    for cut in cuts:
        cost = tokens(cut, lengths) if pack else len(cut) * max(lengths[index] for index in cut)
        assert cost <= size * max(lengths)
        assert len(cut) == 1 or cost <= (budget or math.inf)
    if sources:
        for micro in chain(*hands):
            assert {str(index % sources) for index in micro.indices} == {micro.source}
    if not budget:
        assert len(hands[0]) <= math.ceil((math.ceil(len(lengths) / size) + max(0, sources - 1)) / ranks)


@seeded
@given(LENGTHS, SIZES, RANKS, BUDGETS, strategy.booleans(), strategy.integers(0, 4))
def test_with_a_given_size_the_ranks_have_no_say_in_the_cut(lengths, size, ranks, budget, pack, sources):
    one, several = (hands_of(lengths, size, count, budget, None, pack, sources) for count in (1, ranks))
    assert real(one) == real(several)


@seeded
@given(LENGTHS, RANKS, strategy.integers(100, 400))
def test_packing_to_a_budget_gives_every_rank_equal_work_in_few_rounds(lengths, ranks, budget):
    hands = hands_of(lengths, len(lengths), ranks, budget, multiple=ranks)
    costs = [tokens(indices, lengths) for _, indices in real(hands)]
    assert len(costs) % ranks == 0 or len(costs) == len(lengths)
    assert max(costs) - min(costs) <= max(lengths)
    loads = [sum(tokens(micro.indices, lengths) for micro in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(lengths)
    if len(hands[0]) > 1:  # one round fewer would have overfilled some micro-batch
        assert sum(lengths) / (ranks * (len(hands[0]) - 1)) > budget - max(lengths)


def test_sources_are_cut_into_whole_rounds_where_the_size_is_left_to_us():
    groups = [Group("web", list(range(45))), Group("code", list(range(45, 64)))]
    batch = GlobalBatch(list(range(64)), START, START, groups=groups)
    hands = [deal(batch, st.Data([]), 8, rank, 8, multiple=8) for rank in range(8)]
    assert not any(micro.filler for hand in hands for micro in hand)
    assert {sum(micro.size for micro in hand) for hand in hands} <= {7, 8, 9}


def evaluated(data, size, rank, ranks, budget):
    """The micro-batches of one rank. Nothing fails to load, so it needs no word from the others."""
    world = SimpleNamespace(rank=rank, mesh=Mesh(rank, ranks), device=torch.device("cpu"), start_sum=Message)
    world.per_group = Once(world, alike=1)
    feed = IndexedFeed("val", data, Loading(world, 0, size, size, 0, 0, 2, budget, 0, False, 0, True))
    return [micro for batch in feed.once(size, None) for micro in batch.micro_batches]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(LENGTHS, strategy.integers(1, 12), strategy.integers(2, 4), BUDGETS, strategy.booleans())
def test_a_packed_evaluation_is_bounded_balanced_and_the_same_on_any_ranks(lengths, size, ranks, budget, mixed):
    dataset = list(range(len(lengths)))
    if mixed and len(dataset) > 1:
        dataset = st.Mixture({"a": dataset[: len(dataset) // 2], "b": dataset[len(dataset) // 2 :]})
    data = st.Data(dataset, collate=list, length=lengths.__getitem__, pack=True)
    hands = [evaluated(data, size, rank, ranks, budget) for rank in range(ranks)]
    cuts = sorted(micro.content for hand in hands for micro in hand if not micro.filler)
    assert cuts == sorted(micro.content for micro in evaluated(data, size, 0, 1, budget))
    assert sorted(index for cut in cuts for index in cut) == list(range(len(lengths)))
    assert all(len(cut) <= size and (len(cut) == 1 or tokens(cut, lengths) <= (budget or math.inf)) for cut in cuts)
    assert len({len(hand) for hand in hands}) == 1
    if not budget:  # a round's micro-batches are neighbours in length, but for each source's last
        waiting = 0
        for one_round in zip(*hands, strict=True):
            costs = [tokens(micro.indices, lengths) for micro in one_round]
            waiting += max(costs) - min(costs)
        assert waiting <= (1 + mixed) * size * max(lengths)


def test_packing_needs_lengths_and_a_collate_function(tmp_path):
    with pytest.raises(st.UsageError, match="needs `length`, and a `collate`"):
        train(tmp_path, variant(data=lambda self: {"train": st.Data([1, 2], pack=True)}))

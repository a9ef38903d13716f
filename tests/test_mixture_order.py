"""Which examples a mixture, or a set with weights, draws, and which weights are refused."""

import math
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as strategy
from torch.utils.data import ConcatDataset, Subset

import scaletrain as st
from scaletrain.config.loading import load_config
from scaletrain.data.mixing.sampling import MixtureSampling, WeightedSampling
from scaletrain.data.order import Order, Position
from scaletrain.data.sets import checked_sets, sources_of

START = Position(0, 0, 0)
seeded = settings(derandomize=True, deadline=None, max_examples=25)
# Each source's size and weight.
SOURCES = strategy.lists(
    strategy.tuples(strategy.integers(1, 6000), strategy.sampled_from([0, 0.003, 0.1, 1, 1, 2.5, 7])),
    min_size=1,
    max_size=6,
).filter(lambda sources: any(weight for _, weight in sources))


def mixture_of(sources):
    return st.Mixture(
        {f"s{number}": range(size) for number, (size, _) in enumerate(sources)},
        weights={f"s{number}": weight for number, (_, weight) in enumerate(sources)},
    )


def sampling(what, batch_size=100, shuffle=True, drop_last=False, seed=0):
    order = Order(len(what), batch_size, shuffle, drop_last, seed)
    if isinstance(what, st.Mixture):
        return MixtureSampling(what.layout, order, seed)
    return WeightedSampling(np.array(what, dtype=float), order, seed)


def draws(sampling, count, position=START):
    return list(islice((index for batch in sampling.batches(position) for index in batch.indices), count))


def worst_stretch(hits, share):
    """The most by which the hits in any stretch of draws differ from its share."""
    return np.ptp(np.cumsum([0, *(np.array(hits) - share)]))


def assert_passes(seen, size):
    for first in range(0, len(seen), size):
        one_pass = seen[first : first + size]
        assert len(set(one_pass)) == len(one_pass)


def test_a_mixture_is_its_sources_end_to_end():
    mixture = st.Mixture({"web": ["a", "b"], "code": ["c", "d", "e"]}, weights={"code": 1, "web": 3})
    assert len(mixture) == 5 and list(mixture) == list("abcde")
    assert [mixture.locate(index) for index in (1, 2, np.int64(4), -5)] == [
        ("web", 1),
        ("code", 0),
        ("code", 2),
        ("web", 0),
    ]


@seeded
@given(SOURCES)
def test_every_stretch_keeps_to_the_shares_and_every_pass_has_each_example_once(sources):
    mixture = mixture_of(sources)
    drawn = [mixture.locate(index) for index in draws(sampling(mixture), 10_000)]
    for number, (size, weight) in enumerate(sources):
        share = weight / sum(weight for _, weight in sources)
        assert worst_stretch([name == f"s{number}" for name, _ in drawn], share) <= 1 + share * len(sources)
        seen = [index for name, index in drawn if name == f"s{number}"]
        assert_passes(seen, size)
        assert weight or not seen


@seeded
@given(SOURCES, strategy.integers(1, 300), strategy.booleans(), strategy.integers(1, 40))
def test_a_resume_with_another_batch_size_goes_on_with_the_same_draws(sources, batch_size, drop_last, steps):
    mixture = mixture_of(sources)
    first = sampling(mixture, min(len(mixture), 70), drop_last=drop_last)
    before = list(islice(first.batches(START), steps))
    second = sampling(mixture, min(len(mixture), batch_size), drop_last=drop_last, seed=5)
    second.resume(before[-1].end, first.state(before[-1].end))
    found = [index for batch in before for index in batch.indices] + draws(second, 2000, before[-1].end)
    assert found == draws(sampling(mixture), len(found))


def test_new_weights_hold_from_the_resume_and_each_source_finishes_its_pass():
    old, new = mixture_of([(300, 3), (70, 1), (20, 0)]), mixture_of([(300, 1), (70, 3), (20, 4)])
    first, second, third = sampling(old), sampling(new), sampling(new)
    position, later = Position(1, 110, 0), Position(2, 10, 0)
    second.resume(position, first.state(position))
    third.resume(later, second.state(later))
    after = draws(second, 290, position) + draws(third, 510, later)
    assert Counter(new.locate(index)[0] for index in after) == {"s0": 100, "s1": 300, "s2": 400}
    drawn = [new.locate(index) for index in draws(first, 500) + after]
    for name, source in new.sources.items():
        assert_passes([index for own, index in drawn if own == name], len(source))


def test_passes_and_seeds_shuffle_differently_and_shuffle_false_keeps_each_sources_order():
    mixture = mixture_of([(50, 1)])
    first, other = (draws(sampling(mixture, seed=seed), 100) for seed in (0, 1))
    assert first[:50] != first[50:] and first != other
    assert draws(sampling(mixture_of([(4, 2), (2, 1)]), shuffle=False), 9) == [0, 4, 1, 2, 5, 3, 0, 4, 1]
    assert draws(sampling([1, 0, 1, 1], shuffle=False), 5) == [0, 2, 3, 0, 2]


def test_without_weights_an_epoch_holds_each_example_once():
    mixture = st.Mixture({"a": range(37), "b": range(500), "c": range(1)})
    found = draws(sampling(mixture), 3 * 538)
    assert all(sorted(found[first : first + 538]) == list(range(538)) for first in (0, 538, 1076))


def test_a_huge_mixture_needs_no_table_and_no_replay():
    mixture = mixture_of([(10**12, 3), (10**11, 1)])
    found = draws(sampling(mixture), 64, Position(7, 10**12, 0))
    assert len(set(found)) == 64 and sum(index < 10**12 for index in found) == 48


def test_the_draws_never_change_between_releases():
    """Checkpoints store a position in them."""
    assert draws(sampling(mixture_of([(10**6, 3), (100, 1)])), 6) == [961960, 503774, 1000041, 733999, 882204, 942088]
    assert draws(sampling(np.arange(1000.0)), 6) == [954, 924, 907, 747, 894, 885]


@pytest.mark.parametrize("kind", ["classes", "spread", "one is heavy", "extreme"])
def test_examples_come_as_often_as_their_weights_say(kind):
    random = np.random.default_rng(0)
    weights = {
        "classes": random.choice([0, 0.1, 1, 30], 2000, p=[0.1, 0.6, 0.28, 0.02]),
        "spread": random.lognormal(0, 2, 2000) * random.integers(0, 2, 2000),
        "one is heavy": np.append(random.random(1999), 500),
        "extreme": np.append(random.random(1997) * 1e308, [5e-324, 1e-10, 0]),
    }[kind]
    shares = weights / weights.max() / (weights / weights.max()).sum()
    found = np.array(draws(sampling(weights), 40_000))
    counts = np.bincount(found, minlength=2000)
    assert not counts[weights == 0].any()
    assert np.abs(counts - 40_000 * shares).max() < 6  # independent draws would be off by tens
    heavy = weights > np.quantile(weights, 0.9)
    assert worst_stretch(heavy[found], shares[heavy].sum()) < 40
    assert draws(sampling(weights, batch_size=7), 500, Position(3, 40, 0)) == found[6040:6540].tolist()


def sets_of(train, others=(), **settings):
    config = load_config({"output_dir": "unused", "steps": 1, "batch_size": 2, **settings})
    return checked_sets({"train": train, **dict(others)}, config, 0)


@pytest.mark.parametrize(("amount", "held"), [(0.1, [89, 10, 1, 0]), (3, [1, 1, 1, 0])])
def test_validation_split_holds_out_some_of_each_source_whatever_the_weights(amount, held):
    sizes = {"a": 900, "b": 95, "c": 4, "d": 1}
    sources = {name: [(name, index) for index in range(size)] for name, size in sizes.items()}
    sets, other = (
        sets_of(st.Mixture(sources, weights), validation_split=amount) for weights in (None, sizes | {"a": 0})
    )
    train, val = ([sets[name].dataset[index] for index in range(len(sets[name].dataset))] for name in sets)
    assert sorted(train + val) == list(st.Mixture(sources))
    assert val == [other["val"].dataset[index] for index in range(len(val))]
    assert sources_of(sets["val"].dataset).sizes == [sum(own == name for own, _ in val) for name in sizes] == held
    assert sources_of(sets["train"].dataset).sizes == [sum(own == name for own, _ in train) for name in sizes]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda values: torch.tensor(values).bfloat16()])
def test_each_example_keeps_its_weight_through_validation_split(kind):
    sets = sets_of(st.Data(list(range(40)), weights=kind(list(range(40)))), validation_split=0.25)
    assert sets["train"].weights.tolist() == [sets["train"].dataset[index] for index in range(30)]
    assert sets["val"].weights is None


class Stream:
    def __iter__(self):
        return iter([1, 2])


TWO = {"web": [1, 2], "code": [3]}


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (TWO, {"web": 1, "code": -2}, "'code' is negative.*from 0 up"),
        (TWO, {"web": math.nan, "code": 1}, "'web' is NaN.*from 0 up"),
        (TWO, {"web": math.inf, "code": 1}, "'web' is infinite"),
        (TWO, {"web": "3", "code": 1}, "'web' is a str"),
        (TWO, {"web": 0, "code": 0.0}, "all zero.*positive"),
        (TWO, {"web": 1}, "no weight for the source 'code'"),
        (TWO, {"web": 1, "cod": 1}, "Did you mean 'code'"),
        (TWO, [3, 1], "go by name"),
        ([[1], [2]], None, "datasets by name"),
        ({}, None, "no sources"),
        ({0: [1]}, None, "should be a word"),
        ({"web": []}, None, "'web' is empty"),
        ({"web": "web.jsonl"}, None, "'web' is a str"),
        ({"web": Stream()}, None, "interleave_datasets"),
        ({"web": st.Data([1])}, None, "around the mixture"),
        ({"web": st.Mixture(TWO)}, None, "a mixture itself"),
    ],
)
def test_a_bad_mixture_is_refused_with_the_fix(sources, weights, message):
    with pytest.raises(st.UsageError, match=message):
        st.Mixture(sources, weights=weights)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (st.Data([1, 2, 3], weights=[1, -1, 1]), "example 1 .* negative.*from 0 up"),
        (st.Data([1, 2, 3], weights=torch.tensor([1, 1, math.nan])), "example 2 .* NaN"),
        (st.Data([1, 2, 3], weights=[math.inf, 1, 1]), "example 0 .* infinite"),
        (st.Data([1, 2, 3], weights=[0, 0, 0]), "all zero.*positive"),
        (st.Data([1, 2, 3], weights=[1, 1]), "3 examples, but 2 weights"),
        (st.Data([1, 2, 3], weights=torch.ones(3, 1)), r"shape \(3, 1\)"),
        (st.Data([1, 2, 3], weights=[1, None, 1]), "of numbers"),
        (st.Data([1, 2, 3], weights=[1, [1, 2], 1]), "of numbers"),
        (st.Data([1, 2, 3], weights={"web": 1}), "st.Mixture"),
        (st.Data(Stream(), weights=np.ones(2)), "a stream.*`weights`"),
        (st.Data(st.Mixture(TWO), weights=[1, 1, 1]), "a mixture and has `weights`"),
        (Subset(st.Mixture(TWO), [0, 1]), "inside a Subset"),
        (ConcatDataset([[4], st.Mixture(TWO)]), "inside a ConcatDataset"),
        (st.Mixture({"some": Subset(st.Mixture(TWO), [0, 1])}), "inside a Subset"),
    ],
)
def test_bad_weights_of_examples_are_refused_with_the_fix(data, message):
    with pytest.raises(st.UsageError, match=message):
        sets_of(data)


def test_weights_that_would_do_nothing_and_splits_that_leave_nothing_are_refused():
    with pytest.raises(st.UsageError, match="an evaluation takes each example once"):
        sets_of([1], {"val": st.Data([1, 2], weights=[1, 2])})
    with pytest.raises(st.UsageError, match="leaves a source none"):
        sets_of(st.Mixture(TWO), validation_split=2)
    held = sets_of([0, 1, 2], validation_split=1)["val"].dataset[0]
    with pytest.raises(st.UsageError, match="every example whose weight isn't zero"):
        sets_of(st.Data([0, 1, 2], weights=np.arange(3) == held), validation_split=1)

import dataclasses
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

import raysample as rs
from tests.helpers import pairs, reference


def epoch_rows(plan, epoch):
    steps = plan.steps_in_epoch(epoch)
    return [row for step in range(epoch * steps, (epoch + 1) * steps) for row in plan.batch(step).index.tolist()]


@given(st.integers(1, 300), st.integers(1, 50), st.integers(0, 10**6))
def test_an_epoch_is_a_permutation_that_ignores_the_batch(size, batch, epoch):
    rows = epoch_rows(rs.Plan(range(size), batch, seed=3), epoch)
    assert sorted(rows) == list(range(size))
    assert rows == epoch_rows(rs.Plan(rs.Shuffle(["other data"] * size), size, seed=3), epoch)


def test_in_order_and_drop_last():
    plan = rs.Plan(rs.InOrder(range(7)), 3)
    assert [plan.batch(step).index.tolist() for step in range(4)] == [[0, 1, 2], [3, 4, 5], [6], [0, 1, 2]]
    plan = rs.Plan(rs.InOrder(range(7)), 3, drop_last=True)
    assert [plan.batch(step).index.tolist() for step in range(3)] == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]


def test_seeds_and_epochs_all_differ():
    orders = {
        tuple(epoch_rows(rs.Plan(range(50), 50, seed=seed), epoch)) for seed in (-1, 0, 1, 2) for epoch in range(3)
    }
    assert len(orders) == 12


@pytest.mark.parametrize("size", [10**12, 2**62])
def test_a_far_step_of_a_huge_source_needs_no_table(size):
    tracemalloc.start()
    batch = rs.Plan(range(size), 256, seed=7).batch(3 * 10**16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert batch.index.dtype == np.int64
    assert len(set(batch.index.tolist())) == 256
    assert 0 <= batch.index.min() < batch.index.max() < size


def test_a_plan_cannot_be_changed():
    sources, weights = {"a": range(9), "b": range(9)}, {"a": 1, "b": 2}
    plan = rs.Plan(rs.Mix(sources, weights), 4)
    expected = reference(plan, range(9))
    weights["a"], sources["c"] = 100, range(3)
    plan.batch(0).index[:] = -1
    rs.Loader(plan).set_weights({"a": 1, "b": 0})
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.seed = 1
    assert reference(plan, range(9)) == reference(pickle.loads(pickle.dumps(plan)), range(9)) == expected
    assert not callable(plan)  # Ray Train would call it.


def test_threads_may_share_a_plan():
    def build():
        schedule = [rs.Change(0, weights={"a": 9, "b": 1}, over=400)]
        return rs.Plan(rs.Mix({"a": range(99), "b": range(99)}), 5, schedule=schedule)

    plan = build()
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda step: pairs(plan.batch(step)), range(0, 420, 7)))
    assert found == list(reference(build(), range(0, 420, 7)).values())


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 3))
def test_the_sampler_numbers_rows_as_concat_dataset_does(world_size, batch, epoch):
    sources = {"b": [("b", row) for row in range(13)], "a": [("a", row) for row in range(30)]}
    plan = rs.Plan(rs.Mix(sources, {"a": 1, "b": 1}), batch)
    ranks = []
    for rank in range(world_size):
        sampler = plan.sampler(rank=rank, world_size=world_size)
        sampler.set_epoch(epoch)
        ranks.append(list(DataLoader(ConcatDataset(sources.values()), batch_sampler=sampler, collate_fn=list)))
    for turn, parts in enumerate(zip(*ranks, strict=True)):
        step = epoch * plan.steps_in_epoch(0) + turn
        expected = [(plan.names[source], row) for source, row in pairs(plan.batch(step))]
        found = [sample for part in parts for sample in part]
        assert found[: len(expected)] == expected
        assert set(found) == set(expected)
        assert len(found) == max(len(expected), world_size)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_advances_by_itself_until_it_is_told_an_epoch(workers):
    plan = rs.Plan(range(20), 8)
    sampler = plan.sampler()
    loader = DataLoader(range(20), batch_sampler=sampler, num_workers=workers)
    assert torch.cat(list(loader)).tolist() == epoch_rows(plan, 0)
    next(iter(loader))
    assert torch.cat(list(loader)).tolist() == epoch_rows(plan, 2)
    sampler.set_epoch(1)
    assert torch.cat(list(loader)).tolist() == torch.cat(list(loader)).tolist() == epoch_rows(plan, 1)
    assert {type(row) for batch in sampler for row in batch} == {int}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rs.Plan([], 4), "is empty"),
        (lambda: rs.Plan(range(5), 0), "batch.*not 0"),
        (lambda: rs.Plan(range(5), 2.5), "batch.*not 2.5"),
        (lambda: rs.Plan(range(5), True), "batch.*not True"),
        (lambda: rs.Plan(range(5), 10**12), "batch.*16,777,216"),
        (lambda: rs.Plan(range(5), 6, drop_last=True), "leaves no step"),
        (lambda: rs.Plan(range(5), 2, seed=None), "seed.*not None"),
        (lambda: rs.Plan(range(2**62 + 1), 2), "length.*4,611,686,018,427,387,904"),
        (lambda: rs.Plan(range(10**30), 2), "length"),
        (lambda: rs.Plan("data/train.parquet", 2), "is a path"),
        (lambda: rs.Plan({"a": [1]}, 2), "Mix"),
        (lambda: rs.Plan(rs.Shuffle(rs.InOrder([1])), 2), "already an order"),
        (lambda: rs.Plan(range(5), 2).batch(-1), "step.*not -1"),
        (lambda: rs.Plan(range(5), 2).steps_in_epoch(1.0), "epoch.*not 1.0"),
        (lambda: rs.Plan(range(5), 2).sampler(4, 4), "rank.*0 to 3, not 4"),
        (lambda: rs.Plan(range(5), 2).sampler(0, 0), "world_size.*not 0"),
    ],
)
def test_bad_input_is_refused_with_its_value(build, message):
    with pytest.raises(ValueError, match=message):
        build()

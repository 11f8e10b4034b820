"""The index samplers: their orders, their states, and the originals' defects."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from raysample import samplers
from tests.samplers.originals import build, order, take, through_files

FINITE = ["DistributedSampler", "NodeDistributedEpochSampler", "DistributedEvalSampler"]
ENDLESS = ["TrainingSampler", "NaiveSampler", "NodeDistributedSampler", "DistInfiniteBatchSampler"]


def port(name, n=23, world_size=4, rank=1, local_size=2, seed=5, epoch=0):
    extra = {
        "DistributedSampler": {"dataset_repeat": 2},
        "DistInfiniteBatchSampler": {"glb_batch_size": 3 * world_size},
    }
    sampler = build(name, n, world_size, rank, local_size, shuffle=True, seed=seed, **extra.get(name, {}))
    sampler.set_epoch(epoch)
    return sampler


@pytest.mark.parametrize("name", FINITE + ENDLESS)
@given(st.integers(12, 200), st.integers(1, 4), st.integers(1, 3), st.integers(0, 11), st.integers(0, 9))
def test_order_on_any_layout(name, n, nodes, local_size, rank, epoch):
    layout = (n, nodes * local_size, rank % (nodes * local_size), local_size, 77, epoch)
    assert take(port(name, *layout), 3 * n) == take(order(name, *layout), 3 * n)


@pytest.mark.parametrize("name", FINITE + ENDLESS)
def test_order_and_resume_across_many_pieces(name):
    layout = (100_003, 4, 3, 2, 9, 2)
    expected, sampler, fresh = take(order(name, *layout), 70_000), port(name, *layout), port(name, *layout)
    assert take(sampler, 20_001) == expected[:20_001]
    fresh.load_state_dict(sampler.state_dict())
    assert take(fresh, 49_999) == expected[20_001:]


@pytest.mark.parametrize("name", FINITE + ENDLESS)
def test_resumes_at_every_item_on_every_rank_from_rank_zeros_state(name, tmp_path):
    for stop in range(20):
        sampler = port(name, rank=0, epoch=3)
        done = len(take(iter(sampler), min(stop, len(sampler)) if name in FINITE else stop))
        state = through_files(sampler.state_dict(), tmp_path)
        for rank in range(4):
            expected, fresh = take(port(name, rank=rank, epoch=3), 30), port(name, rank=rank, seed=99)
            fresh.load_state_dict(state)
            fresh.set_epoch(3)
            assert take(fresh, 30 - done) == expected[done:]
            assert take(fresh, 30) == expected


def test_a_state_saved_at_the_end_of_an_epoch():
    sampler = port("DistributedSampler", epoch=1)
    whole = list(sampler)
    for epoch, expected in [(None, whole), (1, []), (2, list(port("DistributedSampler", epoch=2)))]:
        fresh = port("DistributedSampler")
        fresh.load_state_dict(sampler.state_dict())
        if epoch is not None:
            fresh.set_epoch(epoch)
        assert list(fresh) == expected


def test_a_loaded_position_survives_the_iterator_that_a_loader_throws_away():
    sampler, fresh = port("DistInfiniteBatchSampler"), port("DistInfiniteBatchSampler")
    expected = take(sampler, 9)
    take(sampler, 4)
    fresh.load_state_dict(sampler.state_dict())
    assert fresh.state_dict() == sampler.state_dict()
    loader = DataLoader(range(23), batch_sampler=fresh, num_workers=1, collate_fn=tuple)
    assert take(loader, 5) == expected[4:]


@pytest.mark.parametrize(
    ("other", "message"), [({"n": 24}, "length=23.*length=24"), ({"world_size": 2}, "num_replicas=4.*num_replicas=2")]
)
def test_a_state_of_other_settings_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        port("TrainingSampler", **other).load_state_dict(port("TrainingSampler").state_dict())


@pytest.mark.parametrize("name", FINITE + ENDLESS)
def test_yields_python_ints_and_is_a_torch_sampler(name):
    assert isinstance(port(name), torch.utils.data.Sampler)
    assert json.dumps(take(port(name), 3))


def test_spark_restarts_at_pass_zero_and_shows_the_current_pass():
    sampler = samplers.DistInfiniteBatchSampler(2, 1, 8, 4)
    first = take(sampler, 5)
    assert sampler.gener_indices()[:2] == first[4]
    assert take(sampler, 5) == first


@pytest.mark.parametrize("rank", range(4))
def test_spark_refuses_an_empty_rank_on_every_rank(rank):
    with pytest.raises(ValueError, match="dataset_len=3"):
        samplers.DistInfiniteBatchSampler(4, rank, 3, 4)


def test_spark_cuts_past_32_bits():
    sampler = samplers.DistInfiniteBatchSampler(4, 3, 2**33, 8, shuffle=False)
    assert next(iter(sampler)) == (3 * 2**31, 3 * 2**31 + 1)


def test_padding_longer_than_the_dataset_cycles():
    assert next(iter(samplers.DistInfiniteBatchSampler(2, 1, 3, 8, filling=True, shuffle=False))) == (1, 2, 0, 1)
    for name in ("DistributedSampler", "NodeDistributedEpochSampler"):
        assert [list(build(name, 2, 5, rank, shuffle=False)) for rank in range(5)] == [[0], [1], [0], [1], [0]]


def test_distributed_sampler_without_shuffling_repeats_its_part_in_order():
    assert list(build("DistributedSampler", 5, 2, 1, shuffle=False, dataset_repeat=2)) == [3, 4, 0, 3, 4, 0]


@pytest.mark.parametrize("name", FINITE)
def test_a_finite_sampler_of_nothing(name):
    if name == "NodeDistributedEpochSampler":
        with pytest.raises(ValueError, match="local_rank=0 owns none"):
            build(name, 0, 2, 1)
    else:
        assert list(build(name, 0, 2, 1, shuffle=True)) == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: samplers.DistInfiniteBatchSampler(3, 0, 10, 8), "glb_batch_size=8"),
        (lambda: samplers.DistInfiniteBatchSampler(1, 0, 0, 8), "dataset_len .* not 0"),
        (lambda: samplers.TrainingSampler([], seed=1), "the dataset has 0"),
        (lambda: samplers.NaiveSampler([], seed=1), "the dataset has 0"),
        (lambda: samplers.NodeDistributedSampler([0], 2, 1, 1, 2, seed=1), "local_rank=1 owns none"),
        (lambda: samplers.NodeDistributedSampler(range(9), 3, 0, 0, 2, seed=1), r"3 ranks have local_size \[2\]"),
        (lambda: samplers.NodeDistributedEpochSampler(range(9), 3, 0, 0, 2), r"3 ranks have local_size \[2\]"),
        (lambda: samplers.NodeDistributedEpochSampler(range(9), 4, 0, 2, 2), "local_rank .* not 2"),
        (lambda: samplers.DistributedSampler(range(9), 2, 2), "rank .* not 2"),
        (lambda: samplers.DistributedSampler(range(9), dataset_repeat=0), "dataset_repeat .* not 0"),
        (lambda: samplers.DistributedEvalSampler(range(9), seed=0.5), "seed .* not 0.5"),
        (lambda: samplers.DistributedEvalSampler(iter([])), "must have a len"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_worker_init_fn():
    torch.manual_seed(2**32 + 7)
    samplers.worker_init_fn(3)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(7).rand(), random.Random(7).random())


def test_only_promised_names_are_public():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    state = {"state_dict", "load_state_dict", "set_epoch", "epoch", "seed", "shuffle"}
    sampler = {*state, "endless", "dataset", "num_replicas", "rank", "num_samples", "total_size"}
    sampler |= {"local_rank", "local_size", "dataset_repeat"}
    sampler |= {"world_size", "dataset_len", "glb_batch_size", "batch_size", "filling", "iters_per_ep", "gener_indices"}
    assert set().union(*(public(port(name)) for name in FINITE + ENDLESS)) == sampler
    concat = {*state, "datasets", "length", "kind", "global_rank", "world_size"}
    assert public(samplers.ConcatDataset([range(3)])) == concat
    assert public(samplers.MultiEpochsDataLoader([0])) - public(DataLoader([0])) == {"state_dict", "load_state_dict"}
    text = samplers.LmDataset([[0]], [[1]], [1], 1, 1)
    assert (public(text), public(text[0])) == ({"sentences", "words"}, {"tolist"})

"""A default device changes neither the values of a batch nor the order. No test here needs Ray."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset

import raysample as rs
from raysample import samplers
from raysample.loading.containers import map_tensors
from tests.loading.devices import CUDA

DOCUMENTS = [list(range(1, 2 + row % 5)) for row in range(12)]
LENGTHS = list(map(len, DOCUMENTS))
NUMBERS = torch.arange(24.0).view(12, 2)


@contextmanager
def set_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.fixture(params=["meta", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[torch.device, set_default])
def default_device(request, device):
    return partial(request.param, device)


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return {"x": torch.tensor([row]) + torch.rand(2), "row": row, "half": row / 2}


class Stream(IterableDataset):
    def __len__(self):
        return 6

    def __iter__(self):
        return iter(torch.arange(6).tolist())


class OwnSampler:
    """It draws from torch's global generator."""

    def __init__(self, dataset, rank, world_size):
        self.rows, self.own = len(dataset), slice(rank, None, world_size)

    def __iter__(self):
        return iter(torch.randperm(self.rows)[self.own].tolist())


def made_by_a_recipe():
    return TensorDataset(torch.arange(12))


def as_tensor(document):
    return torch.tensor(document)


def jitter(row, rng):
    return row + torch.rand(())


# Each gives a plan's data, its batch, and a loader's arguments.
CASES = {
    "numbers": lambda: (range(12), 4, {}),
    "array": lambda: (NUMBERS.numpy(), 4, {}),
    "tensors": lambda: (TensorDataset(NUMBERS), 4, {}),
    "table": lambda: (pa.table({"ids": DOCUMENTS, "n": LENGTHS}), 4, {}),
    "recipe": lambda: (rs.Recipe(made_by_a_recipe), 4, {}),
    "random dataset": lambda: (Noisy(), 4, {"seed_samples": True}),
    "random_map": lambda: (rs.source(range(12)).random_map(jitter), 4, {}),
    "mix": lambda: (rs.Mix({"a": [20, 21], "b": rs.Weighted(range(12), NUMBERS[:, 1])}), 4, {}),
    "padded": lambda: (DOCUMENTS, rs.Tokens(12, LENGTHS), {"collate_fn": partial(rs.pad, lengths=True)}),
    "packed": lambda: (DOCUMENTS, rs.Packed(2, 8, LENGTHS), {}),
    "chunks of a map": lambda: (rs.source(DOCUMENTS).map(as_tensor).chunks(4), 2, {}),
    "counted": lambda: ([{"labels": [1, -100]}] * 12, 4, {"count_targets": True}),
    "torch's sampler": lambda: (rs.Ported(DistributedSampler, range(12), ranks=2), 4, {}),
    "own sampler": lambda: (rs.Ported(OwnSampler, range(12), ranks=2), 4, {}),
    "iterables": lambda: (rs.Ported(samplers.ConcatDataset, {"a": Stream(), "b": Stream()}, ranks=1), 4, {}),
} | {
    name: lambda name=name: (rs.Ported(getattr(samplers, name), range(12), ranks=2, shuffle=True), 4, {})
    for name in samplers.__all__
    if name.endswith("Sampler")
}


def values_of(batch):
    return map_tensors(batch, lambda tensor: (tensor.device.type, tensor.dtype, tensor.tolist()))


def two_epochs(case, **more):
    data, batch, arguments = CASES[case]()
    loader = rs.Loader(rs.Plan(data, batch, seed=3), device="cpu", **arguments, **more)
    return [values_of(batch) for _ in range(2) for batch in loader], loader.state_dict()


@pytest.mark.filterwarnings("ignore:.*seed")
@pytest.mark.parametrize("case", CASES)
def test_batches_and_states_are_the_same(default_device, case):
    expected = two_epochs(case)
    with default_device():
        assert two_epochs(case) == expected


def test_subprocesses_make_the_same_batches(default_device):
    expected = two_epochs("random dataset")
    with default_device():
        assert two_epochs("random dataset", num_workers=1) == expected


def test_a_worker_init_fn_may_set_the_default_itself(default_device):
    with default_device():
        found = two_epochs("numbers", num_workers=1, worker_init_fn=lambda _: torch.set_default_device("cpu"))
    assert found == two_epochs("numbers")


def test_the_loop_keeps_its_default_and_batches_go_to_the_loaders_device(default_device, device):
    with default_device():
        found = {
            (batch.device.type, torch.ones(1).device.type) for batch in rs.Loader(rs.Plan(range(9), 4), device=device)
        }
    assert found == {(device, device)}


def test_evaluation_gives_the_same(default_device):
    loader = rs.Loader(rs.Plan(range(9), 4), resume=False, device="cpu")
    with default_device():
        assert loader.reduce(abs).total == 36
        assert loader.gather(abs).tolist() == list(range(9))


def test_pad_and_a_view_give_the_same_outside_a_loader(default_device):
    def found():
        return values_of([rs.pad(DOCUMENTS, lengths=True), rs.source(DOCUMENTS).map(as_tensor)[3]])

    expected = found()
    with default_device():
        assert found() == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_timms_loader_gives_the_same(default_device, workers):
    def found():
        torch.manual_seed(0)
        loader = samplers.MultiEpochsDataLoader(np.arange(9), batch_size=4, shuffle=True, num_workers=workers)
        return [values_of(batch) for _ in range(2) for batch in loader]

    expected = found()
    with default_device():
        assert found() == expected

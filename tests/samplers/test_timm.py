import os
import random
import weakref

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from raysample import samplers
from raysample.samplers import MultiEpochsDataLoader
from tests.samplers.originals import numbered, take, through_files

ROWS = range(22)


class Cumulative(Sampler):
    """Each order is a reshuffle of the last, so an extra pass would change all later ones."""

    def __init__(self):
        self.rows, self.epoch = list(ROWS), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        random.Random(self.epoch).shuffle(self.rows)
        return iter(list(self.rows))


class Stamped:
    """Each row comes with the process that read it, and with how many rows that process had read."""

    reads = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        self.reads += 1
        return at, os.getpid(), self.reads


def run(loader, calls):
    epochs = []
    for epoch, stop in calls:
        if epoch is not None:
            loader.sampler.set_epoch(epoch)
        epochs.append([torch.as_tensor(batch).tolist() for batch in take(loader, stop)])
    return epochs


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 4, 22])
@pytest.mark.parametrize(
    "sampler", [lambda: DistributedSampler(ROWS, 1, 0), lambda: samplers.DistributedSampler(ROWS), Cumulative]
)
def test_equals_a_plain_loader_under_the_same_calls(workers, batch_size, sampler):
    calls = [(0, None), (1, None), (2, 2), (3, None), (None, None), (None, None), (9, 5), (9, None), (0, 1), (1, None)]
    loader = MultiEpochsDataLoader(ROWS, batch_size, sampler=sampler(), num_workers=workers)
    assert run(loader, calls) == run(DataLoader(ROWS, batch_size, sampler=sampler()), calls)


RANDOM = {
    "random": lambda generator: RandomSampler(ROWS, generator=generator),
    "replacement": lambda generator: RandomSampler(ROWS, True, 70, generator),
    "subset": lambda generator: SubsetRandomSampler(ROWS[3:], generator),
    "weighted": lambda generator: WeightedRandomSampler(range(1, 23), 22, generator=generator),
}


def drawing(cls, kind, source, seed=1, data=ROWS, **options):
    """A loader whose sampler has its own generator, shares the loader's, or draws from the global one."""
    torch.manual_seed(seed)
    generator = None if source == "global" else torch.Generator().manual_seed(seed)
    return cls(data, 4, sampler=RANDOM[kind](generator), generator=generator if source == "shared" else None, **options)


@pytest.mark.parametrize("source", ["own", "shared", "global"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in RANDOM),
        ("random", {"num_workers": 1}),
        ("replacement", {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_torchs_random_samplers_keep_their_order(kind, source, options):
    calls = [(None, stop) for stop in (None, None, 1, None, 0, 5, None)]
    found, plain = (run(drawing(cls, kind, source, **options), calls) for cls in (MultiEpochsDataLoader, DataLoader))
    assert found == plain


@pytest.mark.parametrize("source", ["own", "shared", "global"])
@pytest.mark.parametrize("stop", [0, 2, None])
@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in RANDOM), ("random", 1)])
def test_torchs_random_samplers_resume(kind, workers, source, stop, tmp_path):
    loader = drawing(MultiEpochsDataLoader, kind, source, num_workers=workers)
    list(loader)
    batches = iter(loader)
    take(batches, stop)
    state, global_state = through_files(loader.state_dict(), tmp_path), torch.get_rng_state()
    expected = [] if stop is None else [[batch.tolist() for batch in batches]]
    expected += run(loader, [(None, None)] * 2)
    fresh = drawing(MultiEpochsDataLoader, kind, source, seed=2)
    fresh.load_state_dict(state)
    if source == "global":
        torch.set_rng_state(global_state)
    assert run(fresh, [(None, None)] * len(expected)) == expected


@pytest.mark.parametrize("source", ["own", "shared", "global"])
def test_a_random_samplers_next_epoch_is_foreseen(source):
    loader = drawing(MultiEpochsDataLoader, "random", source, data=Stamped(), num_workers=1, collate_fn=list)
    assert [reads for _ in range(3) for batch in loader for _, _, reads in batch] == list(range(1, 67))


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_worker_prefetches_each_next_epoch_and_reads_nothing_twice(shuffle):
    sampler = None if shuffle else samplers.DistributedSampler(ROWS)
    loader = MultiEpochsDataLoader(Stamped(), 2, shuffle, sampler, num_workers=1, collate_fn=list)
    rows = []
    for epoch in range(3):
        if sampler:
            sampler.set_epoch(epoch)
        rows += [row for batch in loader for row in batch]
    assert [reads for _, _, reads in rows] == list(range(1, 67))
    orders = {tuple(at for at, _, _ in rows[start : start + 22]) for start in (0, 22, 44)}
    assert [sorted(order) for order in orders] == [list(ROWS)] * 3
    if sampler:
        sampler.set_epoch(7)
        _, pid, reads = next(iter(loader))[0]
        assert (pid, reads) == (rows[0][1], 67 + 4)  # Two batches of epoch 3 had been read, and were discarded.


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_sampler_runs_on_through_epochs_of_len(workers):
    sampler = samplers.DistInfiniteBatchSampler(1, 0, 22, 4)
    loader = MultiEpochsDataLoader(ROWS, batch_sampler=sampler, num_workers=workers, collate_fn=tuple)
    assert [*loader, *take(loader, 2), *loader] == take(samplers.DistInfiniteBatchSampler(1, 0, 22, 4), 14)


LOADERS = {
    "shuffle": lambda **options: MultiEpochsDataLoader(ROWS, 4, shuffle=True, **options),
    "torch": lambda **options: MultiEpochsDataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0), **options),
    "port": lambda **options: MultiEpochsDataLoader(ROWS, 4, sampler=samplers.DistributedSampler(ROWS), **options),
    "endless": lambda **options: MultiEpochsDataLoader(ROWS, 4, sampler=samplers.TrainingSampler(ROWS), **options),
    "concat": lambda **_: MultiEpochsDataLoader(samplers.ConcatDataset(numbered([15, 7]), seed=1), 4, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("stop", [0, 2, 6, None])
def test_resumes_after_what_was_delivered(kind, stop, tmp_path):
    loader, fresh = LOADERS[kind](num_workers=2), LOADERS[kind]()
    first, second, third = (0, 1, 2) if kind in ("torch", "port") else (None,) * 3
    run(loader, [(first, None), (second, 0)] if kind != "concat" else [(None, None)])
    batches = iter(loader)
    take(batches, stop)
    fresh.load_state_dict(through_files(loader.state_dict(), tmp_path))
    if stop is not None:
        assert run(fresh, [(second, None)]) == [[batch.tolist() for batch in batches]]
    assert run(fresh, [(third, None)]) == run(loader, [(third, None)])


def test_resuming_reads_no_skipped_row():
    loader, fresh = (MultiEpochsDataLoader(Stamped(), 4, shuffle=True) for _ in range(2))
    take(loader, 5)
    fresh.load_state_dict(loader.state_dict())
    assert (len(list(fresh)), fresh.dataset.reads) == (1, 2)


class FailsOnce:
    failed = False

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        if at == 0 and not self.failed:
            self.failed = True
            raise OSError("unreadable")
        return at


def test_the_pass_after_an_error_is_whole():
    loader = MultiEpochsDataLoader(FailsOnce(), 2, num_workers=1)
    with pytest.raises(OSError, match="unreadable"):
        list(loader)
    assert torch.cat(list(loader)).tolist() == list(ROWS)


def test_a_dropped_loader_is_freed_at_once_and_its_workers_with_it():
    loader = MultiEpochsDataLoader(ROWS, 4, shuffle=True, num_workers=1)
    take(loader, 1)
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_refusals():
    loader = MultiEpochsDataLoader(ROWS, 4)
    old, _ = iter(loader), iter(loader)
    with pytest.raises(RuntimeError, match="one iterator at a time"):
        next(old)
    with pytest.raises(ValueError, match=r"batch_size=4.*batch_size=2"):
        MultiEpochsDataLoader(ROWS, 2).load_state_dict(loader.state_dict())
    unseeded = MultiEpochsDataLoader(samplers.ConcatDataset([ROWS]))
    next(iter(unseeded))
    with pytest.raises(ValueError, match="Give it a seed"):
        unseeded.load_state_dict(unseeded.state_dict())

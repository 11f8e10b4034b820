import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from raysample.samplers import ConcatDataset
from tests.samplers.originals import concat, numbered, take, through_files

TECHNIQUES = [
    {"sampling_technique": "temperature"},
    {"sampling_technique": "random", "sampling_probabilities": [0.1, 0.3, 0.6]},
    {"sampling_technique": "round-robin"},
]


class Noisy:
    """Rows that draw from the global generator, as augmentation does."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        self.reads += 1
        return self.rows[at], np.random.rand()


class Stream(IterableDataset):
    def __init__(self, rows, length=None):
        self.rows, self.length = rows, len(rows) if length is None else length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.rows)


def test_equals_one_choice_a_draw_when_rows_use_the_global_generator_too():
    datasets, probabilities = [Noisy(rows) for rows in numbered([3000, 700, 5])], [0.3, 0.5, 0.2]
    np.random.seed(8)
    expected = list(concat(datasets, probabilities, 3705)), np.random.rand()
    np.random.seed(8)
    assert (list(ConcatDataset(datasets, True, "random", 5, probabilities)), np.random.rand()) == expected


def test_a_seed_leaves_the_global_generator_alone():
    np.random.seed(1)
    list(ConcatDataset(numbered([9, 4]), seed=3))
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_later_passes_keep_the_whole_cut_and_the_callers_list():
    datasets = numbered([12, 12])
    dataset = ConcatDataset(datasets, sampling_technique="round-robin", global_rank=1, world_size=2, seed=0)
    passes = [list(dataset) for _ in range(3)]
    assert datasets == dataset.datasets == numbered([12, 12])
    assert all(sorted(items) == [*datasets[0][6:], *datasets[1][6:]] for items in passes)
    assert len(set(map(tuple, passes))) == 3


def _reseed(worker):
    np.random.seed(worker)


def _with_worker(item):
    return get_worker_info().id, item


def test_loader_workers_take_every_other_row_of_the_run():
    datasets = numbered([41, 22])
    dataset = ConcatDataset(datasets, sampling_temperature=1, global_rank=1, world_size=2)
    got = list(DataLoader(dataset, None, num_workers=2, worker_init_fn=_reseed, collate_fn=_with_worker))
    for worker, count in enumerate([16, 15]):
        parts = [datasets[0][20 + worker :: 2], datasets[1][11 + worker :: 2]]
        sizes = np.array([len(part) for part in parts])
        np.random.seed(worker)
        assert [item for by, item in got if by == worker] == list(concat(parts, sizes / sizes.sum(), count))


def test_each_pass_and_worker_has_a_stream_however_workers_start():
    def passes(count, **options):
        loader = DataLoader(ConcatDataset(numbered([60, 60]), seed=1), None, num_workers=2, **options)
        return [list(loader) for _ in range(count)]

    restarted = passes(3)
    choices = {tuple(item // 10**6 for item in items[worker::2]) for items in restarted for worker in range(2)}
    assert len(choices) == 6
    assert passes(3, persistent_workers=True) == restarted
    assert passes(2, multiprocessing_context="forkserver") == restarted[:2]


def test_a_copy_counts_its_own_passes():
    dataset = ConcatDataset(numbered([9, 4]), seed=3)
    next(iter(dataset))
    twin = pickle.loads(pickle.dumps(dataset))
    assert list(twin) == list(dataset)


@pytest.mark.parametrize("technique", TECHNIQUES)
@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("wrap", [Noisy, Stream])
def test_resumes_anywhere(technique, seed, wrap, tmp_path):
    def make():
        return ConcatDataset([wrap(rows) for rows in numbered([700, 9, 2])], seed=seed, **technique)

    for stop in (0, 1, 2, 30, 500, 711):
        dataset, fresh = make(), make()
        list(dataset)
        items = iter(dataset)
        take(items, stop)
        state = through_files(dataset.state_dict(), tmp_path)
        generator = np.random.get_state()
        expected = list(items), list(dataset)
        np.random.seed(0) if seed is None else np.random.set_state(generator)
        fresh.load_state_dict(state)
        assert fresh.state_dict() == state
        assert (list(fresh), list(fresh)) == expected
        if wrap is Noisy:
            assert sum(each.reads for each in fresh.datasets) == 2 * 711 - stop


def test_a_state_between_passes_resumes_in_loader_workers():
    dataset, fresh = (ConcatDataset(numbered([20, 9]), seed=4) for _ in range(2))
    list(DataLoader(dataset, None, num_workers=2))
    fresh.load_state_dict(dataset.state_dict())
    for _ in range(2):
        assert list(DataLoader(fresh, None, num_workers=2)) == list(DataLoader(dataset, None, num_workers=2))


def test_states_that_cannot_be_exact():
    dataset = ConcatDataset(numbered([200, 9]), seed=4)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(ValueError, match="same num_workers"):
        list(DataLoader(dataset, num_workers=1))
    dataset.set_epoch(5)
    next(iter(DataLoader(dataset, num_workers=1)))
    with pytest.warns(UserWarning, match="resumes at the next one"):
        assert dataset.state_dict()["epoch"] == 6
    first, second = (ConcatDataset(numbered([8]), global_rank=rank, world_size=2) for rank in range(2))
    with pytest.raises(ValueError, match=r"global_rank=0.*global_rank=1"):
        second.load_state_dict(first.state_dict())


def test_iterable_datasets_count_in_full_and_restart():
    dataset = ConcatDataset([Stream("ab"), Stream("wxyz")], sampling_technique="round-robin", world_size=2)
    assert (dataset.kind, "".join(dataset)) == ("iterable", "awbxya")


def test_probabilities_may_be_an_array_of_any_sum():
    def items(probabilities):
        return list(ConcatDataset(numbered([30, 30]), True, "random", 5, probabilities, seed=1))

    assert items(np.array([3, 1])) == items([0.75, 0.25])


def test_a_dataset_smaller_than_the_world_reaches_the_last_rank():
    with pytest.warns(UserWarning, match=r"datasets \[1\]"):
        ranks = [list(ConcatDataset(numbered([90, 2]), global_rank=rank, world_size=3, seed=0)) for rank in range(3)]
    assert [max(items) >= 10**6 for items in ranks] == [False, False, True]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConcatDataset(numbered([5, 0]), True, "random", 5, [0, 1]), r"datasets \[1\] can be drawn"),
        (lambda: ConcatDataset([Stream("ab"), Stream("", 3)], True, "random", 5, [0, 1]), r"\[1\] can be drawn"),
        (lambda: DataLoader(ConcatDataset(numbered([1, 1])), num_workers=2), "hold no row"),
        (lambda: ConcatDataset([]), "one or more"),
        (lambda: ConcatDataset([[1], Stream("a")]), "all map-style or all iterable"),
        (lambda: ConcatDataset([[1]], sampling_technique="best"), "'best'"),
        (lambda: ConcatDataset([[1]], sampling_temperature=0), "is 0"),
        (lambda: ConcatDataset([[1]], global_rank=1), "global_rank .* not 1"),
        (lambda: ConcatDataset([[1]], True, "random"), "They are None"),
        (lambda: ConcatDataset([[1], [2]], True, "random", 5, [1]), r"They are \[1\]"),
        (lambda: ConcatDataset([[1], [2]], True, "random", 5, [2, -1]), r"They are \[2, -1\]"),
        (lambda: ConcatDataset([[1], [2]], True, "random", 5, [1, np.nan]), "nan"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        list(make())

import random

import datasets
import numpy as np
import pytest
import torch

import raysample as rs
from raysample.sources.fingerprint import digest
from tests.helpers import loaders


def noise():
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random(), np.random.normal()


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return noise()


class Batched(Noisy):
    def __init__(self, form):
        self.form = form

    def __getitems__(self, rows):
        return self.form([noise() for _ in rows])


def drawn(ranks, epochs=1):
    """What each step's real samples drew."""
    steps = {}
    for loader in ranks:
        for _ in range(epochs):
            for batch in loader:
                steps.setdefault(loader.step.number, []).extend(batch if loader.step.mask.all() else [])
        loader.close()
    return steps


def seeded(plan, world_size=1, state=None, collate_fn=list, **arguments):
    return loaders(plan, world_size, state, seed_samples=True, collate_fn=collate_fn, **arguments)


@pytest.mark.parametrize("batch", [5, rs.Tokens(20, {"a": np.arange(12), "b": np.arange(12)})])
def test_samples_draw_the_same_on_any_layout_and_after_a_resume(batch):
    plan = rs.Plan(rs.Mix({"a": Noisy(), "b": Noisy()}), batch, seed=1)
    expected = drawn(seeded(plan), 2)
    values = [value for samples in expected.values() for sample in samples for value in sample]
    assert len(set(values)) == len(values) == 2 * 24 * 4
    assert drawn(seeded(plan, 7, micro_batch=1), 2) == drawn(seeded(plan, 2, num_workers=2), 2) == expected
    (loader,) = seeded(plan)
    next(iter(loader))
    del expected[0]
    assert drawn(seeded(plan, 3, loader.state_dict()), 2) == expected


def test_the_trainers_generators_are_untouched_also_by_an_error():
    def restart():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        np.random.normal()  # Leaves a second value waiting.

    restart()
    expected = noise()
    restart()
    waiting_for_cuda = list(torch.cuda._lazy_seed_tracker.get_calls())
    drawn(seeded(rs.Plan(Noisy(), 5), collate_fn=lambda samples: [noise()]))
    with pytest.raises(ZeroDivisionError):
        drawn(seeded(rs.Plan(Noisy(), 5), collate_fn=lambda samples: 1 / 0))
    assert noise() == expected
    assert torch.initial_seed() == 5
    assert torch.cuda._lazy_seed_tracker.get_calls() == waiting_for_cuda


def test_a_collate_fn_draws_the_same_with_any_number_of_workers():
    plan, arguments = rs.Plan(Noisy(), 5), {"collate_fn": lambda samples: [noise()]}
    assert drawn(seeded(plan, **arguments)) == drawn(seeded(plan, num_workers=2, **arguments))


def test_datasets_that_read_many_rows_at_once():
    def as_tuples(samples):
        return [tuple(np.asarray(sample["x"] if isinstance(sample, dict) else sample).tolist()) for sample in samples]

    hub = datasets.Dataset.from_dict({"x": range(12)}).with_transform(lambda rows: {"x": [noise() for _ in rows["x"]]})
    expected = drawn(seeded(rs.Plan(Noisy(), 5)))
    for data in hub, Batched(list), Batched(np.array), torch.utils.data.Subset(Noisy(), range(12)):
        assert drawn(seeded(rs.Plan(data, 5), 2, collate_fn=as_tuples)) == expected
    with pytest.raises(ValueError, match="__getitems__ of source 'data'"):
        drawn(seeded(rs.Plan(Batched(lambda samples: {"x": samples}), 5)))


def test_the_seeds_are_golden_and_follow_the_plans():
    first, second = ([sample[:3] for sample in drawn(seeded(rs.Plan(Noisy(), 12, seed=seed)))[0]] for seed in (0, 1))
    assert not set(first) & set(second)
    assert digest(first) == "7dea9eb3e060c47c"

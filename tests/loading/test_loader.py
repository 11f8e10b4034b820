import gc
import os
import random
import signal
import time

import numpy as np
import pytest
import torch

import raysample as rs
from tests.helpers import loaders, reference, take, train


class WithPid:
    def __init__(self, length, touched=None):
        self.length, self.touched = length, touched

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if self.touched:
            with open(self.touched, "a") as log:
                log.write(f"{row}\n")
        return row, os.getpid()


class Failing:
    """Raises at one row, for as long as a file exists."""

    def __init__(self, row, switch, error):
        self.row, self.switch, self.error = row, switch, error
        switch.touch()

    def __len__(self):
        return 20

    def __getitem__(self, row):
        if row == self.row and self.switch.exists():
            raise self.error("bad row")
        return row


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
        {"num_workers": 2, "micro_batch": 3},
    ],
)
def test_epochs_follow_each_other_in_the_same_processes(arguments):
    plan = rs.Plan(WithPid(20), 8)
    loader, pids, rows = rs.Loader(plan, **arguments), set(), []
    for epoch in range(3):
        assert loader.epoch == epoch
        for batch, pid in loader:
            assert batch.tolist() == loader.step.index.tolist()
            assert loader.step.epoch == epoch
            rows += batch.tolist()
            pids |= set(pid.tolist())
    assert rows == [row for step in range(9) for row in plan.batch(step).index]
    assert len(pids) == arguments.get("num_workers", 1)
    assert (os.getpid() in pids) == (not arguments)


def test_workers_prefetch_over_the_end_of_an_epoch(tmp_path):
    loader = rs.Loader(rs.Plan(WithPid(8, tmp_path / "read"), 4), num_workers=2)
    assert len(list(loader)) == 2
    eventually(lambda: len((tmp_path / "read").read_text().split()) > 8)


def test_set_epoch_after_a_break_gives_exactly_that_epoch_from_the_same_workers():
    plan = rs.Plan(WithPid(20), 4)
    loader = rs.Loader(plan, num_workers=2)
    before = {int(pid[0]) for (_, pid), _ in zip(loader, range(2), strict=False)}
    for epoch in (1, 7, 0):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert [rows.tolist() for rows, _ in batches] == [
            plan.batch(5 * epoch + turn).index.tolist() for turn in range(5)
        ]
        assert {int(pid[0]) for _, pid in batches} == before


def test_set_epoch_does_not_undo_a_resume():
    plan = rs.Plan(range(20), 4)
    first = rs.Loader(plan)
    take(first, 7)
    (loader,) = loaders(plan, 1, first.state_dict())
    loader.set_epoch(loader.epoch)
    assert len(loader) == 5
    assert [loader.step.number for _ in loader] == [7, 8, 9]


def test_a_loop_after_a_break_goes_on_and_restarts_a_half_done_step():
    loader = rs.Loader(rs.Plan(rs.InOrder(range(8)), 4), micro_batch=2)
    for _ in zip(range(3), loader, strict=False):
        pass
    assert [batch.tolist() for batch in loader] == [[4, 5], [6, 7]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_validation_loader_always_starts_at_row_zero(workers):
    plan = rs.Plan(rs.InOrder(range(10)), 3)
    loader = rs.Loader(plan, resume=False, num_workers=workers)
    take(loader, 2)
    (restarted,) = loaders(plan, 1, loader.state_dict(), resume=False)
    for each in (loader, loader, restarted):
        assert torch.cat(list(each)).tolist() == list(range(10))


def test_a_validation_loader_repeats_one_epoch_of_a_mix():
    plan = rs.Plan(rs.Mix({"a": range(30), "b": range(7)}, temperature=4), 5)
    loader = rs.Loader(plan, resume=False)
    assert train([loader], 8) == train([loader], 8) == reference(plan, range(8))
    loader.set_epoch(2)
    assert train([loader], 8) == train([loader], 8) == reference(plan, range(16, 24))


def test_a_loop_inside_a_loop_is_refused():
    loader = rs.Loader(rs.Plan(range(20), 2))
    with pytest.raises(RuntimeError, match="another loop"):
        [next(iter(loader)) for _ in loader]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("error", "raised"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_row_that_fails_is_not_skipped(tmp_path, workers, error, raised):
    plan = rs.Plan(rs.InOrder(Failing(9, tmp_path / "broken", error)), 4)
    loader, rows = rs.Loader(plan, num_workers=workers), []
    with pytest.raises(raised, match=r"bad row|StopIteration"):
        rows.extend(row for batch in loader for row in batch.tolist())
    assert rows == list(range(8))
    (tmp_path / "broken").unlink()
    assert torch.cat(list(loader)).tolist() == list(range(8, 20))


def test_a_killed_subprocess_is_an_error_and_the_next_loop_goes_on():
    plan = rs.Plan(WithPid(4000), 4)
    loader, numbers = rs.Loader(plan, num_workers=1, timeout=20), []

    def run():
        for _, pid in loader:
            numbers.append(loader.step.number)
            if len(numbers) == 1:
                os.kill(int(pid[0]), signal.SIGKILL)

    with pytest.raises((RuntimeError, OSError, EOFError)):
        run()
    loader.close()
    assert train([loader], 2) == reference(plan, [len(numbers), len(numbers) + 1])


def test_subprocesses_end_with_their_loader():
    gc.disable()
    try:
        loader = rs.Loader(rs.Plan(WithPid(20), 4), num_workers=1)
        pid = int(next(iter(loader))[1][0])
        del loader
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_trainers_generators_are_left_alone(workers):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    take(rs.Loader(rs.Plan(range(10), 4), num_workers=workers), 7)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])
    assert random.getstate() == before[2]


def test_the_rank_comes_from_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    plan = rs.Plan(rs.InOrder(range(8)), 8)
    assert next(iter(rs.Loader(plan))).tolist() == [4, 5]
    assert next(iter(rs.Loader(plan, world_size=1))).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shuffle": True}, "shuffle=True"),
        ({"batch_size": 4}, "batch_size=4"),
        ({"sampler": [0]}, "sampler"),
        ({"batch_sampler": [[0]]}, "batch_sampler"),
        ({"drop_last": True}, "pass it to the Plan"),
        ({"in_order": False}, "in_order=False"),
        ({"num_worker": 2}, "did you mean 'num_workers'"),
        ({"num_workers": -1}, "num_workers"),
        ({"rank": 2, "world_size": 2}, "rank.*not 2"),
        ({"rank": -1, "world_size": 2}, "rank.*not -1"),
        ({"world_size": 8}, "pass this process's rank"),
        ({"micro_batch": 0}, "micro_batch.*not 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rs.Loader(rs.Plan(range(10), 4), **arguments)


def test_a_step_describes_itself_and_hands_out_copies():
    loader = rs.Loader(rs.Plan(rs.InOrder(range(6)), 4), micro_batch=2)
    with pytest.raises(RuntimeError, match="none has been yet"):
        _ = loader.step
    next(iter(loader))
    loader.step.index[:] = -1
    assert loader.step.index.tolist() == [0, 1]
    assert repr(loader.step) == "Step(number=0, epoch=0, rows=2, sync=False)"


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("from_the_loop", [False, True])
def test_a_loop_over_a_skipped_epoch_yields_nothing(sets_epoch, from_the_loop):
    loader = rs.Loader(rs.Plan(range(8), 4, schedule=() if from_the_loop else [rs.Change(1, skip=5)]))
    epochs = []
    for epoch in range(5):
        if sets_epoch:
            loader.set_epoch(epoch)
        epochs.append([])
        for _ in loader:
            epochs[-1].append(loader.step.number)
            if from_the_loop:
                loader.skip(range(1, 6))
    assert epochs == [[0], [], [], [6, 7], [8, 9]]

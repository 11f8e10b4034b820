"""A lazy Dataset under a shard's loader, which reads and maps on the cluster."""

import os
import signal
import time

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.data
from ray.data import ActorPoolStrategy, TaskPoolStrategy

import raysample as rs
from raysample.data import parsers
from raysample.data.stages import stages_of
from tests.data.lazy import Piped, noisy, values_by_step, write_images

pytestmark = pytest.mark.usefixtures("cluster")

# Most tests keep one micro-batch under way, since each new process takes seconds to start.


def test_reading_and_mapping_happen_elsewhere_and_give_the_same_values(tmp_path, monkeypatch):
    dataset = ray.data.read_images(write_images(tmp_path), size=(160, 160)).map(noisy)
    plan = rs.Plan(rs.from_ray(dataset), 4)
    local = rs.Loader(plan)
    expected = [batch for _ in range(2) for batch in local]
    loader = Piped(plan, prefetch_factor=1)
    monkeypatch.delattr(parsers._WholeFiles, "decode")
    found = [batch for _ in range(2) for batch in loader]
    for batch, plain in zip(found, expected, strict=True):
        assert all(batch[name].equal(plain[name]) for name in plain)
        batch["image"] += 1  # It is the loop's own.


def failing(row):
    if row["id"] == 5:
        raise KeyError("a bad row")
    return row


def test_an_error_arrives_at_its_own_step_with_its_row():
    loader = Piped(rs.Plan(rs.InOrder(rs.from_ray(ray.data.range(8).map(failing))), 2), prefetch_factor=1)
    batches = iter(loader)
    assert [next(batches)["id"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="a bad row") as caught:
        next(batches)
    notes = "\n".join(caught.value.__notes__)
    assert all(words in notes for words in ("row 5 of source 'data'", "step 2", "in failing"))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_bad_row_of_an_earlier_stage_is_dealt_with_as_in_a_plain_loader(on_error):
    dataset = ray.data.range(8).map(failing, num_cpus=2).map_batches(lambda batch: batch).map(noisy)
    plan = rs.Plan(rs.Mix({"lazy": rs.from_ray(dataset), "table": pa.table({"id": [0] * 8, "noise": [0.0] * 8})}), 4)
    loader = Piped(plan, prefetch_factor=1, on_error=on_error)
    assert values_by_step(loader) == values_by_step(rs.Loader(plan, on_error=on_error))
    assert [(error.source, error.row) for error in loader.errors] == [("lazy", 5)]


class Where:
    def __init__(self, tag):
        self.tag = tag

    def __call__(self, batch):
        gpus, count = len(ray.get_gpu_ids()), len(batch["id"])
        return {**batch, "tag": [self.tag] * count, "pid": [os.getpid()] * count, "gpus": [gpus] * count}


def test_stages_follow_the_operators_resources():
    def names(dataset, **arguments):
        fetcher = Piped(rs.Plan(rs.from_ray(dataset), 2), **arguments)._prefetcher._readers.fetcher
        return [(stage.name, len(stage.steps)) for stage in stages_of(fetcher, None)]

    numbers = ray.data.range(8)
    assert names(numbers.map(noisy).map(failing)) == [("Map(failing)", 4)]
    assert names(numbers.map(noisy).map_batches(Where).map(failing)) == [("MapBatches(Where)", 3), ("Map(failing)", 2)]
    assert names(numbers.map(noisy, num_gpus=1)) == [("the read of 'data'", 1), ("Map(noisy)", 2)]


def pooled(size=1):
    options = {"fn_constructor_args": [7], "num_gpus": 1, "batch_size": 4, "compute": ActorPoolStrategy(size=size)}
    return rs.Plan(rs.from_ray(ray.data.range(24).map(noisy).map_batches(Where, **options)), 4)


@pytest.mark.slow
def test_ranks_share_a_pool_and_one_goes_on_when_the_other_has_closed():
    plan = pooled()
    first, second = (Piped(plan, rank=rank, world_size=2, prefetch_factor=1) for rank in range(2))
    batches = next(iter(first)), next(rest := iter(second))
    assert len({pid for batch in batches for pid in batch["pid"].tolist()}) == 1
    assert (batches[0]["tag"].tolist(), batches[0]["gpus"].tolist()) == ([7, 7], [1, 1])
    first.close()
    expected = values_by_step(rs.Loader(plan, rank=1, world_size=2))
    assert [batch["noise"].tolist() for batch in rest] == [expected[step] for step in range(1, 6)]
    second.close()


@pytest.mark.slow
def test_an_actor_that_dies_changes_no_batch():
    loader, found = Piped(plan := pooled(), prefetch_factor=2), {}
    for batch in loader:
        found[loader.step.number] = batch["noise"].tolist()
        if loader.step.number == 1:
            os.kill(killed := int(batch["pid"][0]), signal.SIGKILL)
    loader.close()
    assert found == values_by_step(rs.Loader(plan))
    assert batch["pid"][0] != killed


class Slow:
    def __call__(self, row):
        time.sleep(0.1)
        return {"pid": os.getpid()}


@pytest.mark.slow
def test_a_pool_without_a_fixed_size_grows_while_the_loop_waits():
    pool = ActorPoolStrategy(min_size=1, max_size=2)
    loader, pids = Piped(rs.Plan(rs.from_ray(ray.data.range(10**4).map(Slow, compute=pool)), 1)), set()
    for batch in loader:
        if len(pids := pids | set(batch["pid"].tolist())) == 2:
            break
    loader.close()
    assert len(pids) == 2


@pytest.mark.slow
def test_a_limit_on_tasks_is_kept(tmp_path):
    def alone(batch):
        (tmp_path / "busy").touch(exist_ok=False)
        np.linalg.svd(np.ones((200, 200)))
        (tmp_path / "busy").unlink()
        return batch

    loader = Piped(rs.Plan(rs.from_ray(ray.data.range(20).map_batches(alone, compute=TaskPoolStrategy(size=1))), 2))
    assert sorted(number for batch in loader for number in batch["id"].tolist()) == list(range(20))
    loader.close()


def test_a_resource_that_no_node_has_is_an_error_and_not_a_hang():
    tpu = {"resources": {"TPU": 1}}
    dataset = ray.data.read_binary_files(__file__, ray_remote_args=tpu).map(noisy, **tpu)
    with pytest.raises(RuntimeError, match=r"no TPU free for Map\(noisy\)"):
        list(Piped(rs.Plan(rs.from_ray(dataset), 1), timeout=1, prefetch_factor=1))


def test_with_num_workers_the_cluster_is_not_used():
    dataset = ray.data.range(4).map(lambda row: {"parent": os.getppid()}, resources={"TPU": 1})
    (batch,) = Piped(rs.Plan(rs.from_ray(dataset), 4), num_workers=1)
    assert set(batch["parent"].tolist()) == {os.getpid()}

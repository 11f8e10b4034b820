"""Pipelines and indexes on a cluster whose nodes come late and go. The test plays the autoscaler."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import ray
import ray.data
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster
from ray.data import ActorPoolStrategy

import raysample as rs
from raysample.data import pipeline
from raysample.sources.index_store import build_index
from tests.data.lazy import Piped, noisy, values_by_step
from tests.train.trial import wait_for

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(900)]

STORE = 100 * 2**20


@pytest.fixture
def nodes(no_cluster, monkeypatch):
    """A head without CPUs, and nothing else yet."""
    monkeypatch.setattr(pipeline, "NODE_SECONDS", 300)
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 10}
    head = {"num_cpus": 0, "object_store_memory": STORE, "include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, shutdown_at_exit=False, head_node_args=head)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def add(nodes, cpus):
    return nodes.add_node(num_cpus=cpus, object_store_memory=STORE)


def demand(nodes):
    """How many waiting tasks and actors an autoscaler would find."""
    demands = get_cluster_status(nodes.address).resource_demands.ray_task_actor_demand
    return sum(each.count for shapes in demands for each in shapes.bundles_by_count)


def add_on_demand(nodes, cpus, delay=0):
    def scale_up():
        wait_for("a demand for resources", lambda: demand(nodes))
        time.sleep(delay)
        return add(nodes, cpus)

    return ThreadPoolExecutor(1).submit(scale_up)


def placed(row):
    return noisy(row) | {"node": ray.get_runtime_context().get_node_id()}


class Placed:
    def __call__(self, row):
        time.sleep(0.05)
        return placed(row)


def plan_of(function, rows=10**4, **arguments):
    return rs.Plan(rs.from_ray(ray.data.range(rows).map(function, **arguments)), 2)


def until_served_by(loader, count):
    """Yields the batches until so many nodes have made one."""
    seen = set()
    for batch in loader:
        yield batch
        if len(seen := seen | set(batch["node"])) == count:
            return
    raise AssertionError(f"only {len(seen)} nodes made batches")


@pytest.mark.parametrize("function", [placed, Placed])
def test_a_loader_waits_for_the_first_cpu_node_and_says_so(nodes, monkeypatch, function):
    monkeypatch.setattr(pipeline, "WARN_SECONDS", 1)
    loader, node = Piped(plan := plan_of(function, 8)), add_on_demand(nodes, 2, delay=5)
    with pytest.warns(UserWarning, match="waiting up to 300 s for a batch, and the cluster has no CPU free"):
        found = values_by_step(loader)
    loader.close()
    assert node.result()
    assert found == values_by_step(rs.Loader(plan))


def test_the_look_ahead_grows_with_the_cluster(nodes, monkeypatch, tmp_path):
    def noted(row):
        (tmp_path / str(row["id"])).touch()
        return row

    monkeypatch.setattr(pipeline, "_SIZE_SECONDS", 0)
    loader = Piped(rs.Plan(rs.InOrder(rs.from_ray(ray.data.range(100).map(noted, num_cpus=10))), 1))
    add_on_demand(nodes, 10)
    batches = iter(loader)
    assert [next(batches)["id"].item() for _ in range(2)] == [0, 1]
    wait_for("twenty batches in progress", (tmp_path / "20").exists)
    loader.close()


def test_light_work_leaves_nodes_idle(nodes):
    for _ in range(3):
        add(nodes, 4)
    loader = Piped(plan_of(placed), prefetch_factor=1)
    used = {node for batch in islice(loader, 30) for node in batch["node"]}
    loader.close()
    assert len(used) < 3


def test_a_pool_goes_on_without_a_node_that_never_comes_back(nodes):
    doomed, kept = add(nodes, 1), add(nodes, 1)
    plan = plan_of(Placed, compute=ActorPoolStrategy(size=2))
    loader, found = Piped(plan, prefetch_factor=4), {}
    for batch in until_served_by(loader, 2):
        found[loader.step.number] = batch["noise"].tolist()
    nodes.remove_node(doomed, allow_graceful=False)
    for batch in islice(loader, 40):
        found[loader.step.number] = batch["noise"].tolist()
    loader.close()
    assert set(batch["node"]) == {kept.node_id}
    same = rs.Loader(plan_of(noisy))
    assert found == dict(enumerate(batch["noise"].tolist() for batch in islice(same, len(found))))


def test_a_pool_that_has_lost_its_only_node_waits_for_another(nodes):
    doomed = add(nodes, 1)
    loader = Piped(plan_of(Placed, compute=ActorPoolStrategy(size=1)), prefetch_factor=4)
    next(batches := iter(loader))
    nodes.remove_node(doomed, allow_graceful=False)
    later = add_on_demand(nodes, 1, delay=20)
    *_, last = islice(batches, 20)
    loader.close()
    assert set(last["node"]) == {later.result().node_id}


def test_a_pool_that_may_grow_asks_for_a_node(nodes):
    add(nodes, 1)
    loader = Piped(plan_of(Placed, compute=ActorPoolStrategy(min_size=1, max_size=2)))
    next(iter(loader))
    later = add_on_demand(nodes, 2)
    *_, last = until_served_by(loader, 2)
    loader.close()
    assert set(last["node"]) == {later.result().node_id}


def test_a_closed_loader_asks_for_no_node(nodes):
    loader = Piped(plan_of(placed), timeout=1)
    with pytest.raises(RuntimeError, match="no CPU free"):
        next(iter(loader))
    wait_for("a demand for resources", lambda: demand(nodes))
    loader.close()
    wait_for("the end of the demand", lambda: not demand(nodes))


def test_the_driver_indexes_until_a_node_comes_and_no_task_runs_on_the_head(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    driver, head = os.getpid(), nodes.head_node.node_id

    def build(part):
        if os.getpid() != driver:
            (tmp_path / ray.get_runtime_context().get_node_id()).touch()
            (tmp_path / "helped").touch()
        else:
            wait_for("a node to help", (tmp_path / "helped").exists)
        return {"part": np.array([part]), "is_drivers": np.array([os.getpid() == driver])}

    add_on_demand(nodes, 1)
    index = build_index("places-1", range(50), build, keys=range(50))
    assert index["part"].tolist() == list(range(50))
    assert set(index["is_drivers"].tolist()) == {True, False}
    assert not (tmp_path / head).exists()


def test_half_a_free_cpu_on_each_of_two_nodes_is_not_waited_for(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        nodes.add_node(num_cpus=1, resources={"half": 1}, object_store_memory=STORE)
    holders = [ray.remote(num_cpus=0.5, resources={"half": 1})(type("Holder", (), {})).remote() for _ in range(2)]
    ray.get([holder.__ray_ready__.remote() for holder in holders])
    wait_for("half a CPU on each", lambda: ray.available_resources().get("CPU") == 1)
    index = build_index("halves-1", range(50), lambda part: {"by": np.array([os.getpid()])}, keys=range(50))
    assert set(index["by"].tolist()) == {os.getpid()}


def test_an_index_is_built_where_no_node_ever_comes(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    index = build_index("pids-1", range(50), lambda part: {"by": np.array([part, os.getpid()])}, keys=range(50))
    assert index["by"].reshape(-1, 2).tolist() == [[part, os.getpid()] for part in range(50)]
    wait_for("the end of the demand", lambda: not demand(nodes))

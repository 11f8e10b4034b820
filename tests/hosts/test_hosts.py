"""A job on three Ray nodes that share nothing but a network and an S3 server, while nodes are cut off and killed."""

import re
from collections import defaultdict

import pytest
import ray
import torch

from tests.hosts import job
from tests.hosts.cluster import Cluster
from tests.hosts.network import network

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(2400), pytest.mark.usefixtures("no_cluster")]


@pytest.fixture
def cluster_of_hosts(tmp_path):
    with network(tmp_path, ["store", "head", "one", "two"]) as hosts:
        yield Cluster(hosts)


def assert_no_outside_address_was_tried(cluster):
    tries = {host.name: host.unroutable() for host in cluster.hosts.values() if host.is_alive}
    assert not any(tries.values()), tries


def assert_undisturbed(cluster):
    """Every step of every group, the replay and the final weights are those of one process that reads local files."""
    result = cluster.result()
    assert_no_outside_address_was_tried(cluster)
    for host in cluster.hosts.values():
        host.kill()
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    expected, weights = job.undisturbed(cluster.hosts["store"].tmp / "data")
    joined = defaultdict(dict)
    for note in cluster.notes("step"):
        joined[note["group"], note["step"], note["size"]][note["rank"]] = note
    whole = {key: ranks for key, ranks in joined.items() if len(ranks) == key[2]}
    assert {step for _, step, _ in whole} == set(range(job.STEPS))
    for (_, step, size), ranks in whole.items():
        given = {key: [value for rank in range(size) for value in ranks[rank][key]] for key in expected[step]}
        assert given == expected[step], step
    assert result["rows"] == [step["rows"] for step in expected]
    torch.testing.assert_close(result["weights"], weights, rtol=0, atol=1e-9)
    evaluations = {(tuple(note["evaluated"]), note["total"]) for note in cluster.notes("evaluated")}
    assert evaluations == {(tuple(range(job.HELD_OUT)), sum(range(job.HELD_OUT)))}


def test_one_training_node_is_cut_off_and_comes_back_and_another_is_killed(cluster_of_hosts):
    cluster, one, two = cluster_of_hosts, cluster_of_hosts.hosts["one"], cluster_of_hosts.hosts["two"]
    raylets = {name: cluster.start_node(name, CPU=1, trainer=1) for name in ("head", "one", "two")}
    cluster.submit(workers=(1, 3), pauses=(25, 30, 50), failures=2)
    cluster.reach(25, 3)
    cluster.steer("two")

    one.cut_off()
    cluster.release(25, ["head", "two"])  # These now wait for it in gloo.
    cluster.reach(30, 2)

    # Its raylet would end the old worker as soon as it heard that it had been given up.
    one.run("sh", "-c", f"kill -STOP {raylets['one']}")
    one.connect()
    (one.tmp / "stale").touch()
    cluster.release(25, ["one"])
    (answer,) = cluster.wait_for("the old worker's change", lambda: cluster.notes("stale"))
    assert "a newer worker group has taken over" in answer["stale"]
    one.run("sh", "-c", f"kill -CONT {raylets['one']}")
    cluster.release(30)

    cluster.reach(50, 2)
    assert_no_outside_address_was_tried(cluster)
    two.kill()
    cluster.release(50)
    assert_undisturbed(cluster)
    assert cluster.groups() == [{"head", "one", "two"}, {"head", "two"}, {"head"}]
    for name in raylets:
        assert any(path.is_file() for path in (cluster.hosts[name].tmp / "cache").rglob("*"))
        assert list((cluster.hosts[name].tmp / "home/.cache/raysample/indexes").glob("eos-*.index"))


def test_training_goes_on_when_a_node_is_cut_off_while_it_makes_a_batch(cluster_of_hosts):
    cluster = cluster_of_hosts
    cluster.start_node("head", CPU=0, trainer=1)
    makers = [cluster.hosts[name] for name in ("one", "two")]
    for host in makers:
        cluster.start_node(host.name, CPU=1)
    cluster.submit(workers=1, pauses=(25,), failures=0)
    cluster.reach(25, 1)
    cluster.steer("two")

    for host in makers:
        (host.tmp / "home/hold").touch()
    cluster.release(25)
    busy = cluster.wait_for("a call", lambda: [host for host in makers if (host.tmp / "home/holding").exists()])
    busy[0].cut_off()
    for host in makers:
        (host.tmp / "home/hold").unlink()
    assert_undisturbed(cluster)
    assert cluster.groups() == [{"head"}]


def test_a_job_that_loses_its_storage_fails_and_the_next_goes_on(cluster_of_hosts):
    cluster, store = cluster_of_hosts, cluster_of_hosts.hosts["store"]
    cluster.start_node("head", CPU=1)
    cluster.start_node("one", CPU=0, trainer=1)
    cluster.submit(workers=1, pauses=(45,), failures=0)
    cluster.reach(45, 1)
    cluster.steer("one")

    store.cut_off()
    cluster.release(45)
    assert re.search("NETWORK_CONNECTION|storage may be down", cluster.failure())

    store.connect()
    cluster.submit(workers=1, pauses=(), failures=0)
    assert_undisturbed(cluster)
    assert [note["step"] for note in cluster.notes("step")].count(0) == 1

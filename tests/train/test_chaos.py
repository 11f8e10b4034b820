"""Faults that need a cluster of their own, or many minutes. Each test ends what it started, by process id."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import ray
import ray.data
import yaml

import raysample as rs
from tests.helpers import ROOT
from tests.train.processes import RAY, STORE, child, free_port
from tests.train.trial import Trial, plan_of, tables, wait_for

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(900), pytest.mark.usefixtures("no_cluster")]

ELASTIC = {"elastic_resize_monitor_interval_s": 2}


def test_growing_to_unequal_nodes_and_losing_the_node_that_held_the_datasets(nodes, tmp_path):
    first = nodes.add_node(num_cpus=2, object_store_memory=STORE)
    # Only this node has CPUs, so it computes and holds the blocks.
    plan = plan_of({name: ray.data.from_items(rows).map(lambda row: row) for name, rows in tables().items()})
    trial = Trial(tmp_path)

    def director():
        trial.reach(25, 2)
        trial.await_checkpoints(1)
        second = nodes.add_node(num_cpus=1, object_store_memory=STORE)
        places = [rank["node"] for rank in trial.reach(25, 3)]
        assert (places.count(first.node_id), places.count(second.node_id)) == (2, 1)
        trial.release(25)
        trial.reach(50, 3)
        trial.await_checkpoints(2)
        nodes.remove_node(first, allow_graceful=False)
        trial.release(50)

    result = trial.fit(plan, (1, 3), director=director, failures=2, scaling=ELASTIC, steps=70, pauses=(25, 50))
    assert trial.groups() == [(2, 0), (3, 20), (1, 40)]
    trial.assert_undisturbed(result.checkpoint.path, 70)


def test_a_preemption_notice_loses_no_step(nodes, tmp_path):
    doomed, _ = (nodes.add_node(num_cpus=1, object_store_memory=STORE) for _ in range(2))
    trial = Trial(tmp_path)

    def director():
        trial.reach(26, 2)
        notice = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test"]
        target = ["--address", nodes.address, "--node-id", doomed.node_id]
        subprocess.run([RAY, "drain-node", *target, *notice, "--deadline-remaining-seconds", "90"], check=True)
        trial.release(26)
        trial.reach(27, 2)
        trial.await_checkpoints(2)
        nodes.add_node(num_cpus=1, object_store_memory=STORE)
        nodes.remove_node(doomed, allow_graceful=False)
        trial.release(27)

    result = trial.fit(plan_of(), 2, director=director, failures=1, steps=50, pauses=(26, 27), notice=26)
    assert trial.groups() == [(2, 0), (2, 27)]
    trial.assert_undisturbed(result.checkpoint.path, 50)


def doomed_job(folder):
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=STORE)
    trial = Trial(folder)

    def director():
        trial.reach(25, 2)
        trial.await_checkpoints(1)
        assert rs.connect("trial").set_weights({"a": 1, "b": 0}, at=100) == 100
        os.kill(os.getpid(), signal.SIGKILL)

    trial.fit(plan_of(), 2, director=director, steps=120, pauses=(25,))


def test_a_killed_driver_goes_on_in_a_new_cluster_but_on_changed_data_only_if_asked(tmp_path):
    with child(sys.executable, "-c", f"from {__name__} import doomed_job; doomed_job({str(tmp_path)!r})") as driver:
        assert driver.wait(400) == -signal.SIGKILL
    ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=STORE)
    trial, changed = Trial(tmp_path), tables()
    changed["b"][0] = changed["b"][1]
    with pytest.raises(ray.train.TrainingFailedError, match=r"accept=\['b.fingerprint'\]"):
        trial.fit(plan_of(changed), 1, steps=120)

    result = trial.fit(plan_of(), 3, steps=120)
    assert trial.groups() == [(2, 0), (3, 20)]
    trial.assert_undisturbed(result.checkpoint.path, 120, [rs.Change(100, weights={"a": 1, "b": 0})])

    trial.fit(plan_of(changed), 1, steps=125, loader={"accept": "b.fingerprint"})
    assert trial.groups()[2:] == [(1, 120)]


def test_two_runs_leave_each_other_alone_and_a_replicas_ranks_share_a_shard(tmp_path):
    ray.init(address="local", num_cpus=4, object_store_memory=STORE)
    steered, replicated = Trial(tmp_path, "steered"), Trial(tmp_path, "replicated")

    def director():
        steered.reach(5, 1)
        replicated.reach(5, 2)
        assert rs.connect("steered").set_batch(7, at=70) == 70
        steered.kill_coordinator()
        assert rs.connect("replicated").status()["log"] == []
        steered.release(5)
        replicated.release(5)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(replicated.fit, plan_of(), 2, steps=80, pauses=(5,), replica=2)
        result = steered.fit(plan_of(), 1, director=director, steps=80, pauses=(5,))
    steered.assert_undisturbed(result.checkpoint.path, 80, [rs.Change(70, batch=7)])
    replicated.assert_undisturbed(other.result().checkpoint.path, 80, replica=2)


def test_the_chaos_job_finds_no_difference():
    with child(sys.executable, "jobs/chaos.py", stdout=subprocess.PIPE, text=True) as job:
        output = job.communicate(timeout=800)[0]
    print(output[-1000:])
    assert job.returncode == 0
    assert "identical global batches: 120 of 120" in output
    assert re.findall(r": started on (\d) worker", output) == ["2", "2", "3", "1", "1"]
    assert re.findall(r": killed \w+ (\w+)", output) == ["coordinator", "worker", "coordinator", "DataLoader"]


def test_a_submitted_job_grows_a_cluster_from_no_workers(tmp_path):
    provider = "ray.autoscaler._private.fake_multi_node.node_provider"
    head_id = pytest.importorskip(provider).FAKE_HEAD_NODE_ID
    port, dashboard = free_port(), f"http://127.0.0.1:{free_port()}"
    switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    worker = {"resources": {"CPU": 1, "object_store_memory": STORE}, "min_workers": 0, "max_workers": 2}
    cluster = {
        "cluster_name": "local",
        "max_workers": 2,
        "idle_timeout_minutes": 10,
        "upscaling_speed": 1.0,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "head_node_type": "ray.head.default",
        **{f"{name}_commands": [] for name in commands},
        "provider": {
            "type": "external",
            "module": f"{provider}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(switches, True),
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {**worker, "node_config": {}},
        },
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    (tmp_path / "text.txt").write_text("\n\n".join(f"{number} squared is {number**2}." for number in range(2000)))
    environment = os.environ | {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": head_id,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id,
    }
    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    options = [f"--port={port}", f"--dashboard-port={dashboard.rpartition(':')[2]}", f"--object-store-memory={STORE}"]
    options += ["--num-cpus=0", f"--autoscaling-config={tmp_path}/cluster.yaml", "--disable-usage-stats"]

    def is_up():
        with suppress(OSError), urllib.request.urlopen(f"{dashboard}/api/gcs_healthz", timeout=5):
            return True

    with child(RAY, "start", "--head", "--block", *options, env=environment):
        wait_for("the dashboard", is_up)
        job = [sys.executable, "train_lm.py", "--source", f"sums={tmp_path}/text.txt", "--storage", str(tmp_path)]
        job += ["--workers", "2", "--steps", "10", "--tokens", "512"]
        submit = [RAY, "job", "submit", "--address", dashboard, "--working-dir", "jobs", "--", *job]
        done = subprocess.run(submit, cwd=ROOT, capture_output=True, text=True, timeout=700, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "10 steps, held-out loss" in done.stdout
    attempt = json.loads((tmp_path / "train_lm/raysample/journal-train/0000000000.jsonl").read_text())
    assert attempt["size"] == 2

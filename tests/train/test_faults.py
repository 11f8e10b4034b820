"""Faults and steering on real Ray processes. Those that need a cluster of their own are in test_chaos.py."""

import os
import signal
import urllib.request
from pathlib import Path

import pytest
import ray

import raysample as rs
from tests.train.trial import Trial, plan_of, wait_for


def exported(name):
    """The samples of a metric on this machine's Ray node, as (tags, value)."""
    (node,) = ray.nodes()
    made = Path("~/.ray/auth_token").expanduser()  # By the suite's Ray, in the suite's home. Ray 2.58 needs none.
    token = made.read_text().strip() if made.exists() else ""
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request, timeout=60) as page:
        lines = [line for line in page.read().decode().splitlines() if line.startswith(f"ray_raysample_{name}{{")]
    return [(tags, float(value)) for tags, _, value in (line.rpartition(" ") for line in lines)]


def metric(name, *tags):
    wanted = ['run="trial"', 'dataset="train"', *tags]
    return next((value for found, value in exported(name) if all(tag in found for tag in wanted)), None)


@pytest.mark.timeout(900)
def test_a_steered_run_survives_its_workers_their_subprocesses_and_its_coordinator(cluster, tmp_path):
    trial, changes = Trial(tmp_path), []

    def director():
        trial.reach(5, 2)
        run = rs.connect("trial")
        with pytest.raises(ValueError, match="did you mean 'trial'"):
            rs.connect("trail", timeout=0.1)
        with pytest.raises(ValueError, match="a weight is given for 'c'"):
            run.set_weights({"a": 1, "c": 1})
        with pytest.raises(ValueError, match="has been leased already"):
            run.skip(range(6, 8))
        at = run.set_weights({"a": 9, "b": 2})
        assert at == run.status()["leased"] == 65
        assert (run.set_batch(11, at=70), run.skip(range(75, 78)), run.release(at=90)) == (70, 75, 90)
        changes.extend([rs.Change(at, weights={"a": 9, "b": 2}), rs.Change(70, batch=11), rs.Change(75, skip=3)])
        changes.append(rs.Change(90, weights={"a": 1, "b": 4}, batch=16))
        trial.kill_coordinator()  # Just after it has acknowledged.
        trial.release(5)

        trial.reach("vote", 1)
        trial.kill_coordinator()  # While rank 0 waits for rank 1 to change the weights too.
        trial.release("vote")

        ranks = trial.reach(68, 2)
        trial.await_checkpoints(3)
        os.kill(ranks[1]["pid"], signal.SIGKILL)  # Back to step 60, before the changes from outside.
        trial.release(68)

        ranks = trial.reach(85, 2)
        trial.await_checkpoints(4)
        os.kill(ranks[0]["children"][0], signal.SIGKILL)
        trial.release(85)

        trial.reach(119, 2)
        status = run.status()
        assert (status["key"], status["attempt"], status["world_size"], status["batch"]) == ("train", 3, 2, 16)
        assert set(status["ranks"]) == {0, 1}
        assert all(80 <= rank["step"] <= 119 for rank in status["ranks"].values())
        assert [(entry["by"], entry["at"]) for entry in status["log"]] == [
            *(("outside", step) for step in (65, 70, 75, 90)),
            ("loop", 15),
        ]
        assert rs.connect("trial", "val").status()["log"] == []
        replayed = rs.replay(plan_of(), tmp_path / "trial")
        drawn = sum(int((replayed.batch(step).source == 1).sum()) for step in range(status["step"]))
        assert status["sources"]["b"] == {"share": 0.8, "drawn": drawn, "passes": drawn / 89}
        wait_for("the step's metric", lambda: metric("step") == status["step"])
        wait_for("the source's metric", lambda: metric("source_draws", 'source="b"') == drawn)
        slowest = max(rank["seconds_waited"] for rank in status["ranks"].values())
        wait_for("the wait's metric", lambda: metric("data_wait_seconds", 'rank="slowest"') == pytest.approx(slowest))
        trial.release(119)

    result = trial.fit(
        plan_of(),
        2,
        director=director,
        failures=2,
        steps=120,
        pauses=(5, "vote", 68, 85, 119),
        loader={"num_workers": 1},
    )
    assert trial.groups() == [(2, 0), (2, 60), (2, 80)]
    trial.assert_undisturbed(result.checkpoint.path, 120, changes)

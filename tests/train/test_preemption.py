"""jobs/train_lm.py trains no step twice after a notice, in each of the ways that docs/faults.md says one comes."""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from jobs import spot_notice
from tests.train.processes import STORE, Job, child
from tests.train.trial import wait_for

SECONDS = 45


class Metadata(BaseHTTPRequestHandler):
    """Stands in for EC2's metadata service, with IMDSv2 required."""

    def do_PUT(self):
        asked = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(200 if asked else 400, "secret")

    def do_GET(self):
        if self.headers["X-aws-ec2-metadata-token"] != "secret":
            self.answer(401)
        elif self.path == "/latest/meta-data/spot/instance-action" and self.server.answers:
            self.answer(*self.server.answers.pop(0))
        else:
            self.answer(404)

    def answer(self, status, when=""):
        self.send_response(status)
        self.end_headers()
        notice = {"action": "terminate", "time": when}
        self.wfile.write((when if self.command == "PUT" else json.dumps(notice)).encode())


@contextmanager
def metadata(*answers):
    """Yields the address of a server that gives these answers in turn, each a status and a time."""
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.answers = list(answers)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_watcher_outlasts_errors_and_reads_the_time_as_utc(monkeypatch, capsys):
    monkeypatch.setattr(spot_notice, "POLL_SECONDS", 0)
    with metadata((404,), (503,), (200, "soon"), (200, "2027-01-02T03:04:05Z")) as endpoint:
        assert spot_notice.await_interruption(endpoint) == datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC).timestamp()
    assert capsys.readouterr().err.count("could not ask") == 2


def from_ec2(_):
    when = datetime.now(UTC) + timedelta(seconds=SECONDS + spot_notice.MARGIN_SECONDS)
    (node,) = (node["NodeID"] for node in ray.nodes() if "CPU" in node["Resources"])  # They all have one IP address.
    with metadata((200, f"{when:%Y-%m-%dT%H:%M:%SZ}")) as endpoint:
        variables = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        }
        with child(sys.executable, "jobs/spot_notice.py", f"--node-id={node}", env=os.environ | variables) as watcher:
            assert watcher.wait(120) == 0


def from_kubernetes(node):
    node.terminate()


def join(address):
    """What `ray start --address --block` does. That command refuses to run where Ray is kept to loopback."""
    Node(RayParams(gcs_address=address, num_cpus=1, object_store_memory=STORE), shutdown_at_exit=True)
    while True:
        time.sleep(1)


@pytest.mark.chaos
@pytest.mark.parametrize("give_notice", [from_ec2, from_kubernetes])
def test_no_step_is_trained_twice_and_no_failure_is_counted(no_cluster, nodes, tmp_path, give_notice):
    start = [sys.executable, "-c", f"from {__name__} import join; join({nodes.address!r})"]
    with (
        child(*start, env=os.environ | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(SECONDS)}) as doomed,
        Job.started(tmp_path, RAY_ADDRESS=nodes.address) as job,
    ):
        job.read("held-out loss")
        give_notice(doomed)
        saved = int(job.read(r"step +(\d+) +saved, because a node is being preempted")[1])
        nodes.add_node(num_cpus=1, object_store_memory=STORE)
        assert int(job.read(r"preempted.*training from step (\d+)")[1]) == saved > 1
        wait_for("the node to go", lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
    assert job.output().count("saved, because") == 1

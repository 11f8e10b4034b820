"""A Ray cluster and an S3 server on the hosts of a `network`, and what the job on it has done so far."""

import json
import secrets
import sys
import time
from collections import defaultdict

import torch

from tests.hosts import job
from tests.hosts.network import DEVICE
from tests.hosts.servers import PORT

PATIENCE = 540
"""Less than the limits of a last resort, such as Ray Train's 10 minutes for a silent worker and gloo's 30."""


class Cluster:
    """The hosts "store" and "head" have those roles. Ray's health checks are left as they come."""

    def __init__(self, hosts):
        self.hosts, self._driver = hosts, None
        self._variables = {  # Beside those that tests/conftest.py has set.
            "HOME": "/tmp/home",
            "TMPDIR": "/tmp",
            "RAY_TMPDIR": "/tmp",
            "RAYSAMPLE_CACHE_DIR": "/tmp/cache",
            "GLOO_SOCKET_IFNAME": DEVICE,
            "RAY_ADDRESS": f"{hosts['head'].address}:{PORT}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",  # A first restart waits this long for the lost node.
            "RAY_gcs_rpc_server_reconnect_timeout_s": "3600",  # Or a node that is cut off would end by itself.
            "RAY_grpc_client_keepalive_time_ms": "30000",  # Or a task on such a node is missed only after 6 minutes.
            "PYTHONUNBUFFERED": "1",
        }
        for host in hosts.values():
            (host.tmp / "home").mkdir()
            (host.tmp / "home/ray_bootstrap_config.yaml").write_text("{}")
        job.write_data(hosts["store"].tmp / "data")
        self._bucket = self._serve("store", "store")

    def start_node(self, name, **resources):
        """Returns the id of its raylet among that host's processes."""
        return self._serve(name, "node", self.hosts["head"].address, json.dumps(resources))

    def submit(self, **arguments):
        self._driver = self._call("head", "train", bucket=self._bucket, **arguments)

    def steer(self, name):
        self._finish(name, "steer", self._call(name, "steer"))

    def reach(self, step, size):
        """Wait until so many ranks of one group have paused before that step. Returns their hosts, in rank order."""

        def paused():
            groups = defaultdict(dict)
            for note in self.notes("pause"):
                if (note["pause"], note["size"]) == (step, size):
                    groups[note["group"]][note["rank"]] = note["host"]
            return next(
                ([ranks[rank] for rank in range(size)] for ranks in groups.values() if len(ranks) == size), None
            )

        return self.wait_for(f"{size} ranks to pause at step {step}", paused)

    def release(self, step, names=None):
        for name in names or self.hosts:
            (self.hosts[name].tmp / f"go-{step}").touch()

    def failure(self):
        """Wait for the job to fail. Returns what it has printed."""
        driver, self._driver = self._driver, None
        self.wait_for("the job to fail", lambda: driver.poll() is not None)
        assert driver.returncode
        return self._log("head", "train")

    def result(self):
        driver, self._driver = self._driver, None
        self._finish("head", "train", driver)
        return torch.load(self.hosts["head"].tmp / "result.pt")

    def notes(self, kind):
        """What the workers have noted under this key, oldest first."""
        files = [path for host in self.hosts.values() for path in host.tmp.glob("notes-*.jsonl")]
        notes = [json.loads(line) for path in files for line in path.read_text().split("\n")[:-1]]
        return sorted((note for note in notes if kind in note), key=lambda note: note["time"])

    def groups(self):
        """The hosts of each worker group that trained, oldest first."""
        groups = defaultdict(set)
        for note in self.notes("step"):
            groups[note["group"]].add(note["host"])
        return list(groups.values())

    def wait_for(self, what, condition):
        began = time.monotonic()
        while not (found := condition()):
            assert self._driver is None or self._driver.poll() is None, f"the job ended:\n{self._log('head', 'train')}"
            assert time.monotonic() - began < PATIENCE, f"waited {PATIENCE} s for {what}"
            time.sleep(0.5)
        print(f"waited {time.monotonic() - began:.0f} s for {what}")
        return found

    def _serve(self, name, server, *arguments):
        host = self.hosts[name]
        (ready := host.tmp / "ready.json").unlink(missing_ok=True)
        command = [sys.executable, "-m", "tests.hosts.servers", server, host.address, *arguments]
        process = host.start(server, *command, **self._variables)
        self.wait_for(f"the {server} on {name}", lambda: ready.exists() or process.poll() is not None)
        assert ready.exists(), self._log(name, server)
        return json.loads(ready.read_text())

    def _call(self, name, function, **arguments):
        code = f"from {job.__name__} import {function}; {function}(**{arguments!r})"
        return self.hosts[name].start(function, sys.executable, "-c", code, **self._variables)

    def _finish(self, name, function, process):
        self.wait_for(f"{function} to end on {name}", lambda: process.poll() is not None)
        assert process.returncode == 0, self._log(name, function)

    def _log(self, name, log):
        lines = (self.hosts[name].tmp / f"{log}.log").read_text().splitlines()
        return "\n".join([line for line in lines if "PlacementGroupCleaner" not in line][-80:])

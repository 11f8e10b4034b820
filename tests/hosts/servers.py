"""What the hosts run before there is a job: `python -m tests.hosts.servers store|node ARGUMENTS`."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

PORT = 6379


def store(address):
    """An S3 server, with a bucket that holds this host's /tmp/data."""
    from tests.sources.s3 import new_bucket

    bucket = new_bucket(address)
    bucket.upload("/tmp/data")
    return asdict(bucket)


def node(address, head, resources):
    """A Ray node, started as `ray.cluster_utils` starts one. Returns the process id of its raylet.

    `ray start --address` needs RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, which the suite turns off: with it Ray looks for a
    route to a public DNS server, even when it is given its address.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    role = (
        {"gcs_server_port": PORT, "include_dashboard": False} if address == head else {"gcs_address": f"{head}:{PORT}"}
    )
    resources = json.loads(resources)
    sizes = {"num_cpus": resources.pop("CPU"), "num_gpus": 0, "object_store_memory": 150_000_000}
    parameters = RayParams(node_ip_address=address, resources=resources, **role, **sizes)
    started = Node(parameters, head=address == head, shutdown_at_exit=False, spawn_reaper=False)
    return started.all_processes["raylet"][0].process.pid


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    Path("/tmp/starting").write_text(json.dumps({"store": store, "node": node}[name](*arguments)))
    Path("/tmp/starting").rename("/tmp/ready.json")
    signal.pause()

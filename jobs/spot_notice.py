"""Tell Ray when EC2 is about to take this spot instance back. Ray does not find that out by itself.

    python jobs/spot_notice.py &

`cluster.yaml` starts it on each worker node, after `ray start`. It waits for EC2's notice, drains the node and exits.
`ray.train.get_preemption_info()` then returns the notice to the workers. Any arguments go to `ray drain-node`.
"""

import json
import os
import subprocess
import sys
import time
from datetime import datetime
from http import HTTPStatus
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

POLL_SECONDS = 5  # As AWS advises.
MARGIN_SECONDS = 15  # Ray restarts the workers at the deadline. If the node went first, that could count as a crash.


def interruption_time(endpoint: str) -> float | None:
    """When EC2 will stop this instance, in seconds since the epoch, if it has said so."""
    ask = build_opener(ProxyHandler({})).open
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    with ask(Request(f"{endpoint}/latest/api/token", headers=lifetime, method="PUT"), timeout=2) as answer:
        token = {"X-aws-ec2-metadata-token": answer.read().decode()}
    try:
        with ask(Request(f"{endpoint}/latest/meta-data/spot/instance-action", headers=token), timeout=2) as answer:
            return datetime.fromisoformat(json.load(answer)["time"]).timestamp()
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            return None
        raise


def await_interruption(endpoint: str) -> float:
    while True:
        try:
            if when := interruption_time(endpoint):
                return when
        except Exception as error:  # Whatever went wrong, a notice may yet come.
            print(f"could not ask {endpoint} for a spot notice: {error!r}", file=sys.stderr, flush=True)
        time.sleep(POLL_SECONDS)


def main() -> int:
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
    seconds = max(0, int(await_interruption(endpoint) - time.time()) - MARGIN_SECONDS)
    print(f"EC2 is taking this instance back: draining it within {seconds} s", flush=True)
    drain = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", f"--deadline-remaining-seconds={seconds}"]
    reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=EC2 spot interruption"]
    return subprocess.call([*drain, *reason, *sys.argv[1:]], env={"RAY_ADDRESS": "auto", **os.environ})


if __name__ == "__main__":
    sys.exit(main())

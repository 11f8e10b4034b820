"""Joins a Ray cluster that is already running, or says at once why it cannot.

Left to itself, `ray.init` starts a cluster for some addresses, and retries others for many minutes.
"""

import os
import socket
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray

from raysample import _ray_internals
from raysample.storage.location import public

_CONNECT_SECONDS = 5
_DASHBOARD_PORT = 8265
_HEAD_PORT = 6379
_IF_ENDED = "\nFor a run that has ended, use `raysample inspect` on its folder"
_ANY = ("", "auto", "local")
"""Each stands for this machine's cluster. To Ray, "local" means a new one, in which there would be no run."""


@dataclass(frozen=True)
class Caller:
    """Who wants to join, in the words that an error advises them with."""

    command: str
    """What they would submit as a job."""
    setting: str
    """Where they give an address."""


def join(address: str | None, caller: Caller, **options: Any) -> None:
    """Call `ray.init(address, **options)`, or raise a ConnectionError that says what to do."""
    address = _resolved(address, caller)
    try:
        socket.create_connection(_host_and_port(address, caller), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(
            f"nothing answers at {public(address)} ({error}): check the address, and that the cluster is up"
        ) from None
    try:
        ray.init(address, **options)
    except ray.exceptions.AuthenticationError:
        raise ConnectionError(
            f"the Ray cluster at {public(address)} and this process do not share an authentication token. Put what "
            "`ray get-auth-token` prints on the head node into ~/.ray/auth_token or RAY_AUTH_TOKEN, and set "
            "RAY_AUTH_MODE as it is there: token, or disabled"
        ) from None
    except (ConnectionError, ray.exceptions.RayError) as error:
        cause = str(error).strip().rpartition("\n")[2]  # Ray Client passes on its server's traceback.
        raise ConnectionError(
            f"could not join the Ray cluster at {public(address)} ({cause}): check that it is up, and that this "
            "process has its authentication token and its version of Ray"
        ) from error


def _resolved(address: str | None, caller: Caller) -> str:
    """An address that `ray.init` takes as it is, whatever RAY_ADDRESS says."""
    local = _ray_internals.local_clusters()
    here = " or ".join(local)
    if address is None or address in _ANY:
        if (last := _ray_internals.last_started_cluster()) in local:  # As Ray chooses.
            return last
        if len(local) > 1:
            raise ConnectionError(f"this machine is in several Ray clusters: set {caller.setting} to {here}")
        if not local:
            raise ConnectionError(_submit("no Ray cluster is running on this machine", caller) + _IF_ENDED)
        return here
    if address.startswith(("http://", "https://")) or (port := _host_and_port(address, caller)[1]) == _DASHBOARD_PORT:
        advice = _submit(f"{public(address)} is a dashboard's address, which only takes jobs", caller, address)
    elif address.startswith("ray://"):
        if port != _HEAD_PORT:
            return address
        advice = f"ray:// needs the port of the Ray Client server, by default 10001, and {port} is the head's own"
    elif any(each.endswith(f":{port}") for each in local):  # The head may go by another name here.
        return address
    else:
        advice = _submit(f"this machine is no node of a Ray cluster at {public(address)}", caller)
    raise ConnectionError(advice + f"\nFor the cluster on this machine, set {caller.setting} to {here}" * bool(local))


def _submit(problem: str, caller: Caller, dashboard: str | None = None) -> str:
    dashboard = dashboard or os.environ.get("RAY_API_SERVER_ADDRESS") or f"127.0.0.1:{_DASHBOARD_PORT}"
    if not dashboard.startswith(("http://", "https://")):
        dashboard = f"http://{dashboard.removeprefix('ray://')}"
    return (
        f"{problem}. Run this on a node of the run's cluster, or send it there as a job:\n"
        f"  ray job submit --address {public(dashboard)} -- {caller.command}"
    )


def _host_and_port(address: str, caller: Caller) -> tuple[str, int]:
    is_client = address.startswith("ray://")
    try:
        parts = urlsplit(address if is_client else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or parts.path.strip("/"):
        raise ValueError(f"{caller.setting} takes HOST:PORT, ray://HOST:PORT or auto, not {public(address)!r}")
    return host, port

"""Starts Ray for a program that is to run both by itself and under `ray job submit`."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

from raysample import _ray_internals

_SETTINGS = ".ray"  # Ray refuses a link in its place.
_TOKEN = ".ray/auth_token"


def start_ray(cpus: int | None = None) -> None:
    """Join the cluster in `RAY_ADDRESS`, which `ray job submit` sets. Without one, start a private one.

    That one is on loopback, reports no usage and contacts nothing. It has at least `cpus` logical CPUs: Ray Data
    waits for ever if the training workers hold them all.
    """
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        ray.init()
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    _ray_internals.keep_to_loopback()
    with _home_with_cluster_config():
        ray.init(address="local", num_cpus=max(cpus or 0, os.cpu_count() or 1))


@contextmanager
def _home_with_cluster_config() -> Iterator[None]:
    """Make HOME a folder of links to all that is in it, with the file that keeps Ray from asking who hosts it."""
    home, twin = Path.home(), Path(tempfile.mkdtemp(prefix="raysample-home-"))
    atexit.register(shutil.rmtree, twin, ignore_errors=True)
    (twin / _ray_internals.CLUSTER_CONFIG).write_text("{}")
    if (home / _SETTINGS).is_dir():
        shutil.copytree(home / _SETTINGS, twin / _SETTINGS)
    for entry in home.glob("*"):
        if not (twin / entry.name).exists():
            (twin / entry.name).symlink_to(entry)
    os.environ["HOME"] = str(twin)
    try:
        yield
    finally:
        os.environ["HOME"] = str(home)
    # Ray's first start makes a token, which other terminals need in order to reach this cluster.
    if not (home / _TOKEN).exists():
        with suppress(OSError):
            (home / _SETTINGS).mkdir(mode=0o700, exist_ok=True)
            shutil.copy(twin / _TOKEN, home / _TOKEN)

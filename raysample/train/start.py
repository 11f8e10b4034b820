"""Starts Ray for a program that is to run both by itself and under `ray job submit`."""

import atexit
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

import ray

from raysample import _ray_internals

_SETTINGS = ".ray"  # Ray refuses a link in its place.
_TOKEN = ".ray/auth_token"


def start_ray(cpus: int | None = None) -> None:
    """Join the cluster in `RAY_ADDRESS`, which `ray job submit` sets. Without one, start a private one.

    That one is on loopback, reports no usage and contacts nothing. It has at least `cpus` logical CPUs: Ray Data
    waits for ever if the training workers hold them all.

    From then on, `ray job stop` and a Ctrl-C that the program does not catch end it without a traceback.
    """
    if ray.is_initialized():
        return
    _hide_traceback_of_interrupt()
    if os.environ.get("RAY_ADDRESS", "local") == "local":
        _start_private_cluster(max(cpus or 0, os.cpu_count() or 1))
    else:
        ray.init()
    if threading.current_thread() is threading.main_thread():
        # Ray's C++ code has put a crash handler before this one, which prints a native stack and aborts after 3 s.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _start_private_cluster(cpus: int) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    _ray_internals.keep_to_loopback()
    with _home_with_cluster_config():
        # Ray's own handler again, so that it runs before that home goes: a worker that starts without it crashes.
        atexit.register(ray.shutdown, _exiting_interpreter=True)
        ray.init(address="local", num_cpus=cpus)


def _hide_traceback_of_interrupt() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            print("interrupted", file=sys.stderr)
        else:
            show(kind, error, traceback)

    sys.excepthook = hook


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

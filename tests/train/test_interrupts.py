"""A job that started its own Ray ends without a traceback, and takes that Ray with it."""

import os
import signal

import psutil
import pytest

from tests.train.processes import STACK, Job
from tests.train.trial import wait_for


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("after", "number"),
    [("Started a local Ray", signal.SIGINT), ("held-out loss", signal.SIGINT), ("held-out loss", signal.SIGTERM)],
)
def test_a_signal_ends_it_cleanly(no_cluster, tmp_path, after, number):
    with Job.started(tmp_path) as job:
        job.read(after)
        family = psutil.Process(job.process.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(job.process.pid, number)  # A terminal signals the group.
        assert job.process.wait(120) not in (0, -signal.SIGABRT)
        wait_for("Ray's processes to end", lambda: not any(map(is_running, family)), 60)
    assert not STACK.search(job.output()), job.output()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""For tests that start Ray's commands and whole jobs as processes of their own."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.helpers import ROOT
from tests.train.trial import wait_for

RAY = str(Path(sys.executable).with_name("ray"))
STORE = 150_000_000
STACK = re.compile(r"Traceback|StackTrace|\*\*\* SIG")
"""The first line of Python's traceback, and of the two that Ray's C++ code prints."""


@contextmanager
def child(*command, **arguments):
    """A process group, which is ended however the test ends."""
    process = subprocess.Popen(command, start_new_session=True, cwd=ROOT, **arguments)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Job:
    """jobs/train_lm.py on one worker, with no end and no checkpoint but the first."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    @classmethod
    @contextmanager
    def started(cls, folder, **variables):
        (folder / "text.txt").write_text("\n\n".join(f"{number} squared is {number**2}." for number in range(2000)))
        options = [f"--source=sums={folder}/text.txt", f"--storage={folder}", "--workers=1", "--max-failures=0"]
        options += ["--steps=1000000", "--checkpoint-every=1000000", "--tokens=512"]
        with open(folder / "job.log", "w") as log:
            streams = {"stdout": log, "stderr": log, "env": os.environ | variables}
            with child(sys.executable, "-u", "jobs/train_lm.py", *options, **streams) as process:
                yield cls(process, folder / "job.log")

    def output(self):
        return self._log.read_text()

    def read(self, pattern):
        """Wait until it has printed this. Returns the match."""

        def printed():
            assert self.process.poll() is None, self.output()
            return re.search(pattern, self.output(), re.DOTALL)

        return wait_for(f"the job to print {pattern!r}", printed)

"""The laptop recipe of docs/clusters.md, command for command, on a host of its own because its ports are fixed."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.hosts.network import network
from tests.train.processes import STACK
from tests.train.trial import wait_for

PAGE = (ROOT / "docs/clusters.md").read_text()
START, SUBMIT, STEER, STOP, _ = re.findall(r"^```bash\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


class Terminal:
    """A shell that runs these lines as a foreground job, with the user's environment active."""

    def __init__(self, host, name, lines):
        self._host, self._name = host, name
        variables = {"HOME": "/tmp/home", "TMPDIR": "/tmp", "RAY_TMPDIR": "/tmp", "RAYSAMPLE_CACHE_DIR": "/tmp/cache"}
        variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        script = f"echo $$ > /tmp/{name}.pid; cd; {lines}"
        self._process = host.start(name, "env", "--default-signal=INT", "setsid", "bash", "-ec", script, **variables)

    def output(self):
        return (self._host.tmp / f"{self._name}.log").read_text()

    def read(self, pattern):
        wait_for(pattern, lambda: re.search(pattern, self.output()) or self._process.poll() is not None)
        assert re.search(pattern, self.output()), self.output()

    def finish(self):
        assert self._process.wait(120) == 0, self.output()
        return self.output()

    def press_ctrl_c(self):
        self._host.run("bash", "-c", f"kill -INT -- -$(cat /tmp/{self._name}.pid)")
        self._process.wait(120)


def processes(host):
    listing = host.run(
        "sh", "-c", r"for p in /proc/[0-9]*; do [ $p = /proc/$$ ] || tr '\0' ' ' < $p/cmdline; echo; done"
    )
    return [line for line in listing.splitlines() if line.strip() and "sleep" not in line]


@pytest.fixture
def laptop(tmp_path):
    with network(tmp_path, ["laptop"]) as hosts:
        (hosts["laptop"].tmp / "home").mkdir()
        (hosts["laptop"].tmp / "home/ray_bootstrap_config.yaml").write_text("{}")
        yield hosts["laptop"]


@pytest.mark.slow
def test_a_job_is_submitted_steered_and_stopped_and_leaves_nothing_running(laptop):
    head = Terminal(laptop, "start", START)
    head.read("block forever")
    log = Terminal(laptop, "submit", SUBMIT)
    log.read(r"step +1 +held-out loss")
    log.press_ctrl_c()

    steered = Terminal(laptop, "steer", STEER).finish()
    assert re.search(r"train_lm.*code.*help", steered, re.DOTALL), steered
    journal = "".join(path.read_text() for path in laptop.tmp.glob("home/ray_results/train_lm/raysample/*train/*"))
    assert journal.count('"by": "outside"') == 1, journal

    assert any("RayTrainWorker" in line for line in processes(laptop))
    Terminal(laptop, "stop", STOP).finish()
    of_the_job = re.compile(r"ray::(?!IDLE|\w*Agent|_StatsActor|\w*AutoscalingCoordinator)|raysample train")
    wait_for("the job's processes to end", lambda: not any(map(of_the_job.match, processes(laptop))), 60)
    after = Terminal(laptop, "after", "ray job logs --address http://127.0.0.1:8265 demo; ray status").finish()
    assert "0.0/4.0 CPU" in after

    head.press_ctrl_c()
    wait_for("the cluster's processes to end", lambda: not processes(laptop), 60)
    for output in (head.output(), log.output(), steered, after):
        assert not STACK.search(output), output

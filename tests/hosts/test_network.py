"""The hosts are as far apart as test_hosts.py takes them to be."""

import subprocess
import sys

import psutil
import pytest

from tests.helpers import ROOT
from tests.hosts.network import network, require_namespaces

pytestmark = pytest.mark.chaos

KNOCK = "import socket; socket.create_connection(('two', 9), timeout=2)"
"""Nothing listens there, so a host that is in reach refuses it."""


@pytest.fixture
def hosts(tmp_path):
    with network(tmp_path, ["one", "two"]) as made:
        yield made.values()


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_hosts_share_no_temporary_files(hosts, folder):
    one, two = hosts
    one.run("touch", f"{folder}/mine")
    assert "mine" in one.run("ls", folder)
    assert "mine" not in two.run("ls", folder)


def test_the_only_route_is_to_the_other_hosts(hosts):
    for host in hosts:
        assert [route.split()[0] for route in host.run("ip", "route").splitlines()] == ["10.77.0.0/24"]


def test_a_host_that_is_cut_off_is_silent_until_it_is_connected(hosts):
    one, two = hosts
    two.cut_off()
    with pytest.raises(RuntimeError, match="TimeoutError"):
        one.run(sys.executable, "-c", KNOCK)
    two.connect()
    with pytest.raises(RuntimeError, match="ConnectionRefusedError"):
        one.run(sys.executable, "-c", KNOCK)


def test_nothing_outlives_a_test_that_is_killed(tmp_path):
    require_namespaces()
    code = f"""
from tests.hosts.network import network
with network({str(tmp_path)!r}, ["one"]) as hosts:
    hosts["one"].start("sleep", "sleep", "600")
    hosts["one"].run("sh", "-c", "setsid sleep 600 > /dev/null 2>&1 &")
    print(flush=True)
    input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as test:
        test.stdout.readline()
        started = psutil.Process(test.pid).children(recursive=True)
        test.kill()
    assert len(started) > 4
    assert [each for each in psutil.wait_procs(started, timeout=20)[1] if each.status() != psutil.STATUS_ZOMBIE] == []

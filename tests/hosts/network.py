"""Several hosts on one machine, made of Linux namespaces. It needs no privileges where user namespaces are allowed.

Each host has its own address, processes, /tmp and /dev/shm. They share a bridge with no route out, which is in a
namespace too. The namespaces have no names and are held by children of this process, so they end when it does.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.helpers import ROOT

DEVICE = "eth0"

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_ENDS_WITH_US = ["setpriv", "--pdeathsig", "KILL"]
_SWITCH = ["unshare", "--map-root-user", "--net"]
_HOST = ["unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
_IDLE = ["sh", "-c", "echo ready; sleep infinity & wait"]  # As a host's first process, the shell also reaps orphans.


def require_namespaces():
    devices = "ip link add name bridge0 type bridge && ip link add type veth && nsenter --version"
    try:
        _run(*_ENDS_WITH_US, *_SWITCH, *_HOST, "sh", "-c", f"mount -t tmpfs shm /dev/shm && {devices}")
    except (FileNotFoundError, RuntimeError) as error:
        pytest.skip(f"several hosts need Linux namespaces, util-linux and iproute2: {error}")


@contextmanager
def network(folder, names):
    """Yields a `Host` for each name. Their /tmp folders are in `folder`."""
    require_namespaces()
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
    with ExitStack() as stack:
        holder = _hold(stack, *_SWITCH, *_ENDS_WITH_US, "sh", "-c", "echo ready; exec sleep infinity")
        switch = ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", "--net"]
        _run(*switch, "ip", "link", "add", "name", "bridge0", "up", "type", "bridge")
        yield {name: Host(stack, switch, name, addresses, Path(folder, name)) for name in names}


class Host:
    def __init__(self, stack, switch, name, addresses, tmp):
        self.name, self.address, self.tmp = name, addresses[name], tmp
        """`tmp` is where the test finds this host's /tmp."""
        self._stack, self._switch, self._port = stack, switch, f"to-{name}"
        self._holder = _hold(stack, *switch, *_ENDS_WITH_US, *_HOST, *_IDLE)
        self._enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--preserve-credentials", "--net", "--uts"]
        self._enter += ["--mount", f"--pid=/proc/{self._holder.pid}/ns/pid_for_children"]
        self._mount(addresses)
        self._wire(addresses)

    @property
    def is_alive(self):
        return self._holder.poll() is None

    def run(self, *command):
        return _run(*self._enter, *command)

    def start(self, log, *command, **variables):
        """A process in the project's folder. What it prints goes to the host's /tmp/`log`.log."""
        with open(self.tmp / f"{log}.log", "a") as stream:
            arguments = {"stdout": stream, "stderr": stream, "env": os.environ | {"PATH": _PATH} | variables}
            process = subprocess.Popen([*self._enter, "env", f"--chdir={ROOT}", *command], **arguments)
        self._stack.callback(process.wait)
        self._stack.callback(self.kill)
        return process

    def cut_off(self):
        """Drop all packets to and from it. Its link stays up, so no process hears of it."""
        _run(*self._switch, "ip", "link", "set", self._port, "nomaster")

    def connect(self):
        _run(*self._switch, "ip", "link", "set", self._port, "master", "bridge0", "up")

    def kill(self):
        """End all its processes at once."""
        self._holder.kill()
        self._holder.wait()

    def unroutable(self):
        """How often one of its processes has tried an address outside the network."""
        names, values = self.run("grep", "^Ip:", "/proc/net/snmp").splitlines()
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def _mount(self, addresses):
        self.tmp.mkdir(parents=True)
        known = {"localhost": "127.0.0.1", **addresses}
        hosts = "".join(f"{address} {name}\n::ffff:{address} {name}\n" for name, address in known.items())
        for name, text in {"hosts": hosts, "resolv.conf": "nameserver 127.0.0.1\n"}.items():
            (self.tmp / name).write_text(text)
            self.run("mount", "--bind", self.tmp / name, f"/etc/{name}")
        programs = ROOT, sys.prefix, sys.base_prefix, os.path.dirname(os.environ.get("RAYSAMPLE_TEST_MINIO", ""))
        for folder in sorted(set(map(Path, programs))):
            if Path("/tmp") in folder.parents:  # It would be hidden.
                (place := self.tmp / folder.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                self.run("mount", "--rbind", folder, place)
        self.run("mount", "--rbind", self.tmp, "/tmp")
        self.run("mount", "-t", "tmpfs", "shm", "/dev/shm")

    def _wire(self, addresses):
        peer = ["name", DEVICE, "address", _mac(self.address), "netns", str(self._holder.pid)]
        _run(*self._switch, "ip", "link", "add", self._port, "type", "veth", "peer", *peer)
        self.run("sh", "-c", f"echo {self.name} > /proc/sys/kernel/hostname")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", DEVICE)
        for device in ("lo", DEVICE):
            self.run("ip", "link", "set", device, "up")
        # With ARP, the others would soon be told that a host is unreachable. Across a router they get only silence.
        for address in set(addresses.values()) - {self.address}:
            self.run("ip", "neighbour", "add", address, "lladdr", _mac(address), "dev", DEVICE)
        self.connect()


def _mac(address):
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


def _hold(stack, *command):
    """A process that keeps namespaces open. It says when it has made them."""
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env={"PATH": _PATH}))
    stack.callback(process.kill)
    assert process.stdout.readline() == b"ready\n"
    return process


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": _PATH}, timeout=60, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    return done.stdout

"""A local S3 server: the MinIO that $RAYSAMPLE_TEST_MINIO names, as `make test-s3` does, or else moto."""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from urllib.request import urlopen

import pytest
from pyarrow import fs

USER, PASSWORD, REGION = "tester", "not-a-secret", "us-east-1"


@dataclass(frozen=True)
class Bucket:
    name: str
    port: int
    host: str = "127.0.0.1"

    @property
    def options(self):
        """What leads a URI to this server."""
        return f"?endpoint_override={self.host}:{self.port}&scheme=http&region={REGION}"

    @cached_property
    def filesystem(self):
        return self.client()

    def client(self, **options):
        place = {"endpoint_override": f"{self.host}:{self.port}", "scheme": "http", "region": REGION}
        return fs.S3FileSystem(access_key=USER, secret_key=PASSWORD, allow_bucket_creation=True, **place, **options)

    def uri(self, path=""):
        """With the keys in it, so that it also works in the processes of a Ray that is already running."""
        return f"s3://{USER}:{PASSWORD}@{self.name}/{path}{self.options}"

    def write(self, path, content):
        with self.filesystem.open_output_stream(f"{self.name}/{path}", compression=None) as stream:
            stream.write(content)

    def upload(self, folder, path="data"):
        """Copy a local folder here. Returns the URI of the copy."""
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            self.write(f"{path}/{file.relative_to(folder)}", file.read_bytes())
        return self.uri(path)


@pytest.fixture
def bucket():
    return new_bucket()


def new_bucket(host="127.0.0.1"):
    made = Bucket(uuid.uuid4().hex, server_port(host), host)
    made.filesystem.create_dir(made.name)
    return made


@contextmanager
def local_s3(monkeypatch):
    """For URIs that hold no keys. Yields a file system, and the options that lead a URI to it."""
    for name, value in {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD, "DEFAULT_REGION": REGION}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = Bucket("", server_port("127.0.0.1"))
    yield server.filesystem, server.options


@cache
def server_port(host):
    """The server starts on first use. It and its buckets last as long as this process."""
    stack, program = ExitStack(), os.environ.get("RAYSAMPLE_TEST_MINIO")
    atexit.register(lambda owner=os.getpid(): os.getpid() == owner and stack.close())  # noqa: B008
    return stack.enter_context(_minio(program, host) if program else _moto(host))


@contextmanager
def _moto(host):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(host, 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@contextmanager
def _minio(program, host):
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "UPDATE": "off", "BROWSER": "off"}
    folder = tempfile.mkdtemp()  # A TemporaryDirectory's own exit hook could run while the server still writes.
    environment = {"HOME": folder, "PATH": os.defpath} | {f"MINIO_{name}": text for name, text in settings.items()}
    command = [program, "server", "--quiet", "--address", f"{host}:{port}", f"{folder}/data"]
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    try:
        _wait_until_ready(server, host, port)
        yield port
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


def _wait_until_ready(server, host, port):
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urlopen(f"http://{host}:{port}/minio/health/cluster", timeout=5):
            return
        time.sleep(0.05)
    raise RuntimeError(f"MinIO did not start on port {port}")

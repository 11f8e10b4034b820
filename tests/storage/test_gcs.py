"""pyarrow's own client of Google Cloud Storage, against an imitation of the service."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from raysample.storage import retry
from tests.storage.helpers import list_files


@dataclass(frozen=True)
class Gcs:
    folder: Path
    server: subprocess.Popen
    port: int

    @property
    def uri(self):
        # Without a limit, a read ahead that outlives the server would be tried for 15 minutes.
        return f"gs://anonymous@bucket/data?scheme=http&endpoint_override=127.0.0.1:{self.port}&retry_limit_seconds=1"

    def write(self, objects, created=1000.25):
        for name, content in objects.items():
            (self.folder / "data" / name).write_bytes(content)
            os.utime(self.folder / "data" / name, (created, created))
        self.update_metadata(created)

    def update_metadata(self, time):
        """As a new storage class or access list does."""
        os.utime(self.folder, (time, time))

    def downloads(self):
        """Ends the server."""
        self.server.kill()
        return self.server.stdout.read().split()


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSAMPLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(retry, "PAUSES", (0,) * 5)
    (tmp_path / "bucket/data").mkdir(parents=True)
    command = [sys.executable, "-P", Path(__file__).with_name("gcs.py")]
    with subprocess.Popen(command, cwd=tmp_path / "bucket", stdout=subprocess.PIPE, text=True) as server:
        yield Gcs(tmp_path / "bucket", server, int(server.stdout.readline()))
        server.kill()


def test_objects_whose_metadata_was_updated_are_read(format, gcs):
    gcs.write(format.files())
    gcs.update_metadata(2000)
    format.assert_epoch(format.open(gcs.uri))


def test_new_metadata_during_a_run_is_no_change(gcs):
    gcs.write({"a": b"abcdef"})
    files = list_files(gcs.uri)
    assert files.read(0, 0, 2) == b"ab"
    gcs.update_metadata(2000)
    assert files.read(0, 2, 2) == b"cd"


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("size", [2, 6])
def test_an_object_rewritten_within_a_second_is_named(gcs, was_read, size):
    gcs.write({"a": b"abcdef"})
    files = list_files(gcs.uri)
    if was_read:
        files.read(0, 0, size)
    gcs.write({"a": b"ABCDEF"}, created=1000.5)
    with pytest.raises(ValueError, match="data/a' has changed"):
        files.read(0, 0, size)


def test_a_vanished_object_is_named(gcs):
    gcs.write({"a": b"abcdef"})
    files = list_files(gcs.uri)
    files.read(0, 0, 2)
    (gcs.folder / "data/a").unlink()
    with pytest.raises(ValueError, match="data/a' is missing"):
        files.read(0, 0, 2)


def test_a_check_for_changes_downloads_nothing(gcs):
    gcs.write({"a": b"abcdef"})
    files = list_files(gcs.uri)
    for _ in range(3):
        files.check(0)
    assert gcs.downloads() == []


def test_an_object_that_is_read_whole_is_downloaded_once(gcs):
    gcs.write({"a.gz": b"abcdef"})
    assert list_files(gcs.uri).read(0, 0, 6) == b"abcdef"
    assert gcs.downloads() == ["whole"]


def test_objects_that_were_read_do_not_each_keep_a_connection(gcs):
    gcs.write({str(number): bytes(2**20) for number in range(12)})
    files = list_files(gcs.uri)
    assert [files.read(file, 5, 2) for file in range(12)] == [bytes(2)] * 12
    assert sum(each.raddr[1:] == (gcs.port,) for each in psutil.Process().net_connections()) < 12

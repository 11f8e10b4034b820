"""What a loader cannot be made to show: the stored format, the order of eviction, and waits."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raysample.storage import cache_folder, disk_cache
from raysample.storage.disk_cache import DiskCache, read_file

SAMPLE = Path(__file__).parent / "samples" / "cache-v1"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / f"raysample-cache-{os.getuid()}").mkdir(0o700)
    return folder


def put(cache, key, content=bytes(4000)):
    assert cache.get(key, lambda: content, read_file) == content


def test_an_entry_of_version_1_is_read(tmp_path, folder):
    for file in SAMPLE.iterdir():
        shutil.copy(file, folder)
    assert DiskCache(tmp_path).find("a key", read_file) == b"its content"


def test_an_entry_of_another_version_is_not_read(tmp_path, folder):
    for file in SAMPLE.iterdir():
        (folder / file.name).write_bytes(file.read_bytes().replace(b"cache 1", b"cache 2"))
    assert DiskCache(tmp_path).find("a key", read_file) is None


def test_what_was_used_longest_ago_goes_first(tmp_path):
    cache = DiskCache(tmp_path, 5 * 4096)
    for key in "abcd":
        put(cache, key)
    for key in "bcda":
        put(cache, key)
    put(cache, "e")
    assert [key for key in "abcde" if cache.has(key)] == ["a", "d", "e"]


def test_an_eviction_removes_what_killed_writers_left(tmp_path, folder):
    (folder / f"{'a' * 32}.part").touch()
    (folder / f"{'b' * 32}.part").write_bytes(bytes(100))
    put(DiskCache(tmp_path), "key")
    assert not list(folder.glob("*.part"))


def test_the_default_limit_does_not_empty_what_a_larger_one_filled(tmp_path, monkeypatch):
    for key in "abcd":
        put(DiskCache(tmp_path, 2**20), key)
    monkeypatch.setattr(cache_folder, "_MOST_BY_DEFAULT", 2 * 4096)
    assert DiskCache(tmp_path).room == 5 * 4096


def test_a_folder_that_was_removed_is_made_again(tmp_path, folder):
    put(cache := DiskCache(tmp_path), "a")
    shutil.rmtree(folder)
    put(cache, "b")
    assert cache.has("b")


def test_a_folder_that_others_can_write_to_is_no_longer_read(tmp_path, folder):
    put(cache := DiskCache(tmp_path), "a")
    folder.chmod(0o777)
    assert cache.find("a", read_file) is None


def test_the_wait_for_a_writer_that_has_stopped_ends(tmp_path, monkeypatch):
    def fetch():
        put(DiskCache(tmp_path), "key", b"content")  # It waits for the lock of the call round it.
        return b"content"

    monkeypatch.setattr(disk_cache, "WAIT_SECONDS", 0.01)
    assert DiskCache(tmp_path).get("key", fetch, read_file) == b"content"


def test_the_wait_for_a_process_that_stopped_in_an_eviction_ends(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "TOTAL_SECONDS", 0.01)
    with cache_folder.locked(str(folder / "total"), 0), pytest.warns(UserWarning, match="keeps .* locked"):
        put(DiskCache(tmp_path), "key")


def test_those_who_waited_for_an_entry_too_large_to_keep_fetch_it_at_once(tmp_path):
    def first_fetch():
        waiters.extend(threads.submit(cache.get, "key", later_fetch, read_file) for _ in range(3))
        threading.Event().wait(0.2)
        return bytes(2**16)

    def later_fetch():
        together.wait(10)
        return bytes(2**16)

    cache, waiters, together = DiskCache(tmp_path, 2**15), [], threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        cache.get("key", first_fetch, read_file)
    assert [len(waiter.result()) for waiter in waiters] == [2**16] * 3


def test_a_new_cache_is_listed_only_once_and_so_leaves_a_new_writers_file_alone(tmp_path, folder):
    assert DiskCache(tmp_path).room
    (not_yet_locked := folder / f"{'0' * 32}{cache_folder.PART}").touch()
    put(DiskCache(tmp_path), "another key")
    assert not_yet_locked.exists()

"""The store of indexes: what is built when, where it is kept, and what happens to a damaged one."""

import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import ray

from raysample.sources import index_file
from raysample.sources.index_folders import private_folder
from raysample.sources.index_store import build_index
from tests.sources.s3 import local_s3
from tests.train.trial import wait_for


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@dataclass
class Squares:
    """Leaves a line for each call, in whichever process."""

    log: Path

    def __call__(self, count):
        if count < 0:
            raise ValueError(f"part {count} is broken")
        with self.log.open("a") as stream:
            print(count, os.getpid(), file=stream)
        return {"squares": np.arange(count) ** 2, "odd": np.ones(count % 2, np.uint8)}

    def index(self, counts, folder=None):
        return build_index("squares-1", counts, self, keys=counts, folder=folder)

    def built(self):
        return sorted(int(line.split()[0]) for line in self.log.read_text().splitlines())


@pytest.fixture
def squares(tmp_path):
    return Squares(tmp_path / "log")


def on_another_node(index, monkeypatch, tmp_path):
    sent = pickle.dumps(index)
    shutil.rmtree(private_folder())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    return pickle.loads(sent)


def test_the_parts_lie_end_to_end(squares):
    index = squares.index([3, 0, 2])
    assert index["squares"].tolist() == [0, 1, 4, 0, 1]
    assert (index.bounds("squares").tolist(), index.bounds("odd").tolist()) == ([0, 3, 3, 5], [0, 1, 1, 1])
    assert index.part(2, "squares").tolist() == [0, 1]


def test_only_new_parts_are_built(squares):
    for counts in ([3], [3], [3, 4], [3, 4], [5, 4, 3]):
        assert len(squares.index(counts)["squares"]) == sum(counts)
    assert squares.built() == [3, 4, 5]


def test_those_who_ask_at_once_build_it_once(squares):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(squares.index, [[1, 2, 3]] * 4))
    assert squares.built() == [1, 2, 3]


def test_a_pickle_leaves_the_arrays_out(squares):
    sent = pickle.dumps(index := squares.index([100_000]))
    assert len(sent) < 2000
    assert np.array_equal(pickle.loads(sent)["squares"], index["squares"])


def test_the_default_folder_is_private(squares):
    squares.index([1])
    assert {stat.S_IMODE(path.stat().st_mode) for path in private_folder().glob("*.index")} == {0o600}
    assert stat.S_IMODE(private_folder().stat().st_mode) == 0o700


@pytest.mark.parametrize("large_from", [0, 2**20])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:20] + b"x" + data[21:]]
)
def test_a_damaged_index_is_built_again(squares, damage, large_from, monkeypatch):
    monkeypatch.setattr(index_file, "_ALWAYS_CHECKED_BYTES", large_from)
    squares.index([3, 4])
    for path in private_folder().glob("*.index"):
        path.write_bytes(damage(path.read_bytes()))
        os.utime(path, (1, 1))  # The clock may not have moved yet.
    with pytest.warns(UserWarning, match="made again"):
        assert squares.index([3, 4])["squares"].tolist() == [0, 1, 4, 0, 1, 4, 9]


def test_the_index_of_other_data_under_this_name_is_not_used(squares):
    squares.index([3])
    (first,) = private_folder().glob("*.index")
    squares.index([4])
    (second,) = set(private_folder().glob("*.index")) - {first}
    second.replace(first)
    with pytest.warns(UserWarning, match="was written as"):
        assert squares.index([3])["squares"].tolist() == [0, 1, 4]


def test_a_node_that_cannot_get_the_index_builds_it(squares, monkeypatch, tmp_path):
    assert on_another_node(squares.index([2, 3]), monkeypatch, tmp_path)["squares"].tolist() == [0, 1, 0, 1, 4]


def sizes_of(path):
    return {"sizes": np.array([path.stat().st_size])}


def test_a_node_refuses_an_index_that_comes_out_otherwise(monkeypatch, tmp_path):
    (data := tmp_path / "data").write_text("a")
    index = build_index("sizes-1", [data], sizes_of, keys=["data"])
    data.write_text("ab")
    with pytest.raises(ValueError, match="the data has changed"):
        on_another_node(index, monkeypatch, tmp_path)["sizes"]


def test_a_chosen_folder_is_used_in_place(squares, tmp_path):
    index = squares.index([2, 3], tmp_path / "shared")
    assert len(pickle.loads(pickle.dumps(index))["squares"]) == 5
    assert (squares.built(), private_folder().exists()) == ([2, 3], False)


def test_a_folder_that_cannot_be_made_is_named(squares, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot keep an index in .*file/indexes .* give index="):
        squares.index([2], tmp_path / "file/indexes")


def test_nodes_and_later_jobs_get_the_index_from_a_uri(squares, monkeypatch, tmp_path):
    with local_s3(monkeypatch) as (s3, options):
        s3.create_dir("indexes")
        uri = f"s3://indexes/squares{options}"
        assert len(on_another_node(squares.index([2, 3], uri), monkeypatch, tmp_path)["squares"]) == 5
        assert len(squares.index([2, 3, 4], uri)["squares"]) == 9
    assert squares.built() == [2, 3, 4]


def test_the_error_of_a_part_is_raised_and_the_others_are_kept(squares):
    with pytest.raises(ValueError, match="part -1 is broken"):
        squares.index([*range(1, 30), -1])
    squares.index(list(range(1, 30)))
    assert squares.built().count(1) == 1


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_parts_that_are_being_read():
    program = """if True:
        import signal, threading
        from raysample.sources.index_store import build_index

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        build_index("endless-1", [0], lambda _: print(flush=True) or threading.Event().wait(), keys=[0])
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.wait(120) == -signal.SIGINT
        finally:
            child.kill()


@pytest.mark.slow
def test_ray_builds_the_parts_and_brings_the_index_to_a_node(squares, monkeypatch, tmp_path, cluster):
    wait_for("earlier tests to give their CPUs back", lambda: ray.available_resources().get("CPU", 0) > 1)
    index = squares.index([2, 3])
    assert str(os.getpid()) not in squares.log.read_text().split()[1::2]
    kept = private_folder()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    sent = pickle.loads(pickle.dumps(index))
    object.__setattr__(sent._folders, "local", tmp_path / "not on this node")
    assert sent["squares"].tolist() == [0, 1, 0, 1, 4]
    assert squares.built() == [2, 3]
    assert [(kept / path.name).exists() for path in private_folder().glob("*.index")] == [True]


@pytest.mark.slow
def test_the_error_of_a_task_is_raised_as_itself(squares, cluster):
    with pytest.raises(ValueError, match=r"^part -1 is broken$"):
        squares.index([1, -1])

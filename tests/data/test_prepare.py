import os
import re
import shutil
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import ray.data
from ray.data.expressions import col

import raysample as rs
from raysample._ray_plan import OrderedRun
from raysample.data import prepared_folder
from raysample.data.origin import digests_of, origin_of
from raysample.data.prepared_files import Prepared, write_part
from raysample.data.prepared_folder import MANIFEST, PreparedFolder
from raysample.storage.location import Location
from tests.data.lazy import rows_of, spelt, write_images
from tests.sources.s3 import bucket  # noqa: F401

STORED = Path(__file__).parent / "prepared-1"


def numbers(count=40, blocks=2):
    """With few CPUs to spare, since each new process takes seconds to start."""
    dataset = ray.data.range(count, override_num_blocks=blocks, concurrency=1)
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=2)
    return dataset


def tokens(row):
    return {"id": row["id"], "input_ids": [row["id"]] * (row["id"] % 5 + 1)}


def uneven_files(folder):
    """Ray packs such files into tasks out of their order."""
    folder.mkdir()
    bounds = np.cumsum([0, 5, 900, 3, 400, 7, 2000, 1])
    for number, ids in enumerate(map(np.arange, bounds, bounds[1:])):
        pq.write_table(pa.table({"id": ids, "other": -ids}), folder / f"{number}.parquet", row_group_size=300)
    return int(bounds[-1])


def test_rows_keep_their_order_and_any_reader_of_parquet_finds_them(cluster, tmp_path):
    count = uneven_files(tmp_path / "in")
    dataset = ray.data.read_parquet(str(tmp_path / "in"), concurrency=1).select_columns(["id"])
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=2)
    dataset = dataset.filter(lambda row: row["id"] % 3).flat_map(lambda row: [row, row])
    expected = np.repeat([number for number in range(count) if number % 3], 2).tolist()
    assert rs.prepare(dataset, tmp_path / "out").column("id").tolist() == expected
    assert pq.read_table(tmp_path / "out").to_pydict() == {"id": expected}


def test_a_second_call_runs_nothing(cluster, tmp_path):
    log = tmp_path / "log"
    dataset = numbers().map(lambda row: log.touch() or row)
    first = rs.prepare(dataset, tmp_path / "out")
    log.unlink()
    assert rows_of(rs.prepare(dataset, tmp_path / "out")) == rows_of(first) == [{"id": row} for row in range(40)]
    assert not log.exists()


def test_a_failed_run_is_not_finished_and_the_next_goes_on_from_its_files(cluster, tmp_path):
    def logged(row):
        if row["id"] == 35 and not (tmp_path / "mended").exists():
            while len(list((tmp_path / "out").glob("_done-*"))) < 2:
                threading.Event().wait(0.05)
            raise KeyError("not yet")
        with open(tmp_path / "log", "a") as log:
            print(row["id"], file=log)
        return row

    dataset = numbers(40, 4).map(logged)
    with pytest.raises(Exception, match="not yet"):
        rs.prepare(dataset, tmp_path / "out")
    with pytest.raises(ValueError, match="under way, or was killed"):
        rs.prepare(None, tmp_path / "out")
    (tmp_path / "mended").touch()
    (tmp_path / "log").unlink()
    assert rs.prepare(dataset, tmp_path / "out").column("id").tolist() == list(range(40))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(20, 40))
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == list(range(40))


def test_pieces_of_other_sizes_are_not_taken_for_finished_ones(cluster):
    thirds, quarters = OrderedRun(numbers(100, 3)), OrderedRun(numbers(100, 4))
    assert thirds.pieces == quarters.pieces
    assert thirds.cuts != quarters.cuts


@pytest.mark.parametrize(
    "changed",
    [
        lambda rows, n: rows.filter(expr=col("id") > n).with_column("x", col("id") * 2),
        lambda rows, n: rows.add_column("x", lambda frame: frame["id"] + n),
        lambda rows, n: rows.sort("id", descending=bool(n)).repartition(3),
        lambda rows, n: rows.groupby("id").sum("id" if n else "other"),
        lambda rows, n: rows.groupby("id").map_groups(lambda group: {"x": [n]}),
        lambda rows, n: rows.join(rows, "left_outer" if n else "inner", num_partitions=2, on=("id",)),
        lambda rows, n: rows.random_sample(0.5, seed=n),
        lambda rows, n: ray.data.from_items([{"x": n}]).zip(rows),
    ],
)
def test_a_pipeline_that_is_built_again_is_the_same_and_a_changed_one_is_not(cluster, tmp_path, changed):
    uneven_files(tmp_path / "in")
    first, again, other = (origin_of(changed(ray.data.read_parquet(str(tmp_path / "in")), n)) for n in (0, 0, 1))
    assert first == again != other


@pytest.mark.slow
def test_images_of_any_size_come_out_as_they_went_in(cluster, tmp_path):
    images = ray.data.read_images(write_images(tmp_path / "in"), include_paths=True, override_num_blocks=2)
    assert [*map(spelt, rows_of(rs.prepare(images, tmp_path / "a")))] == [*map(spelt, rows_of(rs.from_ray(images)))]


def test_another_pipeline_or_input_is_refused(cluster, tmp_path):
    def scaled(factor):
        return ray.data.read_text(str(tmp_path / "a.txt")).map(lambda row: {"x": row["text"] * factor})

    (tmp_path / "a.txt").write_text("a\nb\n")
    assert rows_of(rs.prepare(scaled(2), tmp_path / "out")) == [{"x": "aa"}, {"x": "bb"}]
    with pytest.raises(ValueError, match=r"Map\(<lambda>\) has other arguments"):
        rs.prepare(scaled(3), tmp_path / "out")
    with pytest.raises(ValueError, match=r"another pipeline, .* and this is .*Limit|limit"):
        rs.prepare(scaled(2).limit(1), tmp_path / "out")
    os.utime(tmp_path / "a.txt", (1, 1))
    with pytest.warns(UserWarning, match="written or copied since"):
        rs.prepare(scaled(2), tmp_path / "out")
    (tmp_path / "a.txt").write_text("a\nc\n")
    with pytest.raises(ValueError, match="other input"):
        rs.prepare(scaled(2), tmp_path / "out")


class Tokenize:
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, batch):
        assert list(batch) == ["id"]
        assert len(batch["id"]) <= 4
        return {"input_ids": [np.full(number % 3 + 1, number + self.offset, np.int32) for number in batch["id"]]}


@pytest.mark.slow
def test_a_class_runs_in_its_pool_and_its_arrays_make_chunks(cluster, tmp_path):
    pool = ray.data.ActorPoolStrategy(size=1)
    dataset = numbers(9, 9).map_batches(Tokenize, batch_size=4, fn_constructor_args=[10], compute=pool)
    source = rs.prepare(dataset, tmp_path)
    flat = [number + 10 for number in range(9) for _ in range(number % 3 + 1)]
    assert [row["input_ids"].tolist() for row in rows_of(source.chunks(6))] == np.reshape(flat, (3, 6)).tolist()


@pytest.mark.slow
def test_a_union_has_its_inputs_end_to_end(cluster, tmp_path):
    count = uneven_files(tmp_path / "in")
    read = partial(ray.data.read_parquet, str(tmp_path / "in"), concurrency=1)
    dataset = read().filter(expr=col("id") > 2).union(read().limit(10)).repartition(3).select_columns(["id"])
    assert rs.prepare(dataset, tmp_path / "out").column("id").tolist() == [*range(3, count), *range(10)]


@pytest.mark.slow
def test_a_limit_after_a_union_warns_that_its_rows_follow_the_blocks(cluster, tmp_path):
    both = ray.data.range(4, override_num_blocks=2).union(ray.data.range(4, override_num_blocks=2))
    with pytest.warns(UserWarning, match="limit=5 follows a union"):
        assert len(rs.prepare(both.limit(5), tmp_path)) == 5


def test_the_order_of_a_shuffle_is_the_one_that_was_written(cluster, tmp_path):
    first = rs.prepare(numbers().random_shuffle(), tmp_path).column("id").tolist()
    assert first != sorted(first) == list(range(40))
    assert rs.prepare(numbers().random_shuffle(), tmp_path).column("id").tolist() == first


@pytest.mark.slow
def test_two_jobs_at_once_get_the_same_rows_on_s3(cluster, bucket):  # noqa: F811
    def prepared(_):
        source = rs.prepare(numbers().map(lambda row: row | {"noise": os.urandom(8)}), bucket.uri("out"))
        return rows_of(source)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(prepared, range(2))
    assert first == second == pq.read_table(f"{bucket.name}/out", filesystem=bucket.filesystem).to_pylist()
    assert [row["id"] for row in first] == list(range(40))


@pytest.mark.slow
def test_blocks_with_other_types_get_one_schema(cluster, tmp_path):
    def varied(row):
        return {"x": np.ones((2, 2 + row["id"])), "note": None} if row["id"] else {"x": np.ones((2, 2)), "note": "a"}

    found = rows_of(rs.prepare(numbers(2).map(varied), tmp_path))
    assert [(row["x"].shape, row["note"]) for row in found] == [((2, 2), "a"), ((2, 3), None)]


@pytest.mark.slow
def test_a_dataset_without_rows_is_refused(cluster, tmp_path):
    with pytest.raises(ValueError, match="no rows"):
        rs.prepare(numbers().filter(lambda row: False), tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "part-0000000-0000000-" + "0" * 24 + ".parquet", "_SUCCESS"])
def test_a_folder_with_other_content_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="overwrites nothing"):
        PreparedFolder(Location.of(tmp_path)).begin()
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_of_jobs_that_finish_at_once_one_writes_the_manifest(tmp_path, monkeypatch):
    written, write = [], prepared_folder.Folder.write
    monkeypatch.setattr(prepared_folder.Folder, "write", lambda *given: written.append(given[1]) or write(*given))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: PreparedFolder(Location.of(tmp_path)).finish({"files": []}), range(4)))
    assert written.count(MANIFEST) == 1


def test_the_claim_of_a_killed_job_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared_folder, "CLAIM_SECONDS", 0)
    (tmp_path / f"_claim-{'0' * 32}").touch()
    PreparedFolder(Location.of(tmp_path)).finish({"files": []})
    assert (tmp_path / MANIFEST).exists()


def test_python_objects_are_refused_by_column(tmp_path):
    table = rs._ray_internals.columns_as_arrow({"thing": [Namespace()]})
    with pytest.raises(ValueError, match="column 'thing' holds Python objects"):
        write_part(PreparedFolder(Location.of(tmp_path)).files, table, 0, 0)


def test_a_folder_of_version_1_opens():
    source = rs.prepare(None, STORED)
    assert rows_of(source) == [tokens({"id": number}) for number in range(12)]
    assert source.fingerprint() == "a39a89979b3507f1"


def test_chunks_and_packs_are_indexed_without_reading_tokens(tmp_path, monkeypatch):
    source, plain = rs.prepare(None, STORED), rs.source(pq.read_table(STORED))
    with monkeypatch.context() as patch:
        patch.delattr(Prepared, "load_block")
        patch.delattr(Prepared, "first_rows")
        chunks, packs = source.chunks(4, index=tmp_path), source.packs(8, index=tmp_path)
        assert source.row_lengths("input_ids").tolist() == plain.row_lengths("input_ids").tolist()
    flat = np.concatenate(plain.column("input_ids"))
    assert np.concatenate([row["input_ids"] for row in rows_of(chunks)]).tolist() == flat[:32].tolist()
    assert len(packs) >= len(flat) / 8


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda part, manifest: part.unlink(), "is missing"),
        (lambda part, manifest: part.write_bytes(part.read_bytes()[:-1]), "and was written with"),
        (lambda part, manifest: part.write_bytes(part.read_bytes().replace(b"input", b"other")), "another footer"),
        (lambda part, manifest: manifest.write_text(manifest.read_text()[:-9]), "is damaged"),
        (lambda part, manifest: manifest.write_text('{"version": 1}'), "is damaged"),
        (lambda part, manifest: manifest.write_text('{"version": 2}'), "upgrade"),
        (lambda part, manifest: manifest.unlink(), "not finished"),
    ],
)
def test_a_damaged_folder_gives_no_rows(tmp_path, damage, words):
    folder = Path(shutil.copytree(STORED, tmp_path / "copy"))
    damage(min(folder.glob("part-*")), folder / MANIFEST)
    with pytest.raises(ValueError, match=words):
        rs.prepare(None, folder)[0]


def digests_in(program, **names):
    scope = {"__name__": "__main__", "re": re, **names}
    exec(program, scope)
    return digests_of({"fn": scope["fn"]})


@pytest.mark.parametrize(
    "template",
    [
        "fn = lambda row: row + {}",
        "LIMIT = {}\nfn = lambda row: row + LIMIT",
        "def helper(x): return x * {}\nfn = lambda row: helper(row)",
        "def fn(row, limit={}): return row",
        "WORDS = {{'a', '{}'}}\nfn = lambda row: row in WORDS",
        "BAD = re.compile('{}')\nfn = lambda row: BAD.match(row)",
        "class fn:\n def __call__(self, row): return row + {}",
        "class A:\n def __init__(self, n): self.n = n\n def __call__(self, row): return self.n\nfn = A({})",
        "import argparse\nargs = argparse.Namespace(length={})\nfn = lambda row: row[: args.length]",
        "import functools\nfn = functools.partial(max, {})",
        "import argparse\nfn = [lambda row, args: row[: args.length], argparse.Namespace(length={})]",
        "import argparse\nargs = argparse.Namespace(n={})\ndef cut(given): return given.n\nfn = lambda: cut(args)",
        "class A:\n def cut(self): return self.n\na = A()\na.n = {}\nfn = lambda row: a.cut()",
        "class A:\n def cut(self): return {}\na = A()\nfn = lambda row: a.cut()",
        "import types\nconfig = types.ModuleType('config')\nconfig.N = {}\nfn = lambda row: config.N",
        "import functools\n@functools.cache\ndef helper(): return {}\nfn = lambda row: helper()",
        "change = [None, str.lower, str.upper][{}]\nfn = lambda row: change(row)",
        "import pandas\nLABELS = pandas.Series([0, {}])\nfn = lambda row: LABELS[row]",
    ],
)
def test_a_change_to_what_a_function_does_is_seen(template):
    assert digests_in(template.format(1)) == digests_in(template.format(1)) != digests_in(template.format(2))


@pytest.mark.parametrize(
    "template",
    [
        "\n# {}\nfn = lambda row: row",
        "def fn(row):\n 'Version {}.'\n return row",
        "import argparse\nargs = argparse.Namespace(length=3, steps={})\nfn = lambda row: row[: args.length]",
    ],
)
def test_a_change_beside_what_a_function_does_is_not(template):
    assert digests_in(template.format(1)) == digests_in(template.format(2))


def test_a_pipeline_is_the_same_in_the_working_dir_of_another_job(cluster, tmp_path):
    def submitted(session, package, name="words.txt"):
        folder = tmp_path / session / "runtime_resources/working_dir_files" / package
        folder.mkdir(parents=True)
        pq.write_table(pa.table({"id": [1]}), folder / "rows.parquet")
        os.utime(folder / "rows.parquet", (1, 1))
        rows = ray.data.read_parquet(str(folder / "rows.parquet"))
        return origin_of(rows.map(tokens, fn_args=[str(folder / name), folder / "more.txt"]))

    first = submitted("session_1", "_ray_pkg_0a")
    assert first == submitted("session_2", "_ray_pkg_1b") != submitted("session_3", "_ray_pkg_0a", "other.txt")

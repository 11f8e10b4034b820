"""Each read under from_ray gives a function the rows that Ray itself gives it."""

import datetime
import gzip
import io
import json
import socket
import tarfile

import lance
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import torch
from PIL import Image
from ray.data.datasource import Partitioning, PathPartitionFilter
from ray.data.expressions import col, lit

import raysample as rs
from tests.data.lazy import in_ray, rows_of, spelt, write_images
from tests.sources.s3 import bucket  # noqa: F401

pytestmark = pytest.mark.usefixtures("cluster")


def require_rays_rows(dataset):
    """Both as a function is given them, and by number."""
    seeing = dataset.map(lambda row: {"seen": repr(spelt(row))})
    expected = [row["seen"] for row in in_ray(seeing)]
    assert expected
    loader = rs.Loader(rs.Plan(rs.InOrder(rs.from_ray(seeing)), 4))
    assert [seen for batch in loader for seen in batch["seen"]] == expected
    assert [repr(spelt(row)) for row in rows_of(rs.from_ray(dataset))] == expected


def table(start):
    ids = np.arange(start, start + 4)
    return pa.table(
        {
            "id": ids,
            "score": (ids / 4).astype(np.float32),
            "text": [f"é{number}" if number % 3 else None for number in ids],
            "tokens": pa.array([[1] * number for number in ids], pa.list_(pa.int32())),
            "meta": [{"day": datetime.datetime(2020, 1, 1 + number)} for number in ids],
        }
    )


@pytest.fixture
def parquet(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_DATA_PARQUET_FOOTER_NUM_ACTORS", "1")
    for number in range(2):
        (tmp_path / f"year={2000 + number}").mkdir()
        pq.write_table(table(4 * number), tmp_path / f"year={2000 + number}" / "a.parquet", row_group_size=3)
    return str(tmp_path)


def test_parquet_with_partitions_and_paths(parquet):
    typed = Partitioning("hive", field_types={"year": int})
    require_rays_rows(ray.data.read_parquet(parquet, partitioning=typed, include_paths=True))


@pytest.mark.slow
def test_parquet_with_filters_and_columns_that_ray_pushes_into_the_read(parquet):
    dataset = ray.data.read_parquet(parquet).filter(expr=(col("year") == "2001") & (col("score") > 1))
    require_rays_rows(dataset.select_columns(["tokens", "id"]))


def test_a_choice_of_columns_is_a_plain_table_that_keeps_its_dtypes(parquet):
    source = rs.from_ray(ray.data.read_parquet(parquet).filter(expr=col("id") > 2).select_columns(["score"]))
    assert source.arrow_schema() == pa.schema({"score": pa.float32()})
    assert source.column("score").tolist() == [0.75, 1, 1.25, 1.5, 1.75]


def test_images_with_a_size_a_mode_partitions_and_paths(tmp_path):
    options = {"size": (5, 7), "mode": "L", "include_paths": True, "partitioning": Partitioning("hive")}
    require_rays_rows(ray.data.read_images(write_images(tmp_path), override_num_blocks=2, **options))


def test_images_as_they_are_from_the_files_that_ray_chooses(tmp_path):
    (tmp_path / "kind=a").mkdir()
    (tmp_path / "kind=a" / "notes.txt").write_text("no image")
    only_a = PathPartitionFilter.of(lambda values: values["kind"] == "a")
    require_rays_rows(ray.data.read_images(write_images(tmp_path), partition_filter=only_a, override_num_blocks=2))


def test_binary_files_compressed_empty_or_with_odd_names(tmp_path):
    for name, content in {"a[1].bin": b"\0a", "b.gz": gzip.compress(b"inside"), "c": b"", "Thumbs.db": b"t"}.items():
        (tmp_path / name).write_bytes(content)
    require_rays_rows(ray.data.read_binary_files(str(tmp_path), include_paths=True, override_num_blocks=1))


@pytest.mark.slow
def test_images_on_s3(tmp_path, bucket):  # noqa: F811
    bucket.upload(write_images(tmp_path, 20), "photos")
    require_rays_rows(ray.data.read_images(f"{bucket.name}/photos", filesystem=bucket.filesystem, include_paths=True))


@pytest.mark.parametrize("lines", [False, True])
def test_json_lines_have_the_types_that_ray_infers_for_their_file(tmp_path, lines):
    rows = [
        {"n": 1, "date": "2020-01-02", "meta": {"a": 1}, "zip": "007", "tags": []},
        {"n": 2.5, "date": "2020-01-03", "meta": {"b": "x"}, "zip": "008", "tags": ["é"], "rare": 4},
    ]
    (tmp_path / "part=x").mkdir()
    text = "\n".join(map(json.dumps, rows)) + "\n"
    (tmp_path / "part=x" / "a.jsonl").write_text(text)
    (tmp_path / "part=x" / "b.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    require_rays_rows(ray.data.read_json(str(tmp_path), lines=lines, override_num_blocks=2))


@pytest.fixture
def shards(tmp_path):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for number in range(3 * shard, 3 * shard + 3):
                Image.fromarray(np.full((2, 3, 3), number, np.uint8)).save(image := io.BytesIO(), "png")
                fields = {"png": image.getvalue(), "cls": b"%d" % number, "json": b'{"a": [%d, 1]}' % number}
                for field, content in fields.items():
                    member = tarfile.TarInfo(f"x/{number}.{field}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return str(tmp_path)


@pytest.mark.parametrize("options", [{}, {"decoder": None, "suffixes": ["cls"]}, {"expand_json": True}], ids=str)
def test_webdataset(shards, options):
    require_rays_rows(ray.data.read_webdataset(shards, override_num_blocks=2, **options))


def test_the_columns_of_webdataset_are_decoded(shards):
    source = rs.from_ray(ray.data.read_webdataset(shards).filter(expr=col("cls") >= 2))
    assert source.column("cls").tolist() == [2, 3, 4, 5]


@pytest.mark.slow
def test_lance_at_a_version_with_columns(tmp_path):
    lance.write_dataset(table(0), tmp_path)
    lance.write_dataset(table(4), tmp_path, mode="append")
    dataset = ray.data.read_lance(str(tmp_path), version=1, columns=["id", "tokens"])
    require_rays_rows(dataset.filter(expr=col("id") > 0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ray.data.range(5, override_num_blocks=1),
        lambda: ray.data.range_tensor(3, shape=(2, 2), override_num_blocks=1),
        lambda: ray.data.from_items([{"a": 1, "b": [1]}, {"a": 2, "b": []}]),
        lambda: ray.data.from_arrow(table(0)),
        pytest.param(lambda: ray.data.from_numpy(np.ones((3, 2), np.float32)), marks=pytest.mark.slow),
        pytest.param(lambda: ray.data.from_pandas(pd.DataFrame({"a": ["x", "y"]})), marks=pytest.mark.slow),
        lambda: ray.data.range(5, override_num_blocks=1).materialize(),
    ],
)
def test_ranges_and_rows_in_memory(make):
    require_rays_rows(make())


@pytest.mark.slow
def test_a_function_is_given_what_the_one_before_returned_as_ray_stores_it():
    def first(row):
        return {"pair": (1, 2), "tensor": torch.ones(2), "half": np.float32(0.5), "deep": {"x": [np.int8(1)]}}

    def second(batch):
        return {"seen": [repr(spelt(batch))] * len(batch["half"]), "ragged": [[1], [2, 3]][: len(batch["half"])]}

    numbers = ray.data.range(1)
    require_rays_rows(numbers.map(first).map(lambda row: {"seen": repr(spelt(row))}))
    require_rays_rows(numbers.map(first).map_batches(second))


def test_column_operators_and_batch_formats():
    dataset = ray.data.from_arrow(table(0)).rename_columns({"id": "n"}).with_column("twice", col("n") * 2)
    dataset = dataset.with_column("one", lit(1)).filter(expr=col("twice") > 0).drop_columns(["meta"])
    dataset = dataset.map_batches(lambda frame: frame.assign(m=frame["n"] + 1), batch_format="pandas")
    dataset = dataset.map_batches(lambda rows: rows.drop(["text"]), batch_format="pyarrow", batch_size=2)
    require_rays_rows(dataset.drop_columns(["score"]).rename_columns({"m": "k"}))
    assert rs.from_ray(dataset).column("twice").tolist() == [2, 4, 6]
    assert rs.from_ray(dataset).column("one").tolist() == [1, 1, 1]


def test_indexes_are_kept_where_the_next_cluster_finds_them(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "head"))
    (tmp_path / "rows.jsonl").write_text('{"id": 1}\n')
    for dataset in ray.data.read_json(f"{tmp_path}/rows.jsonl"), ray.data.read_webdataset(f"{shards}/0.tar"):
        rs.from_ray(dataset, index=tmp_path / "kept")
    assert {path.name.partition("-1-")[0] for path in (tmp_path / "kept").iterdir()} == {"jsonl", "ray-json", "tar"}
    assert not (tmp_path / "head").exists()


def test_another_node_may_have_no_other_parquet_file_at_the_same_path(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": [1, 2]}), path := tmp_path / "rows.parquet")
    source, size = rs.from_ray(ray.data.read_parquet(str(path))), path.stat().st_size
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    pq.write_table(pa.table({"id": [3, 4]}), path)
    assert path.stat().st_size == size
    with pytest.raises(ValueError, match="another footer"):
        source[0]

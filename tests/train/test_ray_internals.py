"""Pins what raysample._ray_internals assumes of Ray. The run's storage is pinned by every test that resumes."""

import inspect
import pydoc
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import ray.data
import torch
from ray._private import ray_constants, services
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.data.collate_fn import ArrowBatchCollateFn, NumpyBatchCollateFn, PandasBatchCollateFn

import raysample as rs
from raysample import _ray_internals
from raysample.sources.columns import to_numpy


def test_blocks_come_as_arrow_tables_in_row_order(cluster):
    frames = ray.data.range(50, override_num_blocks=5).map_batches(lambda frame: frame, batch_format="pandas")
    materialized = frames.materialize()
    tables = ray.get(_ray_internals.arrow_blocks(materialized))
    assert [row for table in tables for row in table.to_pylist()] == materialized.take_all()


def test_collate_functions_name_their_format():
    kinds = [ArrowBatchCollateFn, PandasBatchCollateFn, NumpyBatchCollateFn, object]
    functions = [type("Collate", (kind,), {"__call__": lambda self, batch: batch})() for kind in kinds]
    assert list(map(_ray_internals.collate_format, functions)) == ["pyarrow", "pandas", "numpy", "numpy"]


def test_ray_keeps_to_loopback_when_told_after_its_import(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    _ray_internals.keep_to_loopback()
    assert not ray_constants.ENABLE_RAY_CLUSTER
    assert services.get_node_ip_address() == "127.0.0.1"


def test_the_file_that_stops_metadata_queries_is_the_one_ray_looks_for():
    assert f"~/{_ray_internals.CLUSTER_CONFIG}" in inspect.getsource(usage_stats_head)


def test_the_wrapper_that_reads_ahead_is_refused():
    wrapper = pydoc.locate(_ray_internals.DEVICE_WRAPPER)
    with pytest.raises(ValueError, match="use it as it is"):
        iter(wrapper(rs.Loader(rs.Plan(range(9), 2)), torch.device("cpu"), False))


def test_counted_blocks_are_in_row_order_and_leave_out_empty_ones(cluster):
    materialized = ray.data.range(50, override_num_blocks=5).filter(lambda row: row["id"] >= 15).materialize()
    blocks = _ray_internals.counted_blocks(materialized)
    tables = [_ray_internals.block_as_arrow(ray.get(block)) for block, _ in blocks]
    assert sorted(count for _, count in blocks) == sorted(map(len, tables)) == [5, 10, 10, 10]
    assert _ray_internals.concat_blocks(tables).to_pylist() == materialized.take_all()


def test_tensors_of_other_shapes_join_and_can_be_taken():
    tables = [_ray_internals.columns_as_arrow({"x": np.full((2, size, size), size)}) for size in (2, 3)]
    taken = _ray_internals.take_rows(_ray_internals.concat_blocks(tables), np.array([3, 0]))
    assert [value.shape for value in to_numpy(taken["x"].chunk(0))] == [(3, 3), (2, 2)]


def after_a_row_without(is_nested):
    """A tensor of 2s, a row without one, and tensors of 3s, 4s and 5s."""
    tensors = _ray_internals.columns_as_arrow({"x": np.arange(2, 6).repeat(4).reshape(4, 2, 2)})["x"].chunk(0)
    column = tensors.take(pa.array([0, None, 1, 2, 3]))
    return pa.table({"x": pa.StructArray.from_arrays([column], ["y"]) if is_nested else column})


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize(
    "convert",
    [
        lambda table: _ray_internals.as_batch(table, "numpy", copies=False)["x"],
        lambda table: [row["x"] for row in _ray_internals.rows_of(table)],
        lambda table: _ray_internals.concat_blocks([table, table[:0]])["x"].to_pylist(),
    ],
    ids=["batch", "rows", "concat"],
)
def test_tensors_after_a_row_without_one_are_right_or_refused(convert, start, is_nested):
    table = after_a_row_without(is_nested)[start:4]
    if _ray_internals.ray_version() < (2, 60, 1):
        with pytest.raises(ValueError, match=r"no tensor in column 'x'.* upgrade Ray"):
            convert(table)
    else:
        assert [np.ravel(value["y"] if is_nested else value)[0] for value in convert(table)[-2:]] == [3, 4]


def test_a_slice_of_whole_tensors_is_not_refused():
    table = _ray_internals.columns_as_arrow({"x": np.arange(12).reshape(3, 2, 2)})
    assert _ray_internals.as_batch(table[2:], "numpy", copies=False)["x"].tolist() == [[[8, 9], [10, 11]]]


def test_a_process_without_ray_data_reads_rays_tensors_from_parquet(tmp_path):
    pq.write_table(_ray_internals.columns_as_arrow({"x": np.ones((4, 2, 3))}), tmp_path / "x.parquet")
    program = (
        "import sys, raysample as rs; print(*next(iter(rs.Loader(rs.Plan(rs.Parquet(sys.argv[1]), 4))))['x'].shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split() == ["4", "2", "3"]

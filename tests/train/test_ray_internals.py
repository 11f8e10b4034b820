"""Pins what raysample._ray_internals assumes of Ray. The run's storage is pinned by every test that resumes."""

import inspect

import ray
import ray.data
from ray._private import ray_constants, services
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.data.collate_fn import ArrowBatchCollateFn, NumpyBatchCollateFn, PandasBatchCollateFn

from raysample import _ray_internals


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

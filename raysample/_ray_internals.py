"""What raysample uses of Ray beyond its stable API, but for `_ray_plan`. tests/train/test_ray_internals.py pins it."""

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from raysample.sources.blame import mark_own

CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
"""Unless the home folder has this file, Ray queries the clouds' metadata addresses, even with usage stats off."""
DEVICE_WRAPPER = "ray.train.torch.train_loop_utils._WrappedDataLoader"
"""What `prepare_data_loader` wraps a loader in. It reads one batch ahead of the loop."""


class MissingTensorError(ValueError):
    """This Ray cannot be trusted with a column in which some rows have no tensor."""


@cache
def ray_version() -> tuple[int, ...]:
    import ray

    return tuple(map(int, re.findall(r"\d+", ray.__version__)[:3]))


def keep_to_loopback() -> None:
    """Make the Ray that this process is about to start use 127.0.0.1, and not look for a route out."""
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False  # The variable is read only when Ray is imported.


def local_clusters() -> list[str]:
    """The addresses of the clusters that have a node on this machine. A driver can join no other."""
    from ray._private import services

    find: Any = services.find_gcs_addresses
    find.cache_clear()
    return sorted(find())


def last_started_cluster() -> str | None:
    """The address that `ray start` last wrote down. That cluster may have ended since."""
    from ray._private import services

    address: str | None = services.find_bootstrap_address(None)
    return address


def has_free_cpu() -> bool:
    """On one node: the cluster's total also adds up fractions that no task can use."""
    from ray._private import state

    per_node: Any = state.available_resources_per_node
    return any(free.get("CPU", 0) >= 1 for free in per_node().values())


def arrow_blocks(materialized: Any) -> list[Any]:
    """References to a materialised Dataset's blocks as Arrow tables, in the order of its rows."""
    return list(materialized.to_arrow_refs())


def run_storage() -> tuple[Any, str]:
    """In a Ray Train worker: the run's `pyarrow.fs.FileSystem`, and its folder there."""
    import ray.train

    storage = ray.train.get_context().get_storage()
    return storage.storage_filesystem, storage.experiment_fs_path


def collate_format(collate_fn: Any) -> str:
    """The batch format that `iter_torch_batches` would hand this function."""
    from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn

    if isinstance(collate_fn, ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if isinstance(collate_fn, PandasBatchCollateFn) else "numpy"


def counted_blocks(materialized: Any) -> list[tuple[Any, int]]:
    """A reference to each block of a materialised Dataset that has rows, in their order, and how many it has."""
    entries = (entry for bundle in materialized.iter_internal_ref_bundles() for entry in bundle.blocks)
    return [(entry.ref, entry.metadata.num_rows) for entry in entries if entry.metadata.num_rows]


def block_as_arrow(block: Any) -> Any:
    """A block as an Arrow table. One Dataset may hold both those and pandas frames."""
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block).to_arrow()


def columns_as_arrow(columns: dict[str, Any]) -> Any:
    """Lists or arrays as an Arrow table, with Ray's own types for tensors and for other objects."""
    from ray.data.block import BlockAccessor

    return block_as_arrow(BlockAccessor.batch_to_block(columns))


def rows_as_arrow(rows: list[Any]) -> Any:
    """Dicts as the block that Ray makes of what a `map` returns."""
    names = dict.fromkeys(name for row in rows for name in row)
    return columns_as_arrow({name: [row.get(name) for row in rows] for name in names})


def rows_of(block: Any) -> Iterator[dict[str, Any]]:
    """As Ray gives them to a `map`."""
    from ray.data.block import BlockAccessor

    require_whole_tensors(block)
    return iter(BlockAccessor.for_block(block).iter_rows(public_row_format=True))


def as_batch(table: Any, batch_format: str | None, *, copies: bool) -> Any:
    """As Ray gives it to a `map_batches`."""
    from ray.data._internal.block_batching import batch_blocks

    require_whole_tensors(table)
    (batch,) = batch_blocks(iter([table]), batch_size=len(table), batch_format=batch_format, ensure_copy=copies)
    return batch


def batch_as_arrow(batch: Any) -> Any:
    """What a `map_batches` has returned."""
    from ray.data._internal.planner.plan_udf_map_op import _validate_batch_output

    _validate_batch_output(batch)
    return columns_as_arrow(batch)


def concat_blocks(tables: list[Any]) -> Any:
    """Arrow tables end to end. Missing columns become nulls, numbers widen, and tensors of other shapes go ragged."""
    from ray.data._internal.arrow_ops.transform_pyarrow import concat

    require_whole_tensors(*tables)
    require_whole_tensors(joined := concat(tables, promote_types=True, preserve_order=True))
    return joined


def require_whole_tensors(*blocks: Any) -> None:
    """Before 2.60.1, Ray takes a tensor from the wrong place in its column if an earlier row has none."""
    import pyarrow as pa

    if ray_version() >= (2, 60, 1):
        return
    for table in (block for block in blocks if isinstance(block, pa.Table)):
        for name, column in zip(table.column_names, table.columns, strict=True):
            if _has_tensors(column.type) and any(map(_lacks_tensors, column.chunks)):
                error = MissingTensorError(
                    f"some rows have no tensor in column {name!r}, for which Ray before 2.60.1 gives wrong values: "
                    "upgrade Ray, or give every row a tensor"
                )
                mark_own(error)  # No row is to blame.
                raise error


def _has_tensors(kind: Any) -> bool:
    """Ray's or Arrow's, also in the fields of a struct."""
    return "tensor" in getattr(kind, "extension_name", "") or any(
        _has_tensors(field.type) for field in getattr(kind, "fields", ())
    )


def _lacks_tensors(array: Any) -> bool:
    """Also if the row that lacks one has been sliced off."""
    if not hasattr(array, "storage"):
        return any(_lacks_tensors(child) for child in array.flatten() if _has_tensors(child.type))
    offsets = getattr(array.storage, "offsets", None)  # Only Ray's tensors of one shape have these.
    is_shifted = offsets is not None and len(array) and offsets[0].as_py() != array.offset * math.prod(array.type.shape)
    return bool(array.null_count or is_shifted)


def take_rows(table: Any, rows: Any) -> Any:
    """`table.take`, also for columns of Ray's types in several chunks."""
    from ray.data._internal.arrow_ops.transform_pyarrow import take_table

    return take_table(table, rows)


def load_tensor_types(schema: Any) -> bool:
    """Teach Arrow Ray's tensor types, if a Parquet file's schema has one that it read as a flat list. Says if so."""
    names = [(field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema]
    if is_needed := any(name.startswith(b"ray.data.") and b"tensor" in name for name in names):
        import ray.data.extensions  # noqa: F401
    return is_needed

"""Where the supported releases of Ray differ. Each name here gives on all of them what the latest gives.

Ray's private modules move, so those that not every release has are imported by name.
"""

import inspect
from importlib import import_module
from typing import Any, NamedTuple

import pyarrow as pa
import ray.data
from ray.data._internal.planner.plan_expression.expression_evaluator import eval_expr
from ray.data.datasource import PathPartitionParser

from raysample._ray_internals import ray_version

RAY = ray_version()[:2]

_MORE_THAN_ANY_FILES_GROUPS = 2**31


def _private(module: str) -> Any:
    return import_module(f"ray.data._internal.{module}")


_listing = _private(f"datasource_v2.{'common' if RAY >= (2, 60) else 'listing'}.listing_utils")
_manifests = _private(f"datasource_v2.{'interfaces' if RAY >= (2, 60) else 'listing'}.file_manifest")

BATCH_SHUFFLES = (_private("logical.operators").ShuffleBatches,) if RAY >= (2, 61) else ()
IMAGE_FORMATS = _private("datasource.image_utils")._ALLOWED_PIL_FORMATS if RAY >= (2, 61) else None
"""Those that `read_images` decodes. None is all that Pillow knows."""


def pruners(read: Any) -> list[Any]:
    """What leaves files out of a read's listing."""
    (listing,) = read.input_dependencies
    by_name = _listing._build_pruners(listing.file_extensions, listing.partition_filter)
    if RAY >= (2, 61):
        by_partition = listing.partition_pruner
    else:
        by_partition = None if read.scanner.partition_predicate is None else _PartitionPruner(read.scanner)
    return [*by_name, *([by_partition] if by_partition else [])]


class _PartitionPruner(NamedTuple):
    """Ray's own, before 2.61, keeps a file for which the filter raises an error, as when it compares text to 1."""

    scanner: Any

    def should_include(self, path: str) -> bool:
        values = dict.fromkeys(self.scanner.partition_columns) | PathPartitionParser(self.scanner.partitioning)(path)
        passes: Any = eval_expr(self.scanner.partition_predicate, pa.Table.from_pylist([values]))
        return bool(passes[0].as_py())


def pushed_condition(read: Any) -> Any:
    """All that Ray has moved from a filter into a read of files, or None."""
    on_rows = read.get_current_predicate()
    if RAY >= (2, 61) or (on_partitions := read.scanner.partition_predicate) is None:
        return on_rows
    return on_partitions if on_rows is None else on_rows & on_partitions


def shows_paths(scanner: Any) -> bool:
    """Whether it adds a column that follows from a file's path."""
    return bool(scanner.synthesized_columns if RAY >= (2, 60) else scanner.include_paths or scanner.include_row_hash)


def reader_of(scanner: Any) -> Any:
    """Before 2.60, Ray's would leave out a column of the files that is called "path"."""
    reader = scanner.create_reader()
    if RAY < (2, 60) and not scanner.include_paths and (stored := reader._file_dataset_schema) is not None:
        names = {*stored.names, "path"} - scanner.partition_columns
        reader._file_dataset_schema = pa.schema([field for field in scanner.schema if field.name in names])
    return reader


def manifest(scanner: Any, path: str, size: int, group: int | None) -> Any:
    """A file or a row group, as a reader takes it."""
    chunk = None if group is None else _row_group(group)
    whole = _manifests.FileManifest.construct_manifest(paths=[path], sizes=[size], chunk_metadatas=[chunk])
    return scanner.prune_input_split(whole) if RAY >= (2, 61) else whole


def _row_group(group: int) -> Any:
    if RAY >= (2, 61):
        return _manifests.FileChunk((group,), num_rows=0, size_bytes=0).to_metadata()
    if RAY >= (2, 60):
        return {"row_group_ids": (group,)}
    return {"chunk_idx": group, "total_num_chunks": _MORE_THAN_ANY_FILES_GROUPS}  # Each chunk then has one at most.


def fields_of(datasource: Any) -> dict[str, Any]:
    """Its attributes. Ray 2.58 reads one Lance dataset, where the others read a list of them."""
    fields = dict(vars(datasource))
    if RAY < (2, 59) and "lance_ds" in fields:
        fields |= {"uris": [fields.pop("uri")], "lance_datasets": [fields.pop("lance_ds")]}
    return fields


def lance_datasets(datasource: Any) -> list[tuple[str, Any]]:
    """Each with its URI. Other reads have none."""
    fields = fields_of(datasource)
    return list(zip(fields["uris"], fields["lance_datasets"], strict=True)) if "lance_datasets" in fields else []


def can_nest(operator: Any) -> bool:
    """Whether its class can run inside another. Before 2.61, an actor's classes are all async or none is."""
    if RAY >= (2, 61) or not isinstance(operator.compute, ray.data.ActorPoolStrategy):
        return True
    function = getattr(operator, "fn", None)  # An expression has none, and may call any class.
    return function is not None and not is_async(function)


def is_async(function: Any) -> bool:
    call = function.__call__ if isinstance(function, type) else function
    return inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call)


def build_classes(transformer: Any) -> dict[Any, Any]:
    """In the constructor of an actor's class. Returns the instances that Ray, before 2.61, forgets when that ends."""
    transformer.init()
    context: Any = ray.data._map_actor_context
    return dict(context.udf_instances) if RAY < (2, 61) and context else {}


def transformed(transformer: Any, instances: dict[Any, Any], block: Any, task: Any) -> Any:
    """The blocks that a planned operator makes of one."""
    if instances:
        context: Any = ray.data._map_actor_context
        context.udf_instances.update(instances)
    timing = {"clock": _private("execution.operators.map_transformer").TransformClock()} if RAY >= (2, 60) else {}
    return transformer.apply_transform([block], task, **timing)

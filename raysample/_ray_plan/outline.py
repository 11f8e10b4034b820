"""What decides a Dataset's rows, and whether Ray can make them again."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray.data import ActorPoolStrategy
from ray.data.datasource import FileBasedDatasource

from raysample._ray_plan import versions
from raysample._ray_plan.file_reads import Files, files_of, lists_plain_files
from raysample._ray_plan.logical import IN_MEMORY, PLANNERS, dataset_of, only_moves_blocks, ops, optimized

_REPEATABLE = (*PLANNERS, ops.Read, ops.ListFiles, ops.ReadFiles, ops.Limit, ops.Union)
_REPEATABLE += (ops.FromItems, ops.FromArrow, ops.FromNumpy, ops.FromPandas)
_NOT_OF_ROWS = {
    *("input_dependencies", "compute", "ray_remote_args", "ray_remote_args_fn", "sub_progress_bar_names"),
    *("batch_size", "min_rows_per_bundled_input", "zero_copy_batch", "per_block_limit", "can_modify_num_rows"),
    *("parallelism", "num_outputs", "num_partitions", "partition_size_hint", "aggregator_ray_remote_args"),
    *("filesystem", "data_context", "meta_provider", "encoding_ratio", "target_block_size", "storage_options"),
    *("target_output_size_bytes", "retry_params", "lance_datasets", "uris", "schema", "input_data", "name"),
}
"""Fields of operators, datasources and scanners that say how or where rows are made, and not what they are."""


class Outline(NamedTuple):
    """An operator of any kind."""

    name: str
    settings: dict[str, Any]
    files: Files | None = None
    in_memory: Any = None
    """A Dataset of the rows that it holds."""


def outlines(dataset: Any) -> Iterator[Outline]:
    """Each operator after its inputs, but for those that change neither the rows nor their order."""
    for operator in optimized(dataset).post_order_iter():
        if isinstance(operator, IN_MEMORY):
            yield Outline("rows in memory", {}, in_memory=dataset_of(dataset, operator))
        elif isinstance(operator, ops.ReadFiles):
            settings = _settings(operator.scanner) | {"convert": operator.block_udf, "schema": operator.schema}
            if lists_plain_files(operator):
                yield Outline(operator.name, settings, files_of(operator))
            else:
                yield Outline(operator.name, settings | {"paths": operator.input_dependencies[0].paths})
        elif isinstance(operator, ops.Read):
            states = [
                (each.version, [fragment.metadata.to_json() for fragment in each.get_fragments()])
                for _, each in versions.lance_datasets(operator.datasource)
            ]
            files = files_of(operator) if isinstance(operator.datasource, FileBasedDatasource) else None
            yield Outline(
                operator.name, _settings(versions.fields_of(operator.datasource)) | {"versions": states}, files
            )
        elif not (isinstance(operator, ops.ListFiles) or only_moves_blocks(operator)):
            fields = {each.name: getattr(operator, each.name, None) for each in dataclasses.fields(operator)}
            yield Outline(operator.name, _settings(fields))


def frozen_functions(dataset: Any) -> list[str]:
    """The names of the user's `map` and `map_batches` operators that running the Dataset would run."""
    return [
        operator.name
        for operator in dataset._logical_plan.dag.post_order_iter()
        if isinstance(operator, ops.MapRows | ops.MapBatches)
        and not getattr(operator.fn, "__module__", "").startswith("ray.")
    ]


def unrepeatable_operator(dataset: Any) -> str | None:
    """The name of an operator whose blocks Ray may be unable to make again, or None if all are plain tasks.

    A pool's actors end with the Dataset's run, a shuffle gives up its inputs, and a materialised one has no plan.
    """
    for operator in dataset._logical_plan.dag.post_order_iter():
        is_tried_once = (getattr(operator, "ray_remote_args", None) or {}).get("max_retries") == 0
        has_actors = isinstance(getattr(operator, "compute", None), ActorPoolStrategy)
        if is_tried_once or has_actors or not isinstance(operator, _REPEATABLE):
            return str(operator.name)
    return None


def _settings(owner: Any) -> dict[str, Any]:
    fields = owner if isinstance(owner, dict) else vars(owner)
    return {
        name: value
        for name, value in fields.items()
        if name.lstrip("_") not in _NOT_OF_ROWS and not name.endswith("_ref")
    }

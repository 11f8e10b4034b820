"""A Ray Dataset as a source that runs nothing until a step needs it."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from raysample import _ray_plan
from raysample._checks import brief, is_instance
from raysample._ray_plan import Resources
from raysample._warnings import warn
from raysample.data.lazy_dataset import LazyDataset
from raysample.data.operators import FunctionOperator, MapRowBatches, MapRows, Operator, Project
from raysample.data.parsers import parsed_source
from raysample.data.ray_reads import RayParquet, RayRange
from raysample.formats.lance import Lance
from raysample.sources.ray_dataset import hold_dataset
from raysample.sources.source import Source


def from_ray(dataset: Any, *, index: str | os.PathLike[str] | None = None) -> Source:
    """A Ray Dataset as a source whose rows are read and mapped at each draw, so that nothing is materialised.

    The Dataset is a read of Parquet, images, binary files, JSON Lines, WebDataset or Lance, a range, or rows in memory,
    followed by `map`, `map_batches` and column operators. A filter by expression may come before the first function.
    Shuffles are dropped, since the plan shuffles. For anything else there is `prepare`.

    A `map` gets other random numbers at each draw, and the same on any layout. Under a shard's loader, the read and the
    operators run on the cluster, each with its own resources.

    Args:
        dataset: A `ray.data.Dataset`.
        index: A folder or a URI to keep the indexes of tar and JSON Lines files in, if not this user's own folder.
    """
    if not is_instance(dataset, "ray.data", "Dataset"):
        raise ValueError(f"from_ray takes a ray.data.Dataset, not {brief(dataset)}")
    read, *parts = _ray_plan.parts_of(dataset)
    _require_supported([read, *parts])
    lazy = _lazy_read(read, index)
    if not len(lazy):
        raise ValueError("the Dataset has no rows")
    for part in parts:
        if isinstance(part, _ray_plan.Shuffle):
            warn(f"from_ray leaves out {part.name}: the plan's order shuffles the rows")
        elif isinstance(part, _ray_plan.Condition):
            lazy = replace(lazy, source=lazy.source.select(_mask(lazy, part)))
        else:
            lazy = replace(lazy, operators=(*lazy.operators, _operator(part, lazy.operators)))
    operators = lazy.operators
    if operators and isinstance(first := operators[0], Project) and first.projection.keeps(lazy.source.column_names()):
        operators = operators[1:]  # The read has chosen these columns already.
    return replace(lazy, operators=operators) if operators else lazy.source


def _require_supported(parts: list[Any]) -> None:
    """Before any file is read."""
    function = None
    for part in parts:
        if isinstance(part, _ray_plan.Unsupported):
            advice = ", or take the first rows with select(range(n))" if part.name.startswith("limit") else ""
            raise ValueError(
                f"from_ray cannot keep {part.name}, as it must find any row by its number without running the Dataset. "
                f"Run the Dataset up to there once, with raysample.prepare(dataset, uri){advice}"
            )
        if isinstance(part, _ray_plan.Condition) and function:
            raise ValueError(
                f"from_ray cannot keep {part.name} after {function.name}, which it would have to run on every row. "
                "Move the filter before it, or run the Dataset up to there once, with raysample.prepare(dataset, uri)"
            )
        function = function or (part if isinstance(part, _ray_plan.UserFunction) else None)


def _lazy_read(read: Any, index: Any) -> LazyDataset:
    if isinstance(read, _ray_plan.FileRead):
        if isinstance(read.reader, _ray_plan.RowGroupReader):
            return LazyDataset(RayParquet(read), (), (), read.resources)
        source, parser = parsed_source(read, index)
        return LazyDataset(source, (), (parser,), read.resources)
    if isinstance(read, _ray_plan.LanceRead):
        source = Lance(read.uri, read.columns, version=read.version, storage_options=read.storage_options)
    else:
        source = RayRange(read) if isinstance(read, _ray_plan.Numbers) else hold_dataset(read.dataset)
    return LazyDataset(source, (), (), Resources())


def _operator(part: Any, before: tuple[Operator, ...]) -> Operator:
    if isinstance(part, _ray_plan.Projection):
        return Project(part, part.resources)
    turn = sum(isinstance(operator, FunctionOperator) for operator in before)
    return (MapRowBatches if part.takes_batches else MapRows)(part, part.resources, turn)


def _mask(lazy: LazyDataset, condition: _ray_plan.Condition) -> Any:
    tables = lazy.load_columns(condition.columns or lazy.column_names()[-1:])
    mask = np.concatenate([condition.mask(table) for table in tables])
    if not mask.any():
        raise ValueError(f"{condition.name} holds for none of the {len(lazy):,} rows")
    return mask

"""A Dataset's read and operators as plain descriptions, which can be run for any of its rows."""

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray.data
from ray.data import ActorPoolStrategy, DataContext
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.planner.plan_expression.expression_evaluator import eval_expr, eval_projection
from ray.data._internal.planner.plan_expression.expression_visitors import get_column_references
from ray.data._internal.stats import DatasetStats
from ray.data.datasource import PathPartitionParser
from ray.data.expressions import ColumnExpr, StarExpr

from raysample._ray_plan import versions
from raysample._ray_plan.file_reads import Chunk, Files, files_of, scanned, shuffles_files
from raysample._ray_plan.logical import (
    IN_MEMORY,
    SHUFFLES,
    accessor,
    dataset_of,
    only_moves_blocks,
    ops,
    optimized,
)

_DECLARED_READS = {
    "ImageDatasource": "images",
    "BinaryDatasource": "binary",
    "ArrowJSONDatasource": "json",
    "PandasJSONDatasource": "pandas json",
    "WebDatasetDatasource": "webdataset",
}
_PARSER_OPTIONS = ("size", "mode", "decoder", "suffixes", "expand_json", "arrow_json_args", "_include_paths")
_MASK = "__raysample_mask"


@dataclass(frozen=True)
class Resources:
    """Where an operator runs."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """As `ray.remote` takes them."""
    actors: tuple[int, float] | None = None
    """For a pool, the size that it starts with and its largest."""
    most_tasks: int | None = None
    more_options: Callable[[], dict[str, Any]] | None = None


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A `map` or a `map_batches`."""

    name: str
    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    constructor_args: tuple[Any, ...]
    constructor_kwargs: dict[str, Any]
    resources: Resources
    takes_batches: bool
    batch_size: int | None
    batch_format: str | None
    needs_copy: bool


@dataclass(frozen=True, eq=False)
class Projection:
    """Columns that are chosen, renamed or computed from expressions."""

    expressions: list[Any]
    shared: list[Any]
    """Those that several others refer to."""
    resources: Resources

    def __call__(self, block: Any) -> Any:
        return eval_projection(self.expressions, block, common_sub_exprs=self.shared)

    @property
    def name(self) -> str:
        return f"Project({self.expressions!r})"

    def keeps(self, names: list[str]) -> bool:
        """Whether it leaves a table of these columns as it is."""
        return [isinstance(each, ColumnExpr) and each.name for each in self.expressions] == names

    def outputs(self, inputs: list[str]) -> list[str]:
        """The columns that it makes of these."""
        named = [each for each in self.expressions if not isinstance(each, StarExpr)]
        renamed = {each.expr.name for each in named if ray.data.expressions.is_rename_expr(each)}
        kept = [name for name in inputs if name not in renamed] if len(named) < len(self.expressions) else []
        return list(dict.fromkeys([*kept, *(each.name for each in named)]))

    def only(self, names: list[str]) -> tuple["Projection", list[str]]:
        """One that makes just these columns, and the columns that it needs."""
        by_name = {each.name: each for each in self.expressions}
        chosen = [by_name.get(name, ray.data.expressions.col(name)) for name in names]
        needed = {name: None for each in (*self.shared, *chosen) for name in get_column_references(each)}
        shared = {each.name for each in self.shared}
        return replace(self, expressions=chosen), [name for name in needed if name not in shared]


@dataclass(frozen=True, eq=False)
class Condition:
    """A filter by expression."""

    name: str
    expression: Any

    @property
    def columns(self) -> list[str]:
        return get_column_references(self.expression)

    def mask(self, table: Any) -> Any:
        values = accessor(table).fill_column(_MASK, eval_expr(self.expression, table))[_MASK]
        return values.fill_null(False).to_numpy()


class Shuffle(NamedTuple):
    name: str


class Unsupported(NamedTuple):
    """An operator, a read or an option that cannot be run for one row at a time."""

    name: str


class InMemory(NamedTuple):
    dataset: Any


class Numbers(NamedTuple):
    """`range`, or with a shape `range_tensor`."""

    length: int
    column: str
    shape: tuple[int, ...] | None


class LanceRead(NamedTuple):
    uri: str
    columns: list[str] | None
    version: int
    storage_options: Any


@dataclass(frozen=True, eq=False)
class RowGroupReader:
    """Ray's own reader of Parquet, so that partitions, paths and schemas come out as they do in Ray."""

    scanner: Any
    convert: Callable[[Any], Any] | None

    @property
    def schema(self) -> Any:
        schema = self.scanner.read_schema()
        return self.convert(schema.empty_table()).schema if self.convert else schema

    @property
    def options(self) -> dict[str, Any]:
        """Those that change a row's values, beside its columns and its partition."""
        return {"format": self.scanner.parquet_format_kwargs, "convert": self.convert}

    @property
    def shows_paths(self) -> bool:
        return versions.shows_paths(self.scanner)

    def folder_values(self, path: str) -> dict[str, Any]:
        return _partition(self.scanner.partitioning, path)

    def only(self, columns: list[str] | None) -> "RowGroupReader":
        """A reader of these columns, or of all, whichever the Dataset has chosen."""
        return replace(self, scanner=replace(self.scanner, columns=columns and tuple(columns)))

    def read(self, path: str, size: int, group: int) -> Any:
        return pa.concat_tables(scanned(self.scanner, self.convert, [Chunk(path, size, group)]))


@dataclass(frozen=True, eq=False)
class StreamReader:
    """Ray's own parser of a format, for bytes that have been read already."""

    kind: str
    datasource: Any

    @property
    def options(self) -> dict[str, Any]:
        """Those that change a row's values."""
        options = {name: getattr(self.datasource, name, None) for name in _PARSER_OPTIONS}
        partitioning = self.datasource._partitioning
        return options | {"partitions": partitioning and (partitioning.style == "hive", partitioning.field_names)}

    @property
    def decodes_fields_alone(self) -> bool:
        """Of WebDataset: whether a field's value follows from that field alone."""
        return not self.datasource.expand_json and isinstance(self.datasource.decoder, bool | str | None)

    def compression(self, path: str) -> Any:
        return self.datasource.resolve_compression(path, self.datasource._open_stream_args or {})

    def image(self, content: bytes, path: str) -> Any:
        """As Ray's reader makes it. That also builds a block, which takes half as long again and connects to Ray."""
        from PIL import Image, UnidentifiedImageError

        size, mode = self.datasource.size, self.datasource.mode
        try:
            image: Any = Image.open(io.BytesIO(content), formats=versions.IMAGE_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"{path!r} is not an image in a format that read_images decodes") from None
        if size and image.size != (size[1], size[0]):
            image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
        return np.asarray(image.convert(mode) if mode and image.mode != mode else image)

    def blocks(self, stream: Any, path: str) -> Iterator[Any]:
        yield from self.datasource._read_stream(stream, path)

    def with_file_columns(self, row: dict[str, Any], path: str) -> dict[str, Any]:
        """The row with what its file's path says. The value of a partition may be in the file already."""
        added = {key: value for key, value in _partition(self.datasource._partitioning, path).items() if key not in row}
        return row | added | ({"path": path} if self.datasource._include_paths else {})


class FileRead(NamedTuple):
    files: Files
    reader: RowGroupReader | StreamReader
    resources: Resources


def parts_of(dataset: Any) -> list[Any]:
    """A Dataset's read, and then its operators. If one is `Unsupported`, nothing before it is given."""
    operator, parts = optimized(dataset), list[Any]()
    while operator.input_dependencies and not isinstance(operator, ops.ReadFiles):
        if isinstance(part := _operator_part(operator), Unsupported):
            return [part]
        parts[:0] = [part] if part else []
        (operator,) = operator.input_dependencies
    return [*_read_parts(dataset, operator), *parts]


def user_function(arguments: Mapping[str, Any]) -> UserFunction:
    """What Ray Data makes of these arguments of `map_batches`."""
    context = DataContext.get_current().copy()
    empty = ray.data.Dataset(LogicalPlan(ops.InputData([]), context), context, DatasetStats(metadata={}, parent=None))
    return _user_function(empty.map_batches(**arguments)._logical_plan.dag)


def _operator_part(operator: Any) -> Any:
    if isinstance(operator, ops.MapRows | ops.MapBatches):
        is_async = versions.is_async(operator.fn)
        return Unsupported(f"the async {operator.name}") if is_async else _user_function(operator)
    if isinstance(operator, ops.Project):
        if (resources := _resources(operator)).actors or not operator.is_idempotent():
            return Unsupported("an expression that is random, counts rows or calls a class")
        return Projection(operator.exprs, operator.get_common_sub_exprs(), resources)
    if isinstance(operator, ops.Filter) and operator.is_expression_based():
        is_plain = operator.predicate_expr.is_idempotent()
        return Condition(operator.name, operator.predicate_expr) if is_plain else Unsupported(operator.name)
    if isinstance(operator, SHUFFLES):
        return Shuffle(operator.name)
    return None if only_moves_blocks(operator) else Unsupported(operator.name)


def _user_function(operator: Any) -> UserFunction:
    size = getattr(operator, "batch_size", None)
    return UserFunction(
        name=operator.name,
        fn=operator.fn,
        args=tuple(operator.fn_args or ()),
        kwargs=operator.fn_kwargs or {},
        constructor_args=tuple(operator.fn_constructor_args or ()),
        constructor_kwargs=operator.fn_constructor_kwargs or {},
        resources=_resources(operator),
        takes_batches=isinstance(operator, ops.MapBatches),
        batch_size=None if size == "auto" else size,
        batch_format=getattr(operator, "batch_format", None),
        needs_copy=not getattr(operator, "zero_copy_batch", True),
    )


def _resources(operator: Any) -> Resources:
    options, compute = dict(operator.ray_remote_args), operator.compute
    if options.get("scheduling_strategy") == "SPREAD":  # Ray gives it to every read.
        del options["scheduling_strategy"]
    if isinstance(compute, ActorPoolStrategy):
        return Resources(options, (compute.initial_size, compute.max_size), None, operator.ray_remote_args_fn)
    return Resources(options, None, compute.size, operator.ray_remote_args_fn)


def _read_parts(dataset: Any, operator: Any) -> list[Any]:
    """The read, and what Ray has pushed down into it."""
    if isinstance(operator, IN_MEMORY):
        return [InMemory(dataset_of(dataset, operator))]
    shuffles = [Shuffle(f"the shuffle of {operator.name}")] if shuffles_files(operator) else []
    if isinstance(operator, ops.ReadFiles):
        if operator.datasource_name != "ParquetV2":
            return [Unsupported(operator.name)]
        scanner, condition = operator.scanner, versions.pushed_condition(operator)
        whole = replace(scanner, predicate=None, partition_predicate=None, shuffle=None)
        read = FileRead(files_of(operator), RowGroupReader(whole, operator.block_udf), _resources(operator))
        return [read, *shuffles, *_conditions(condition)]
    datasource = operator.datasource
    name = type(datasource).__name__
    if name == "RangeDatasource":
        is_tensor = datasource._block_format == "tensor"
        return [Numbers(datasource._n, datasource._column_name, datasource._tensor_shape if is_tensor else None)]
    if name == "LanceDatasource":
        return [_lance_read(datasource), *_conditions(datasource.get_current_predicate())]
    if name not in _DECLARED_READS:
        return [Unsupported(operator.name)]
    kind, parser = _DECLARED_READS[name], copy.copy(datasource)
    for option in ("fileselect", "filerename", *(() if kind in ("images", "binary") else ("_open_stream_args",))):
        if getattr(datasource, option, None):
            return [Unsupported(f"the {option.replace('_open', 'arrow_open')} of {operator.name}")]
    # A loader's subprocess must not be handed references into Ray's object store.
    parser._paths_ref = parser._file_sizes_ref = parser._source_paths_ref = None
    return [FileRead(files_of(operator), StreamReader(kind, parser), _resources(operator)), *shuffles]


def _lance_read(datasource: Any) -> LanceRead | Unsupported:
    options = dict(datasource.scanner_options)
    columns = options.pop("columns", None)
    (uri, opened), *others = versions.lance_datasets(datasource)
    if others:
        return Unsupported("read_lance of several URIs")
    if options or isinstance(columns, Mapping):
        return Unsupported(f"the option {next(iter(options), 'columns')!r} of read_lance")
    return LanceRead(uri, columns, opened.version, datasource.storage_options)


def _conditions(expression: Any) -> list[Any]:
    return [] if expression is None else [_operator_part(_filter(expression))]


def _filter(expression: Any) -> Any:
    return ops.Filter(predicate_expr=expression, input_dependencies=[ops.InputData([])])


def _partition(partitioning: Any, path: str) -> dict[str, Any]:
    return dict(PathPartitionParser(partitioning)(path)) if partitioning else {}

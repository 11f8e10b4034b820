"""Runs a Dataset in the order of its input, as numbered pieces."""

import copy
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ray.data import ActorPoolStrategy, Datasource, ReadTask
from ray.data._internal.execution.interfaces import TaskContext
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data.block import BlockMetadata
from ray.data.datasource import FileBasedDatasource

from raysample._ray_plan import versions
from raysample._ray_plan.file_reads import Chunk, listed, lists_plain_files, scanned, shuffles_files
from raysample._ray_plan.logical import (
    PLANNERS,
    accessor,
    dataset_of,
    only_moves_blocks,
    ops,
    optimized,
)

_PIECE = "__raysample_piece"
_FEWEST_PIECES, _USUAL_PIECES = 8, 200
_SMALLEST_PIECE, _LARGEST_PIECE = 2**20, 2**26


class OrderedRun:
    """A Dataset as numbered pieces that follow from the data alone. They run in order, from any one on.

    `preserve_order` is not enough for that: Ray packs the row groups of Parquet files into tasks by their sizes, and a
    union takes a block from each input in turn.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._branches = dataset, list(map(_Branch, _branches_of(optimized(dataset))))
        self.pieces = sum(map(len, self._branches))
        self.cuts = [branch.pieces and branch.pieces.cuts for branch in self._branches]
        """Plain values. Two runs of one Dataset have the same pieces if these are equal."""

    def run(self, first: int, consume: Callable[[Any, int, int], bytes]) -> Generator[tuple[int, bytes], None, None]:
        """Call `consume(table, piece, task)` on the cluster for each block, and yield its piece and result in order."""
        start = 0
        for branch in self._branches:
            if first < start + len(branch):
                root = branch.from_piece(max(first - start, 0), self._dataset.context)
                yield from self._results(root, partial(_consumed, consume, start))
            start += len(branch)

    def _results(self, root: Any, consume: Callable[[Any], Any]) -> Iterator[tuple[int, bytes]]:
        dataset = dataset_of(self._dataset, root)
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars &= self.pieces == 1  # Ray's say more of a shuffle than the caller can.
        dataset = dataset.map_batches(consume, batch_size=None, batch_format="pyarrow")
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from ((row["piece"], row["result"]) for row in block.to_pylist())
        finally:
            if dataset._current_executor:
                dataset._current_executor.shutdown(force=True)


def operator_that_mixes_union(dataset: Any) -> str | None:
    """The name of one that takes rows by their position from a union, whose inputs Ray gives it in turns."""
    for operator in optimized(dataset).post_order_iter():
        is_by_position = isinstance(operator, ops.Limit | ops.Zip)
        if is_by_position and any(len(_branches_of(each)) > 1 for each in operator.input_dependencies):
            return str(operator.name)
    return None


def _branches_of(operator: Any) -> list[Any]:
    """Plans whose rows, end to end, are this one's: each input of a union, with the operators that follow it."""
    if isinstance(operator, ops.Union):
        return [branch for each in operator.input_dependencies for branch in _branches_of(each)]
    if _works_by_block(operator) or only_moves_blocks(operator):
        return [operator._with_new_input_dependencies([each]) for each in _branches_of(operator.input_dependencies[0])]
    return [operator]


class _Branch:
    """A plan that is one piece, unless it is a read and operators that work block by block.

    Then each block carries its piece's number through them, in a column that the user's functions never see.
    """

    def __init__(self, root: Any) -> None:
        self._root, self._operators, read = root, list[Any](), root
        while _works_by_block(read) and versions.can_nest(read):
            self._operators.insert(0, read)
            (read,) = read.input_dependencies
        self._read, self.pieces = read, _pieces_of(read)

    def __len__(self) -> int:
        return len(self.pieces.readers) if self.pieces else 1

    def from_piece(self, first: int, context: Any) -> Any:
        if not self.pieces:
            return self._root._apply_transform(_read_in_turn)
        root = _pieces_read(self._read, self.pieces._replace(readers=self.pieces.readers[first:]), first)
        for operator in self._operators:
            root = _keeping_piece(operator, root, context)
        return root


class _Pieces(NamedTuple):
    readers: list[Callable[[], Iterable[Any]]]
    cuts: list[Any]
    """For each, plain values that tell it from a piece of another size."""
    blocks: int
    """How many are wanted. If the pieces are far fewer, Ray splits their blocks so that all CPUs get some."""
    schema: Any


class _PiecesDatasource(Datasource):
    def __init__(self, pieces: _Pieces, first: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pieces, self._first = pieces, first

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray pickles it along with each operator, though only the driver asks it for tasks."""
        return _PiecesDatasource, (self._pieces._replace(readers=[], cuts=[]), self._first)

    def get_name(self) -> str:
        return "InOrder"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        readers, schema = self._pieces.readers, self._pieces.schema
        if self._first is not None:
            readers, schema = [partial(_numbered, read, piece) for piece, read in enumerate(readers, self._first)], None
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(read, unknown, schema=schema) for read in readers]


def _works_by_block(operator: Any) -> bool:
    """An expression that counts rows does so by task, and would count them again after a restart."""
    return type(operator) in PLANNERS and (not isinstance(operator, ops.Project) or bool(operator.is_idempotent()))


def _pieces_of(operator: Any) -> _Pieces | None:
    """None for all but those reads that are known to have an order."""
    if not isinstance(operator, ops.Read | ops.ReadFiles) or shuffles_files(operator):
        return None
    pieces = _pieces_of_files(operator) if isinstance(operator, ops.ReadFiles) else _pieces_of_tasks(operator)
    if not (pieces and pieces.readers):
        return None
    count = len(pieces.readers)
    return pieces._replace(blocks=pieces.blocks if 2 * count <= pieces.blocks else count)


def _pieces_of_files(operator: Any) -> _Pieces | None:
    if not lists_plain_files(operator):
        return None
    chunks, nbytes = _chunks_of(operator)
    count = _piece_count(operator, sum(nbytes))
    numbers = (np.cumsum([0, *nbytes[:-1]]) // max(sum(nbytes) / count, 1)).tolist()
    runs = [[chunk for _, chunk in run] for _, run in groupby(zip(numbers, chunks, strict=False), itemgetter(0))]
    readers: list[Any] = [partial(scanned, operator.scanner, operator.block_udf, run) for run in runs]
    return _Pieces(readers, [(len(run), run[0].group) for run in runs], count, operator.infer_schema())


def _pieces_of_tasks(operator: Any) -> _Pieces | None:
    datasource = operator.datasource
    if isinstance(datasource, FileBasedDatasource):
        datasource = copy.copy(datasource)
        datasource._NUM_THREADS_PER_TASK = 0  # Its threads would take a task's files in turns.
    elif type(datasource).__name__ not in ("RangeDatasource", "LanceDatasource"):
        return None
    size = datasource.estimate_inmemory_data_size()
    count = _piece_count(operator, _USUAL_PIECES * _SMALLEST_PIECE if size is None else size)
    tasks = datasource.get_read_tasks(count)
    cuts = [(task.metadata.num_rows, len(task.metadata.input_files or ())) for task in tasks]
    return _Pieces(tasks, cuts, count, operator.infer_schema())


def _piece_count(operator: Any, nbytes: float) -> int:
    """Much as Ray counts a read's blocks, but without a look at the cluster."""
    usual = min(max(math.ceil(nbytes / _SMALLEST_PIECE), _FEWEST_PIECES), _USUAL_PIECES)
    return max(usual if operator.parallelism == -1 else int(operator.parallelism), math.ceil(nbytes / _LARGEST_PIECE))


def _chunks_of(operator: Any) -> tuple[list[Chunk], list[int]]:
    """The files in their order, as a scanner takes them, and the bytes of each. Large Parquet files come by row group.

    Ray's own listing of row groups would start eight actors.
    """
    files, chunks, nbytes = listed(operator), list[Chunk](), list[int]()
    total, filesystem = sum(size for _, size in files), operator.input_dependencies[0].filesystem
    largest = 2 * total / _piece_count(operator, total) if operator.datasource_name == "ParquetV2" else math.inf
    for path, size in files:
        groups = pq.read_metadata(path, filesystem=filesystem).num_row_groups if size > largest else 0
        parts: Sequence[int | None] = range(groups) or [None]
        chunks += [Chunk(path, size, part) for part in parts]
        nbytes += [size // len(parts)] * len(parts)
    return chunks, nbytes


def _read_in_turn(operator: Any) -> Any:
    pieces = _pieces_of(operator)
    return _pieces_read(operator, pieces, None) if pieces else operator


def _pieces_read(operator: Any, pieces: _Pieces, first: int | None) -> Any:
    datasource, count = _PiecesDatasource(pieces, first), len(pieces.readers)
    blocks = count if first else pieces.blocks
    return ops.Read(datasource, datasource, blocks, count, dict(operator.ray_remote_args), operator.compute)


def _numbered(read: Callable[[], Iterable[Any]], piece: int) -> Iterator[Any]:
    return _with_piece(read(), piece)


def _with_piece(blocks: Iterable[Any], piece: int) -> Iterator[Any]:
    return (accessor(block).fill_column(_PIECE, piece) for block in blocks if accessor(block).num_rows())


def _without_piece(block: Any) -> tuple[Any, int]:
    if _PIECE not in accessor(block).column_names():
        return block, 0
    pieces = np.asarray(block[_PIECE])
    if pieces[0] != pieces[-1]:
        raise RuntimeError("Ray has joined the blocks of two read tasks, which raysample does not expect")
    return accessor(block).drop([_PIECE]), int(pieces[0])


def _keeping_piece(operator: Any, upstream: Any, context: Any) -> Any:
    """The operator, run by Ray's own code on one block at a time."""
    planned = PLANNERS[type(operator)](operator, [InputDataBuffer(context, [])], context)
    transformer, is_class = planned.get_map_transformer(), isinstance(operator.compute, ActorPoolStrategy)
    keeping = ops.MapBatches(
        _Transforming if is_class else _Transforming(transformer).__call__,
        input_dependencies=[upstream],
        can_modify_num_rows=True,
        batch_format=None,
        fn_constructor_args=(transformer, True) if is_class else None,
        compute=operator.compute,
        ray_remote_args=dict(operator.ray_remote_args),
        ray_remote_args_fn=operator.ray_remote_args_fn,
    )
    object.__setattr__(keeping, "_name", operator.name)
    return keeping


class _Transforming:
    def __init__(self, transformer: Any, is_in_actor: bool = False) -> None:
        self._transformer = transformer
        self._instances = versions.build_classes(transformer) if is_in_actor else {}

    def __call__(self, numbered: Any) -> Iterator[Any]:
        block, piece = _without_piece(numbered)
        made = versions.transformed(self._transformer, self._instances, block, TaskContext.get_current())
        yield from _with_piece(made, piece)


def _consumed(consume: Callable[[Any, int, int], bytes], start: int, numbered: Any) -> Any:
    table, piece = _without_piece(numbered)
    task: Any = TaskContext.get_current()
    piece += start
    return pa.table({"piece": [piece], "result": pa.array([consume(table, piece, task.task_idx)], pa.large_binary())})

"""Ray Datasets as sources."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raysample import _ray_internals, _ray_plan
from raysample._arrays import Array
from raysample._warnings import warn
from raysample.sources.columns import column_lengths, only_columns
from raysample.sources.source import Source
from raysample.sources.table import ArrowReader

_PIECE_BYTES = 512 * 2**20
_MARGIN = 1.25
NODE_SECONDS = 1200
"""The limit on a wait for work that may need a new node. An autoscaler takes many minutes to start one with a large
image, and Ray Train gives the other ranks' collectives half an hour."""


@dataclass(frozen=True, eq=False)
class HeldDataset(Source):
    """A Dataset's rows as a few large Arrow tables in the object store, put there by the driver.

    Ray recomputes a block whose node is lost, which needs a free CPU and gives other values under the same reference
    if a `map` is random. These copies have no lineage and live on the driver's node, so they last as long as the job.
    """

    pieces: tuple[Any, ...]
    length: int
    nbytes: int

    def __len__(self) -> int:
        return self.length

    def open_reader(self) -> ArrowReader:
        _check_room(self.nbytes)
        return ArrowReader(fetch(list(self.pieces)))

    def row_lengths(self, column: str) -> Array:
        return np.concatenate([column_lengths(table, column) for table in fetch(list(self.pieces))])

    def load_columns(self, names: list[str]) -> Iterator[Any]:
        return (only_columns(table, names) for table in fetch(list(self.pieces)))


def hold_dataset(dataset: Any) -> HeldDataset:
    """Run a Dataset, with its rows in the same order as in any other job, and keep the result."""
    _refuse_early(dataset)
    warn_of_frozen(dataset)
    materialized = materialize_in_order(dataset)
    _check_room(materialized.size_bytes() or 0)
    pieces, length, nbytes = [], 0, 0
    for table in _large_tables(_ray_internals.arrow_blocks(materialized)):
        pieces.append(ray.put(table))
        length += table.num_rows
        nbytes += table.nbytes
    return HeldDataset(tuple(pieces), length, nbytes)


def warn_of_frozen(dataset: Any) -> None:
    if names := _ray_plan.frozen_functions(dataset):
        warn(
            f"this Dataset is run once, now, so {' and '.join(names)} will give each row the same result in every "
            "epoch, random or not. To run it at each draw, pass raysample.from_ray(dataset). To run it once for all "
            "jobs, pass raysample.prepare(dataset, uri). If this is what you want, pass dataset.materialize()"
        )


def _refuse_early(dataset: Any) -> None:
    """Only what is clearly too large, as this is an estimate. Functions may make rows smaller, so they get a trial."""
    room = _MARGIN * object_store_bytes()
    if (size := _ray_plan.read_size(dataset)) is None or size.nbytes <= room:
        return
    nbytes = size.nbytes
    if size.sample is not None:
        sample = size.sample.materialize()
        keeps_rows = sample.count() == _ray_plan.SAMPLE_ROWS
        nbytes = size.rows * sample.size_bytes() // _ray_plan.SAMPLE_ROWS if keeps_rows else 0
    if nbytes > room:
        _check_room(nbytes, "would take about")


def materialize_in_order(dataset: Any) -> Any:
    """Without `preserve_order`, blocks land in the order in which their tasks happen to finish."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        return dataset.materialize()
    finally:
        options.preserve_order = before


def fetch(blocks: list[Any]) -> list[Any]:
    """`ray.get`, with a time limit."""
    try:
        return ray.get(blocks, timeout=NODE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise RuntimeError(
            f"waited {NODE_SECONDS} s for {len(blocks)} blocks of a Ray Dataset: "
            "this node's object store may be full, or the cluster has no free CPU to rebuild lost blocks"
        ) from None
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), ValueError | RuntimeError):
            raise cause from None
        raise RuntimeError(f"blocks of a Ray Dataset are lost, and Ray could not rebuild them: {error}") from error


def common_schema(schemas: list[Any]) -> Any:
    """The schema that all blocks are given: otherwise a row's types would depend on which block it fell into."""
    distinct: list[Any] = []
    for schema in schemas:
        if not any(schema.equals(known) for known in distinct):
            distinct.append(schema.remove_metadata())
    if len(distinct) == 1:
        return distinct[0]
    try:
        return _ray_internals.concat_blocks([_no_rows(schema) for schema in distinct]).schema
    except Exception as error:
        raise ValueError(
            f"the Dataset's blocks have column types that cannot be joined ({error.__cause__ or error}): "
            "give each column one type, with map_batches"
        ) from error


def conformed(table: Any, schema: Any) -> Any:
    """A block in the schema from `common_schema`."""
    if not table.schema.equals(schema):
        table = _ray_internals.concat_blocks([_no_rows(schema), table]).select(schema.names)
    return table.replace_schema_metadata()


def _no_rows(schema: Any) -> Any:
    return pa.table([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def _large_tables(blocks: list[Any]) -> Iterator[Any]:
    """Join neighbouring blocks: the cost of gathering a batch grows with the number of tables it touches."""

    def tables() -> Iterator[Any]:
        found = (_ray_internals.block_as_arrow(fetch([block])[0]) for block in blocks)
        return (table for table in found if table.num_rows)

    if not (schemas := [table.schema for table in tables()]):
        return
    schema = common_schema(schemas)
    waiting: list[Any] = []
    nbytes = 0
    for table in tables():
        if waiting and nbytes + table.nbytes > _PIECE_BYTES:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, nbytes = [], 0
        waiting.append(conformed(table, schema))
        nbytes += table.nbytes
    yield pa.concat_tables(waiting).combine_chunks()


def object_store_bytes() -> float:
    """The size of this node's object store."""
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)  # type: ignore[no-untyped-call]
    return float(node["Resources"].get("object_store_memory", "inf"))


def _check_room(nbytes: int, takes: str = "takes") -> None:
    if nbytes > (room := object_store_bytes()):
        raise ValueError(
            f"the Dataset {takes} {nbytes / 2**20:,.0f} MiB and this node's object store holds {room / 2**20:,.0f} "
            "MiB, but this order needs all of it on the driver's node and each worker's. Read it as it is needed, with "
            "raysample.from_ray(dataset), or write it once, with raysample.prepare(dataset, uri). Or else use "
            "BlockShuffle, which holds a few blocks at a time, or give the nodes more object_store_memory"
        )

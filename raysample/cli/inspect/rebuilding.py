"""Makes a run's plan again from its records, and from the copies of its rows if it kept any."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import raysample as rs
from raysample.batching.batcher import Batcher
from raysample.cli.inspect.records import Records
from raysample.cli.inspect.stored_sampler import StoredSampler
from raysample.order.orders import Order
from raysample.plan.descriptions import read_description, write_description
from raysample.plan.plan import compiled_of, with_history
from raysample.plan.resume import fresh, obstacle
from raysample.plan.spec import KINDS, PlanSpec
from raysample.plan.state import describe
from raysample.sources.table import ArrowSource

ROWS_FOLDER = "rows"
"""A Parquet file in this folder of a run stands for a source whose fingerprint it has."""

_ORDERS: dict[str, Callable[..., Order]] = {
    "Shuffle": rs.Shuffle,
    "InOrder": rs.InOrder,
    "BlockShuffle": rs.BlockShuffle,
}
_MIXES = {kind: by_step for by_step, kind in KINDS.items()}


def rebuild(records: Records) -> rs.Plan:
    """Over ranges where the rows are not at hand. Raises ValueError if the order depends on more than is known."""
    with warnings.catch_warnings(action="ignore"):  # They would be about the stand-ins.
        return _rebuilt(records)


def _rebuilt(records: Records) -> rs.Plan:
    spec, sampler = records.spec, StoredSampler.of(records.spec)
    if not sampler and spec.properties.get("kind") not in _MIXES:
        raise ValueError(f"its order is {spec.properties.get('kind')!r}, which only its own code can compute")
    if records.leased is None and records.state and records.state.plan.get("schedule"):
        raise ValueError("it has a schedule, which a checkpoint outside its run's folder does not hold")
    data = _kept_rows(records)
    # Only the stepper is taken from this plan. The seed, the batch, the weights and the schedule are the run's.
    compiled = compiled_of(_ported(sampler, records, data) if sampler else _native(spec, data))
    if problem := obstacle(describe(spec, {}), describe(compiled.spec, {})):
        raise ValueError(problem)
    return with_history(replace(compiled, spec=spec), fresh(spec, compiled.stepper))


def _ported(sampler: StoredSampler, records: Records, data: dict[str, Any]) -> rs.Plan:
    spec = records.spec
    sources = {name: data.get(name, range(spec.properties[f"{name}.length"])) for name in spec.names}
    order = sampler.order(spec, records.fingerprints, sources)
    return rs.Plan(order, spec.settings.batch, drop_last=spec.properties["drop_last"])


def _native(spec: PlanSpec, data: dict[str, Any]) -> rs.Plan:
    properties = spec.properties
    orders = {name: _order(name, data.get(name), properties) for name in spec.names}
    by_step, batching = _MIXES[properties["kind"]], read_description(properties["batching"])
    # The sources of inner mixes have their full names and weights in the spec, so a flat mix draws the same.
    whole = orders[spec.names[0]] if by_step is None else rs.Mix(orders, one_source_per_step=by_step)
    options = {"drop_last": properties["drop_last"], "distinct": batching.get("distinct", False)}
    return rs.Plan(whole, _batch(batching, spec, data), **options)


def _order(name: str, table: Any, properties: dict[str, Any]) -> Order:
    """The one whose description is the run's. That has a digest of any labels, so each column may be tried."""
    stored = properties[f"{name}.order"]
    described = read_description(stored)
    kind, *copies = described["name"].split(" x ")
    source = range(properties[f"{name}.length"]) if table is None else table
    candidates: list[Callable[[], Order]] = []
    if kind in _ORDERS:
        options = {key: described[key] for key in ("lanes", "window") if key in described and kind == "BlockShuffle"}
        candidates = [partial(_ORDERS[kind], source, **options)]
    elif kind == "Groups" and table is not None:
        candidates = [partial(rs.Groups, table, column, described.get("k", 0)) for column in table.column_names]
    for make in candidates:
        with suppress(ValueError, pa.ArrowException):  # The column holds no labels.
            order = reduce(rs.Repeat, map(int, copies), make())
            if write_description(order.index_map) == stored:
                return order
    raise ValueError(f"the order of source {name!r} is {stored}, which depends on more than its length")


def _batch(batching: dict[str, Any], spec: PlanSpec, data: dict[str, Any]) -> Any:
    kind, stored, window = batching["name"], spec.properties["batching"], spec.properties.get("window")
    if kind == "rows":
        return batching.get("group_size", 1)
    makers: dict[str, Callable[[Any], Batcher]] = {
        "Tokens": lambda columns: rs.Tokens(spec.settings.batch, columns, window=window, too_long="alone"),
        "Packed": lambda columns: rs.Packed(
            1, batching["length"], columns, too_long=batching.get("too_long", "split"), window=window
        ),
        "Buckets": lambda columns: rs.Buckets(columns, 1, window=window),
    }
    if kind not in makers:
        raise ValueError(f"its batch is {stored}, which only its own code can compute")
    columns = {name: _fitting_column(makers[kind], name, table, spec) for name, table in data.items()}
    if any(columns.get(name) is None for name in spec.names):
        needs = "the bucket of every row, and each bucket's size" if kind == "Buckets" else "the length of every row"
        raise ValueError(f"its batch is {stored}, which depends on {needs}")
    return makers[kind](columns)


def _fitting_column(make: Callable[[Any], Batcher], name: str, table: Any, spec: PlanSpec) -> str | None:
    """The one of which a batcher says what the run's said."""
    for column in table.column_names:
        with suppress(ValueError, pa.ArrowException):  # It holds no lengths, or no labels.
            found = make(column).for_sources({name: ArrowSource(table)}).describe_rows(name, len(table))
            if all(spec.properties.get(f"{name}.{key}") == value for key, value in found.items()):
                return str(column)
    return None


def _kept_rows(records: Records) -> dict[str, Any]:
    """By fingerprint and not by name, so that rows from before or after a change of the data are never shown."""
    wanted = {name: records.spec.properties[f"{name}.length"] for name in records.spec.names}
    found: dict[str, Any] = {}
    for info in (records.run / ROWS_FOLDER).listing().values():
        if not (info.is_file and info.extension == "parquet"):
            continue
        with suppress(OSError, pa.ArrowException), records.run.filesystem.open_input_file(info.path) as stream:
            file = pq.ParquetFile(stream)
            if file.metadata.num_rows in wanted.values():
                table = file.read()
                fingerprint = ArrowSource(table).open_reader().fingerprint()
                found |= {name: table for name in wanted if records.fingerprints.get(name) == fingerprint}
    return found

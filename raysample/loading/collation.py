"""Makes one batch of the rows that were read from each source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate

from raysample._arrays import Array, Ints
from raysample._checks import brief
from raysample.sources.columns import join_columns, join_tables, objects
from raysample.sources.source import Columns


class Part(NamedTuple):
    """One source's rows of a batch."""

    name: str
    is_table: bool
    rows: Any


class Collation(Protocol):
    @property
    def takes_arrow(self) -> bool:
        """Whether tables are to be read as Arrow, and not as `Columns`."""

    def __call__(self, parts: Sequence[Part], order: Ints | None) -> Any:
        """The batch of the parts put end to end, and then taken in `order` if there are several."""


@dataclass(frozen=True)
class BySample:
    """torch's convention: `collate_fn` takes a list of samples. A table's row is a dict."""

    collate_fn: Callable[[Any], Any]
    takes_arrow = False

    def __call__(self, parts: Sequence[Part], order: Ints | None) -> Any:
        lists = [_samples(part.rows) if part.is_table else part.rows for part in parts]
        if order is None:
            return self.collate_fn(lists[0])  # Untouched, because a dataset's `__getitems__` may return a whole batch.
        for part, rows in zip(parts, lists, strict=True):
            if not isinstance(rows, list | np.ndarray | torch.Tensor):
                raise ValueError(
                    f"source {part.name!r} is in a mix, so its __getitems__ must return a list of samples, "
                    f"not a {type(rows).__name__}"
                )
        samples = [sample for rows in lists for sample in rows]
        return self.collate_fn([samples[position] for position in order.tolist()])


@dataclass(frozen=True)
class ByColumn:
    """Ray's convention: `finish` takes a dict of numpy arrays, or an Arrow table."""

    finish: Callable[[Any], Any]
    takes_arrow: bool = False

    def __call__(self, parts: Sequence[Part], order: Ints | None) -> Any:
        pieces = [part.rows if part.is_table else self._from_samples(part) for part in parts]
        if order is None:
            return self.finish(pieces[0] if self.takes_arrow else _dense(pieces[0]))
        names = [sorted(piece.column_names if self.takes_arrow else piece) for piece in pieces]
        for part, found in zip(parts, names, strict=True):
            if found != names[0]:
                raise ValueError(
                    f"source {parts[0].name!r} has the columns {names[0]} and source {part.name!r} has {found}, "
                    "so they cannot share a batch: give them the same columns, pass loader() a collate_fn, "
                    "or mix with one_source_per_step"
                )
        return self.finish(join_tables(pieces, order) if self.takes_arrow else _dense(join_columns(pieces, order)))

    def _from_samples(self, part: Part) -> Any:
        first = part.rows[0]
        if not isinstance(first, Mapping):
            raise ValueError(
                f"rows of source {part.name!r} must be dicts to become columns, but one is {brief(first)}: "
                "make them dicts, or pass loader() a collate_fn"
            )
        columns = _dense({name: objects([sample[name] for sample in part.rows]) for name in first})
        return pa.table({name: _to_arrow(column) for name, column in columns.items()}) if self.takes_arrow else columns


def default_collation(collate_fn: Callable[[Any], Any] | None, has_tables: bool) -> Collation:
    if collate_fn is None and has_tables:
        return ByColumn(to_tensors)
    return BySample(collate_fn or default_collate)


def to_tensors(columns: Columns) -> dict[str, Any]:
    """A tensor for each column of numbers of one shape, a list of tensors if the shapes differ, and else a list."""
    return {name: _to_tensor(column) for name, column in columns.items()}


def _to_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    return [_to_tensor(item) for item in value] if value.dtype.kind in "OSU" else value


def _samples(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _dense(columns: Columns) -> Columns:
    return {name: _stacked(column) for name, column in columns.items()}


def _stacked(column: Array) -> Array:
    """A column of objects as an array of numbers if it can be one, or else with arrays for its lists of numbers."""
    if column.dtype != object or not isinstance(column[0], Number | np.generic | np.ndarray | torch.Tensor | list):
        return column
    try:
        arrays = [
            _stacked(value) if isinstance(value, np.ndarray) and value.size else np.asarray(value) for value in column
        ]
    except (TypeError, ValueError):  # Ragged lists, or a dtype that numpy lacks.
        return column
    if not all(array.dtype.kind in "biufc" for array in arrays):
        return column
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else objects(arrays)


def _to_arrow(column: Array) -> Any:
    return pa.array(
        [value.tolist() if isinstance(value, np.ndarray) else value for value in column]
        if column.ndim > 1 or column.dtype == object
        else column
    )

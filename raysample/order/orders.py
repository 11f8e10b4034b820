"""Orders over one source."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raysample._arrays import Ints
from raysample._checks import brief, whole
from raysample._warnings import warn
from raysample.order.index_map import IndexMap
from raysample.order.permutation import permute
from raysample.sources.adapt import as_source
from raysample.sources.source import Blocks, Source


@dataclass(frozen=True, eq=False, init=False)
class Order:
    """A source, and the `IndexMap` that says in which order its rows come. A `Plan` or a `Mix` takes one."""

    source: Source
    index_map: IndexMap

    def __init__(self, source: Any, index_map: IndexMap) -> None:
        if not isinstance(index_map, IndexMap):
            raise ValueError(f"an Order takes an instance of a subclass of IndexMap, not {brief(index_map)}")
        vars(self).update(source=checked_source(source), index_map=index_map)


@dataclass(frozen=True)
class ShuffleMap(IndexMap):
    length: int

    rows_by_length = staticmethod(permute)

    def __len__(self) -> int:
        return self.length

    def describe(self) -> dict[str, Any]:
        return {"name": "Shuffle"}

    def rows(self, positions: Ints, key: int) -> Ints:
        return permute(positions, self.length, key)

    def of_rows(self, start: int, stop: int) -> IndexMap:
        return ShuffleMap(stop - start)


@dataclass(frozen=True)
class IdentityMap(IndexMap):
    length: int

    rows_by_length = staticmethod(lambda positions, lengths, keys: positions)
    is_shuffled = False

    def __len__(self) -> int:
        return self.length

    def describe(self) -> dict[str, Any]:
        return {"name": "InOrder"}

    def rows(self, positions: Ints, key: int) -> Ints:
        return np.array(positions)

    def of_rows(self, start: int, stop: int) -> IndexMap:
        return IdentityMap(stop - start)


class Shuffle(Order):
    """Every row once a pass, in a new order each pass. The order depends on the length and the plan's seed alone."""

    def __init__(self, source: Any) -> None:
        source = checked_source(source)
        if blocks := source.blocks():
            _warn_of_thrashing(blocks)
        super().__init__(source, ShuffleMap(len(source)))


class InOrder(Order):
    """Rows 0, 1, 2, ... in every pass."""

    def __init__(self, source: Any) -> None:
        source = checked_source(source)
        super().__init__(source, IdentityMap(len(source)))


def _warn_of_thrashing(blocks: Blocks) -> None:
    if (nbytes := int(blocks.nbytes.sum())) > blocks.cache_bytes and len(blocks.nbytes) > 1:
        warn(
            f"a full shuffle of {nbytes / 2**20:,.1f} MiB through a cache of {blocks.cache_bytes / 2**20:,.1f} MiB "
            "will fetch the same blocks again for every batch: use BlockShuffle, or raise cache_bytes"
        )


def checked_source(data: Any) -> Source:
    if isinstance(data, Order):
        raise ValueError(f"{type(data).__name__} is already an order: pass its source, or use it as it is")
    source = as_source(data)
    whole("a source's length", len(source))
    return source


def as_order(name: str, data: Any) -> Order:
    """A bare source is shuffled."""
    try:
        order = data if isinstance(data, Order) else Shuffle(data)
    except ValueError as error:
        raise ValueError(f"source {name!r}: {error}") from error
    if not len(order.source):
        raise ValueError(f"source {name!r} is empty: leave it out, or check the path or filter that made it")
    whole(f"the length of the index map of source {name!r}", len(order.index_map), 1)
    return order

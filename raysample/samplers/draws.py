"""One reader's pass over a `ConcatDataset`: which dataset comes next, and which of its rows."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

_END = object()
_GENERATOR_WORDS = 624


class Random(Protocol):
    """A `RandomState`, or the module `numpy.random` for the global one."""

    def random_sample(self) -> float: ...
    def shuffle(self, x: Any, /) -> None: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> None: ...


def private_random(seed: int, number: int, worker: int, workers: int) -> np.random.RandomState:
    """The generator of pass `number` in one of `workers` loader workers, or with 0 workers in the main process."""
    return np.random.RandomState([seed, number, worker, workers] if number or workers else seed)


def plain(state: Any) -> list[Any]:
    """A legacy generator's state as JSON can hold it. `set_state` takes it back as a tuple."""
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in state]


class Shuffled:
    """Rows that are shuffled anew by each `iter()`."""

    def __init__(self, rows: range, random: Random) -> None:
        self._rows, self._random = rows, random
        self._origin: Any = None

    def __iter__(self) -> Iterator[int]:
        # To repeat the shuffle later, keep the smaller of the order and the generator that made it.
        large = len(self._rows) > _GENERATOR_WORDS
        before = self._random.get_state() if large else None
        order = self._shuffled(self._random)
        self._origin = before if large else order
        return iter(order.data)

    def origin(self) -> list[Any]:
        """Plain data from which `again` repeats the latest order."""
        return plain(self._origin) if isinstance(self._origin, tuple) else list(self._origin.data)

    def again(self, origin: Sequence[Any]) -> Iterator[int]:
        if len(self._rows) <= _GENERATOR_WORDS:
            self._origin = order = np.array(origin, np.int64)
            return iter(order.data)
        self._origin, random = tuple(origin), np.random.RandomState(0)
        random.set_state(self._origin)
        return iter(self._shuffled(random).data)

    def _shuffled(self, random: Random) -> np.ndarray[Any, Any]:
        rows = self._rows
        order = np.arange(rows.start, rows.stop, rows.step, dtype=np.int32 if rows.stop < 2**31 else np.int64)
        random.shuffle(order)
        return order


class Draws:
    """Endless (part number, item) pairs. Parts are chosen by `shares`, or in turn if that is None.

    Random numbers are taken one at a time, when they are due, since others may draw from the same generator.
    """

    def __init__(
        self,
        parts: Sequence[Iterable[Any]],
        shares: Sequence[float] | None,
        random: Random,
        snapshot: Mapping[str, Any] | None = None,
    ) -> None:
        self._parts, self._shares, self._random = parts, shares, random
        self._taken: list[int] = list(snapshot["taken"]) if snapshot else [0] * len(parts)
        self._last: int = snapshot["last"] if snapshot else -1
        origins: list[Any] = snapshot["origins"] if snapshot else [None] * len(parts)
        self._readers = [
            each.again(origin) if snapshot and isinstance(each, Shuffled) else iter(each)
            for each, origin in zip(parts, origins, strict=True)
        ]
        for reader, taken in zip(self._readers, self._taken, strict=True):
            collections.deque(itertools.islice(reader, taken), maxlen=0)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        readers, taken = self._readers, self._taken
        drawn = {number for number in range(len(readers)) if self._shares is None or self._shares[number] > 0}
        empty: set[int] = set()
        for number in self._choices():
            item = next(readers[number], _END)
            if item is not _END:
                taken[number] += 1
                self._last = number
                yield number, item
                continue
            (empty.discard if taken[number] else empty.add)(number)
            readers[number], taken[number] = iter(self._parts[number]), 0
            if empty >= drawn and not any(taken):
                raise nothing_to_draw(sorted(drawn))

    def snapshot(self) -> dict[str, Any]:
        """Where each part stands, as plain data. It leaves out the generator."""
        origins = [each.origin() if isinstance(each, Shuffled) else None for each in self._parts]
        return {"taken": list(self._taken), "last": self._last, "origins": origins}

    def _choices(self) -> Iterator[int]:
        if self._shares is None:
            return itertools.islice(itertools.cycle(range(len(self._parts))), self._last + 1, None)
        # The arithmetic of numpy's `choice`, without the checks that it repeats at every call.
        bounds = np.cumsum(self._shares)
        samples = itertools.starmap(self._random.random_sample, itertools.repeat(()))
        return map(bisect.bisect_right, itertools.repeat((bounds / bounds[-1]).tolist()), samples)


def nothing_to_draw(numbers: Sequence[int]) -> ValueError:
    return ValueError(
        f"Only the datasets {list(numbers)} can be drawn, and this rank and loader worker hold no row of them. "
        "Use fewer ranks or loader workers, or give a positive probability to a larger dataset."
    )

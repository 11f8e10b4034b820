"""A source that each worker builds for itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raysample._arrays import Array
from raysample._checks import brief, whole
from raysample._default_device import cpu_as_default
from raysample.sources.adapt import as_source
from raysample.sources.fingerprint import digest
from raysample.sources.source import Reader, ReaderWrapper, Source


@dataclass(frozen=True, eq=False, init=False)
class Recipe(Source):
    """A source that is built on each worker, such as a dataset over files on the worker's own disk.

    Args:
        build: Takes no argument and returns a map-style dataset or an Arrow table.
        length: How many rows it will have. Without it, `build` is called once here to find out.
        fingerprint: A string that names this version of the data, or a function from the built dataset to one.
            It is compared between ranks and with a saved state, together with the digest that any source gets.
    """

    build: Callable[[], Any]
    length: int
    fingerprint: str | Callable[[Any], str] | None

    def __init__(
        self,
        build: Callable[[], Any],
        length: int | None = None,
        fingerprint: str | Callable[[Any], str] | None = None,
    ) -> None:
        if not callable(build):
            raise ValueError(f"a Recipe needs a function that builds the dataset, not {brief(build)}")
        if not (fingerprint is None or isinstance(fingerprint, str) or callable(fingerprint)):
            raise ValueError(f"fingerprint must be a string or a function of the dataset, not {brief(fingerprint)}")
        length = len(as_source(_built(build))) if length is None else whole("a Recipe's length", length)
        vars(self).update(build=build, length=length, fingerprint=fingerprint)

    def __len__(self) -> int:
        return self.length

    def open_reader(self) -> Reader:
        data = _built(self.build)
        source = as_source(data)
        if len(source) != self.length:
            raise ValueError(f"its Recipe says length={self.length:,}, but built {len(source):,} rows here")
        label = self.fingerprint(data) if callable(self.fingerprint) else self.fingerprint
        return source.open_reader() if label is None else _LabelledReader(source.open_reader(), str(label))

    def row_lengths(self, column: str) -> Array:
        return as_source(_built(self.build)).row_lengths(column)

    def load_columns(self, names: list[str]) -> Iterator[Any]:
        return as_source(_built(self.build)).load_columns(names)


def _built(build: Callable[[], Any]) -> Any:
    with cpu_as_default():
        return build()


class _LabelledReader(ReaderWrapper):
    def __init__(self, reader: Reader, label: str) -> None:
        super().__init__(reader)
        self._label = label

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its own reference to the dataset, which would travel a second time, and whole."""
        return _LabelledReader, (self.reader, self._label)

    def fingerprint(self) -> str:
        return f"{self._label[:64]}/{digest(self._label, self.reader.fingerprint())}"

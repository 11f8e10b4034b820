"""A source that each worker builds for itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raysample._arrays import Array
from raysample._checks import brief, whole
from raysample.sources.adapt import as_source
from raysample.sources.fingerprint import digest
from raysample.sources.source import Reader, Source


@dataclass(frozen=True, eq=False, init=False)
class Recipe:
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
        length = as_source(build()).length if length is None else whole("a Recipe's length", length)
        vars(self).update(build=build, length=length, fingerprint=fingerprint)

    def open_reader(self) -> Reader:
        return self._open()[0]

    def row_lengths(self, column: str) -> Array:
        return as_source(self.build()).row_lengths(column)

    def _open(self) -> tuple[Reader, str | None]:
        data = self.build()
        source = as_source(data)
        if source.length != self.length:
            raise ValueError(f"its Recipe says length={self.length:,}, but built {source.length:,} rows here")
        label = self.fingerprint(data) if callable(self.fingerprint) else self.fingerprint
        return source.open_reader(), None if label is None else str(label)


def open_sources(sources: Mapping[str, Source]) -> tuple[dict[str, Reader], dict[str, str | None]]:
    """Open sources in this process. Returns the reader and the fingerprint of each."""
    readers, fingerprints = {}, {}
    for name, source in sources.items():
        try:
            readers[name], label = source._open() if isinstance(source, Recipe) else (source.open_reader(), None)
        except ValueError as error:
            raise ValueError(f"source {name!r}: {error}") from error
        found = readers[name].fingerprint()
        fingerprints[name] = found if label is None else f"{label[:64]}/{digest(label, found)}"
    return readers, fingerprints

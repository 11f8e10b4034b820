"""Turns what a user passes as data into a `Source`, and opens a plan's sources."""

import os
from collections.abc import Mapping
from typing import Any

from raysample._checks import LARGEST, brief, is_instance
from raysample._default_device import cpu_as_default
from raysample.sources.memmaps import Portable
from raysample.sources.sequence import SequenceReader, SequenceSource
from raysample.sources.source import Reader, Source


def source(data: Any) -> Source:
    """Give a dataset, a table or a list the views: `column`, `select`, `filter`, `split`, `map` and `random_map`."""
    return as_source(data)


def as_source(data: Any) -> Source:
    """Adapt `data`. A Ray Dataset is materialised here; nothing else is read."""
    if is_instance(data, "ray.data", "Dataset"):
        from raysample.sources.ray_dataset import hold_dataset

        return hold_dataset(data)
    if any(is_instance(data, *kind) for kind in _TABLES):
        from raysample.sources.table import ArrowSource

        return ArrowSource.of(data)
    if is_instance(data, "pandas", "Series"):
        data = data.tolist()  # Its `[i]` goes by label, and row i is the i-th.
    if isinstance(data, Source):
        return data
    if isinstance(data, str | bytes | os.PathLike):
        raise ValueError(
            f"{brief(data)} is a path or text, not a source: open it first, as with rs.read_table or rs.Parquet"
        )
    if isinstance(data, Mapping) and 0 not in data and len(data):
        raise ValueError(f"a dict with keys {brief(list(data))} is not a source: to mix sources, pass Mix({{...}})")
    if is_instance(data, "torch.utils.data", "IterableDataset") or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise ValueError(
            f"a {type(data).__name__} is not a source, because its rows cannot be read by number: "
            "pass something with len() and [i], an Arrow table, a ray.data.Dataset, a Recipe, "
            "or an instance of a subclass of raysample.protocols.Source"
        )
    return SequenceSource(Portable(data), _length(data), _reader_class(data))


def open_sources(sources: Mapping[str, Source]) -> tuple[dict[str, Reader], dict[str, str | None]]:
    """Open sources in this process. Returns the reader and the fingerprint of each."""
    readers = {}
    for name, each in sources.items():
        try:
            with cpu_as_default():
                readers[name] = each.open_reader()
        except ValueError as error:
            raise ValueError(f"source {name!r}: {error}") from error
    return readers, {name: reader.fingerprint() for name, reader in readers.items()}


def _reader_class(data: Any) -> type[SequenceReader]:
    # Not a subclass, which may transform its rows.
    if type(data).__name__ == "TensorDataset" and type(data).__module__.startswith("torch."):
        from raysample.sources.tensors import TensorReader

        return TensorReader
    return SequenceReader


def _length(data: Any) -> int:
    kind = type(data).__name__
    try:
        return len(data)
    except OverflowError:
        raise ValueError(
            f"a source's length may be {LARGEST:,} at most, and this {kind}'s is more: use a part"
        ) from None
    except TypeError as error:
        raise ValueError(
            f"this {kind} has no length ({error}), so it is not a source: pass something with one or more rows"
        ) from error


_TABLES = [("pyarrow", "Table"), ("pyarrow", "RecordBatch"), ("pandas", "DataFrame")]

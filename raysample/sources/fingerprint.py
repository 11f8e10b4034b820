"""Cheap digests of data, to notice that it is not the data that another rank or an earlier job had.

A digest follows values, not layouts or addresses, so equal data gives an equal digest on any machine. Saved states hold
these digests: what goes into one must not change between releases.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from raysample._arrays import Ints, rows_of
from raysample._checks import is_hugging_face, is_instance
from raysample.sources.attributes import is_shards, lasting_data

_PARTIAL = "of unknown data/"
_MOST_ROWS = 16_384
_MOST_BYTES = 4 * 2**20
_TRIAL_ROWS = 8
_DEEPEST = 8
# Where torch's, torchvision's and most hand-written datasets keep their content. Other attributes are as likely to be
# caches or counters, which would make unchanged data look changed.
CONTENT = ("tensors", "datasets", "dataset", "indices", "data", "df", "rows", "examples", "targets", "labels")
FILES = ("samples", "files", "paths")
"""Texts in these count as paths."""


def digest(*values: Any) -> str:
    """A short digest of plain values, arrays and tensors, however nested."""
    hasher = hashlib.blake2b(digest_size=8)
    for piece in _pieces(values, _DEEPEST):
        hasher.update(piece)
    return hasher.hexdigest()


def derived_fingerprint(source: str | None, *facts: Any) -> str:
    """That of a view, given its source's. If that has none, other views are still noticed."""
    return ("" if is_complete(source) else _PARTIAL) + digest(source, *facts)


def is_complete(fingerprint: str | None) -> bool:
    """Whether it follows the data."""
    return fingerprint is not None and not fingerprint.startswith(_PARTIAL)


def fingerprint_rows(length: int, read: Callable[[Ints], Any], share: int = 1) -> str:
    """A digest of all rows of a small source, and of evenly spread rows of a large one: 1/`share` as many as usual."""
    trial = _spread(length, _TRIAL_ROWS)
    row_bytes = sum(map(len, _pieces(read(trial), _DEEPEST))) // max(len(trial), 1) + 1
    return digest(length, read(_spread(length, max(_TRIAL_ROWS, min(_MOST_ROWS, _MOST_BYTES // row_bytes) // share))))


def fingerprint_sequence(data: Any, depth: int = _DEEPEST) -> str | None:
    """A digest of a map-style dataset. Its `__getitem__` is never called: it may be slow, or random."""
    # Other attributes count only where the usual ones give nothing, since states hold the digests of those alone.
    if (usual := _fingerprint_usual(data, depth)) is not None or not depth or isinstance(data, np.ndarray | dict):
        return usual
    parts = {id(part): part for part in (*_content(data), *lasting_data(data))}.values()
    found = [_fingerprint_shards(part) if is_shards(part) else fingerprint_sequence(part, depth - 1) for part in parts]
    return digest(sorted(filter(None, found))) if any(found) else None


def _fingerprint_shards(shards: Any) -> str:
    return digest([fingerprint_rows(len(each), each.__getitem__, len(shards)) for each in shards if each.ndim])


def _fingerprint_usual(data: Any, depth: int) -> str | None:
    if isinstance(declared := getattr(data, "fingerprint", None), str):
        return declared
    if isinstance(data, range):
        return digest(data.start, data.step, len(data))
    if isinstance(data, np.ndarray) or _is_tensor(data):
        return fingerprint_rows(len(data), lambda rows: rows_of(data, rows)) if data.ndim else None
    if type(data) in (list, tuple) or (type(data) is dict and depth == _DEEPEST):
        return fingerprint_rows(len(data), lambda rows: [data[row] for row in rows.tolist()])
    if is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series"):
        return fingerprint_rows(len(data), lambda rows: data.iloc[rows].to_numpy(object))
    if any(is_instance(data, "pyarrow", kind) for kind in ("Table", "Array", "ChunkedArray")):
        return fingerprint_rows(len(data), lambda rows: data.take(rows).to_pylist())
    if is_hugging_face(data):
        plain = data.with_format("arrow")  # Leaves out the transforms.
        return fingerprint_rows(len(data), lambda rows: plain[rows].to_pylist())
    found = [_fingerprint_usual(part, depth - 1) for part in _content(data)] if depth else []
    found += [_fingerprint_files(files) for name in FILES if type(files := _attribute(data, name)) in (list, tuple)]
    return digest(found) if any(found) else None


def _fingerprint_files(files: Any) -> str:
    def as_paths(value: Any) -> Any:
        if isinstance(value, tuple):
            return [as_paths(item) for item in value]
        return PurePath(value) if isinstance(value, str) else value

    return fingerprint_rows(len(files), lambda rows: [as_paths(files[row]) for row in rows.tolist()])


def _attribute(data: Any, name: str) -> Any:
    """Only what is stored: a property may load the whole dataset."""
    return getattr(data, "__dict__", {}).get(name)


def _content(data: Any) -> Iterator[Any]:
    for name in CONTENT:
        value = _attribute(data, name)
        if name in ("tensors", "datasets") and isinstance(value, list | tuple | dict):
            yield from value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield value


def _spread(length: int, count: int) -> Ints:
    """`count` rows from the first to the last, or all of them if there are no more."""
    if length <= count:
        return np.arange(length)
    stride, extra = divmod(length - 1, count - 1)
    turns = np.arange(count)
    return turns * stride + turns * extra // (count - 1)


def _is_tensor(value: Any) -> bool:
    return type(value).__module__ == "torch" and hasattr(value, "detach")


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if _is_tensor(value) and str(value.layout) == "torch.strided" and not (value.is_nested or value.is_quantized):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    elif isinstance(value, PurePath):
        value = value.name  # The same files may be mounted elsewhere.
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare}
    if value is None or isinstance(value, bool | int | float):
        yield f"{value.item() if isinstance(value, np.generic) else value!r};".encode()
    elif isinstance(value, str | bytes):
        yield b"%d:" % len(value)
        yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}".encode()
        yield value.tobytes()
    elif depth and isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])), depth)
    elif depth and isinstance(value, list | tuple | np.ndarray):
        yield b"["
        for item in value.flat if isinstance(value, np.ndarray) else value:
            yield from _pieces(item, depth - 1)
        yield b"]"
    else:
        yield b"?"  # The repr of an unknown object may hold its address.

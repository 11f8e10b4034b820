"""A source's rows as JSON values that a person can read."""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from raysample._arrays import Ints
from raysample._checks import is_instance
from raysample.sources.arrow_types import is_list, is_tensor
from raysample.sources.sequence import SequenceSource
from raysample.sources.source import Reader, Source
from raysample.sources.values import to_numpy
from raysample.sources.views import SelectedView, TransformedView

_ROWS_AT_A_TIME = 64
"""A row may be a video, of which only a description is kept."""
_MOST_IN_A_TENSOR = 256
_FIRST_BYTES = 8
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_FORMATS = {
    b"\x89PNG": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"GIF8": "GIF",
    b"fLaC": "FLAC",
    b"OggS": "Ogg",
    b"RIFF": "RIFF",
}


def readable_rows(source: Source, rows: Ints) -> dict[int, Any]:
    """By number. Text, lists and tokens are whole. Large tensors, and bytes that are no text, are only described."""
    reader, rows = source.open_reader(), np.unique(rows)
    if _is_dataset(source):
        return {row: _sample(reader, row) for row in rows.tolist()}
    found: list[Any] = []
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        read = reader.read_rows(rows[start : start + _ROWS_AT_A_TIME])
        found += _records(read) if isinstance(read, pa.Table) else map(_value, read)
    return dict(zip(rows.tolist(), found, strict=True))


def _is_dataset(source: Source) -> bool:
    if isinstance(source, SelectedView | TransformedView):
        return _is_dataset(source.source)
    return isinstance(source, SequenceSource)


def _sample(reader: Reader, row: int) -> Any:
    """A row of the user's own dataset. A corrupt one is a reason to look at its step, so it hides no other."""
    try:
        with redirect_stdout(sys.stderr):
            return _value(reader.read_rows(np.array([row]))[0])
    except Exception as error:
        return f"<raised {type(error).__name__}: {error}>"


def _records(table: Any) -> list[dict[str, Any]]:
    columns = {name: [_scalar(cell) for cell in table[name]] for name in table.column_names}
    return [{name: column[row] for name, column in columns.items()} for row in range(table.num_rows)]


def _scalar(cell: Any) -> Any:
    kind = cell.type
    if not cell.is_valid:
        return None
    if is_tensor(kind):
        return _value(to_numpy(kind.wrap_array(pa.repeat(cell.value, 1)))[0])
    if pa.types.is_struct(kind):
        return {field.name: _scalar(cell[number]) for number, field in enumerate(kind)}
    if pa.types.is_map(kind):
        return [[_scalar(entry[0]), _scalar(entry[1])] for entry in cell.values]
    if is_list(kind):
        is_plain = pa.types.is_integer(kind.value_type)
        return cell.values.to_pylist() if is_plain else [_scalar(item) for item in cell.values]
    try:
        return _value(cell.as_py())
    except UnicodeDecodeError:
        return _bytes(cell.as_buffer().to_pybytes())
    except (OverflowError, ValueError):  # A time that Python's classes cannot hold.
        return f"<{kind}: {cell.value}>"


def _value(value: Any) -> Any:
    if is_instance(value, "torch", "Tensor"):
        with suppress(TypeError, RuntimeError):  # numpy has no sparse tensors, and no bfloat16.
            value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu" and value.itemsize > 1:
        return value.tolist()  # Tokens.
    if isinstance(value, np.ndarray) and value.size > _MOST_IN_A_TENSOR:
        return f"<{value.dtype} tensor of shape {value.shape}>"
    if isinstance(value, np.ndarray | np.generic):
        return _value(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_value(item) for item in value]
    if isinstance(value, bytes):
        return _bytes(value)
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _bytes(value: bytes) -> str:
    if (text := value.decode(errors="ignore")).encode() == value and not _CONTROL.search(value):
        return text
    if format := next((name for magic, name in _FORMATS.items() if value.startswith(magic)), None):
        return f"<{len(value):,} bytes of {format}>"
    return f"<{len(value):,} bytes: {value[:_FIRST_BYTES].hex(' ')}{' ...' * (len(value) > _FIRST_BYTES)}>"

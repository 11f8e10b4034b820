"""The data that a plan file names."""

import re
from typing import Any
from urllib.parse import unquote

import raysample as rs
from raysample._checks import whole
from raysample.cli.fields import Field, since
from raysample.files.listing import Report
from raysample.sources.sequence import SequenceSource
from raysample.sources.source import Source
from raysample.sources.views import SelectedView
from raysample.storage.location import Location

_TABLE_OPTIONS = {
    "columns": Field.texts,
    "format": Field.word,
    "encoding": Field.text,
    "split": Field.word,
    "header": lambda field: field.number() if field.is_number() else field.texts(),
    "delimiter": Field.text,
    "quoting": Field.truth,
    "max_bytes": Field.number,
}
_FORMATS = {
    "parquet": ("Parquet", {"columns", "cache_bytes"}),
    "webdataset": ("WebDataset", {"index", "cache_bytes"}),
    "jsonl": ("Jsonl", {"index", "cache_bytes"}),
    "files": ("Files", set()),
    "lance": ("Lance", {"columns", "version"}),
    "token_files": ("TokenFiles", {"dtype", "eos", "index"}),
    "path": ("read_table", set(_TABLE_OPTIONS)),
}
"""For each key that names files: what opens them, which is imported only then, and its options."""

DATA_KEYS = {
    "path": Field.text,
    "parquet": lambda field: field.since(2).texts() if isinstance(field.value, list) else field.text(),
    **since(2, dict.fromkeys(("webdataset", "jsonl", "files", "token_files"), Field.texts) | {"lance": Field.text}),
    "length": Field.number,
    **_TABLE_OPTIONS,
    **since(2, {"index": Field.text, "cache_bytes": Field.number, "dtype": Field.word, "eos": Field.number}),
    **since(2, {"version": lambda field: field.number() if field.is_number() else field.text()}),
}


def open_data(field: Field, given: dict[str, Any], file: Location, report: Report) -> Source:
    """`given` is what `DATA_KEYS` made of the field."""
    length = given.pop("length", None)
    if (key := next((key for key in _FORMATS if key in given), None)) is None:
        if length is None or given:
            field.refuse(f"name its files under one of {', '.join(_FORMATS)}, or give only its `length` in rows")
        return rs.source(range(whole("length", length)))
    (name, options), paths = _FORMATS[key], given.pop(key)
    if others := sorted(given.keys() - options):
        field.refuse(f"`{key}` does not go with {others}: leave one out")
    if "index" in given:
        given["index"] = beside(file, given["index"])
    if key == "path":
        given["report"] = report
    paths = beside(file, paths) if isinstance(paths, str) else [beside(file, path) for path in paths]
    try:
        source = rs.source(getattr(rs, name)(paths, **given))
    except ImportError as error:  # An extra.
        field.refuse(str(error))
    if length not in (None, len(source)):
        field.refuse(f"its length is given as {length:,}, but its files have {len(source):,} rows")
    return source


def beside(file: Location, path: str) -> str:
    if not path.strip():
        raise ValueError("its path is empty: name its files, or write . for the plan file's own folder")
    if "://" in path or path.startswith(("/", "~")):
        return path
    address = (file.parent / path).address
    # Escaped in a URI, braces would not expand.
    return re.sub("%(7B|2C|7D)", lambda found: unquote(found[0]), address) if "://" in address else address


def stored(source: Source) -> Source:
    """What a view chooses its rows from."""
    return source.source if isinstance(source, SelectedView) else source


def has_content(source: Source) -> bool:
    """Whether it is more than the range that stands in for data."""
    return not (isinstance(inner := stored(source), SequenceSource) and isinstance(inner.data, range))

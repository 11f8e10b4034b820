"""Which files a path means, and the format of each."""

import fnmatch
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

from pyarrow import fs

from raysample._checks import brief, suggestion
from raysample.files.places import Place, public, shown

Report: TypeAlias = Callable[[str], object]

FORMATS = ("text", "jsonl", "csv", "tsv", "parquet")

_BY_EXTENSION = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq", ".parq", ".pqt"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
}
_PACKED = re.compile(r"\.(gz|gzip|bz2|zst|zstd|snappy)$")
_MAGIC = re.compile(r"[*?\[]")
# What Spark, editors and desktops leave behind. Nobody takes these for data, so they are not even reported.
_LITTER = re.compile(
    r"(^|/)(\.|~\$|(_success|_temporary|_metadata|_common_metadata|__macosx|__pycache__)(/|$))"
    r"|(~|thumbs\.db|desktop\.ini)$"
)
_NOT_DATA = re.compile(
    r"(^|/)_(?!.*\.py$|[^/]*=)|(^|/)(readme|licen[sc]e|notice|copying|changelog|manifest|\w*sums)(\.(md|txt|rst|json))?$"
    r"|\.(crc|md5|sha\d+|lock|bak|tmp|part|png|jpe?g|gif|pdf|docx?|xlsx?|zip|tar|pyc|so)$"
)


def warn(note: str) -> None:
    warnings.warn(note, stacklevel=2)


def find_files(path: str | os.PathLike[str], *, format: str | None = None, report: Report = warn) -> list[str]:
    """The files that `read_table` would read, in its order, as paths or URIs: one for each task of a parallel read."""
    return [file.address for file in places_of(path, format, report)]


def format_of(path: str) -> str:
    """By the extension. Any that is not a table's means text."""
    return _BY_EXTENSION.get(_extension(path), "text")


def places_of(path: str | os.PathLike[str], format: str | None, report: Report) -> list[Place]:
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {list(FORMATS)}, not {brief(format)}{suggestion(format, FORMATS)}")
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"expected the path of a file or a folder, a glob or a URI, not {brief(path)}")
    try:
        root, names = _candidates(os.fspath(path))
    except OSError as error:
        raise ValueError(f"cannot list {public(path)}: {shown(str(error))}") from error
    if names is None:
        return [root]
    if any("_delta_log" in name.split("/") for name in names):
        raise ValueError(f"{root} holds a Delta table, whose folder keeps the files of deleted rows: export it first")
    names = [name for name in names if not _LITTER.search(name.lower())]
    chosen = _of_one_kind(root, [name for name in names if not _NOT_DATA.search(name.lower())], format)
    if not chosen:
        others = f", only {brief(names)}" if names else ""
        raise ValueError(f"{public(path)} holds no text, JSON Lines, CSV, TSV or Parquet file{others}")
    if passed := sorted(set(names) - set(chosen)):
        report(f"{root}: passed over {len(passed):,} of {len(names):,} files as not being data: {brief(passed)}")
    return [root / name for name in chosen]


def _candidates(path: str) -> tuple[Place, list[str] | None]:
    """A file and None, or a folder and the files in it that the path covers."""
    address, mark, query = path.partition("?") if "://" in path else (path, "", "")
    parts = address.split("/")
    # Whatever exists is meant as it is spelt, also if it has brackets in its name.
    for fixed in range(len(parts), -1, -1):
        base = "/".join(parts[:fixed]) or ("/" if fixed else ".")
        if _MAGIC.search(base) and "://" in base:
            continue
        root = Place.of(base + mark + query)
        kind = root.info().type
        if kind != fs.FileType.NotFound or not _MAGIC.search(base):
            break
    pattern = [part for before, part in pairwise(["", *parts[fixed:]]) if part and not before == part == "**"]
    if pattern and not _MAGIC.search("".join(pattern)):
        root, kind = root / "/".join(pattern), fs.FileType.NotFound
    if kind == fs.FileType.NotFound:
        beside = Place(root.filesystem, posixpath.dirname(root.path), "").listing()
        raise ValueError(f"there is no file or folder {root}{suggestion(posixpath.basename(root.path), beside)}")
    if kind == fs.FileType.File and not pattern:
        return root, None
    if kind != fs.FileType.Directory:
        raise ValueError(f"{root} is not a plain file or a folder: save its content to a file first")
    return root, _matches(root, pattern)


def _matches(folder: Place, pattern: Sequence[str]) -> list[str]:
    """The files that a glob's parts match, or that lie in a folder that they match."""
    if not pattern or pattern[0] == "**":
        files = [name for name, info in folder.listing(recursive=True).items() if info.is_file]
        return [name for name in files if not pattern or _fits(name.split("/"), pattern)]
    found = []
    for name, info in folder.listing().items():
        if not _fits([name], pattern[:1]):
            continue
        if info.type == fs.FileType.Directory:
            found += [f"{name}/{inner}" for inner in _matches(folder / name, pattern[1:])]
        elif info.is_file and len(pattern) == 1:
            found.append(name)
    return found


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0].lower(), pattern[0].lower()) and _fits(parts[1:], pattern[1:])


def _of_one_kind(root: Place, names: list[str], format: str | None) -> list[str]:
    if format:
        return [name for name in names if format_of(name) == format] or names
    tables = [name for name in names if format_of(name) != "text"]
    # Beside other tables, a .json file describes them.
    tables = [name for name in tables if _extension(name) != ".json"] or tables
    texts = [name for name in names if format_of(name) == "text"]
    if tables and texts:
        raise ValueError(
            f"{root} holds both tables, such as {tables[0]!r}, and text files, such as {texts[0]!r}: "
            f"say which are the data with a glob, such as {root}/**/*{_extension(tables[0])}*"
        )
    return tables or texts


def _extension(path: str) -> str:
    return posixpath.splitext(_PACKED.sub("", path.lower()))[1]

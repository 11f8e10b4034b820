"""Finds the Parquet files that a path, a folder or a glob means, in an order that is the same everywhere."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from pyarrow import fs

from raysample._checks import brief
from raysample.sources.retry import retried

MAGIC = b"PAR1"
_EXTENSIONS = (".parquet", ".parq", ".pq", ".pqt")
_COMPRESSED = (".parquet.gzip", ".parquet.gz", ".parquet.snappy", ".parquet.zstd", ".parquet.zst")
"""Names that say how the pages inside are compressed, as in the examples of pandas."""
_WILDCARD = re.compile(r"[*?\[]")
_URI = re.compile(r"(?P<root>[a-zA-Z][\w+.-]+://[^/?]*)(?P<path>.*?)(?P<options>\?\w+=.*)?")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class Found(NamedTuple):
    info: Any
    """A `pyarrow.fs.FileInfo`."""
    partition: dict[str, str | None]
    """From the folders called key=value that lie between the given folder and the file."""


def find_files(paths: Any, filesystem: Any) -> tuple[Any, list[Found]]:
    """The filesystem and the files: those of each path in turn, sorted by their names below it."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (isinstance(given, Sequence) and given and all(isinstance(path, str | os.PathLike) for path in given)):
        raise ValueError(f"Parquet needs a file, a folder, a glob or a list of those, not {brief(paths)}")
    if filesystem is not None and not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "protocol"):
            raise ValueError(f"filesystem must be one of pyarrow's or fsspec's, not {brief(filesystem)}")
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    places = [_resolved(os.fspath(path), filesystem) for path in given]
    filesystem = places[0][0]
    if other := [path for system, path in places if not system.equals(filesystem)]:
        raise ValueError(f"{places[0][1]!r} and {other[0]!r} are on different storage: make them sources of a Mix")
    found = [file for _, path in places for file in _files_of(filesystem, path)]
    seen = set()
    for file in found:
        if file.info.path in seen:
            raise ValueError(f"the paths name {file.info.path!r} twice, which would repeat its rows: name it once")
        seen.add(file.info.path)
    return filesystem, found


def _resolved(path: str, filesystem: Any) -> tuple[Any, str]:
    uri = _URI.fullmatch(path)
    if uri and filesystem is None:
        try:
            filesystem, path = fs.FileSystem.from_uri(uri["root"] + quote(uri["path"]) + (uri["options"] or ""))
        except (OSError, ValueError) as error:
            where = uri["root"].rpartition("@")[2] + uri["path"]  # Without any credentials.
            reason = str(error).replace(uri["root"], "")
            raise ValueError(f"cannot open {where!r} ({reason}): check it, or pass a filesystem") from None
    elif uri:
        path = uri["root"].partition("://")[2] + uri["path"]
    elif filesystem is None or isinstance(filesystem, fs.LocalFileSystem):
        # Absolute, because Ray's workers run in another folder.
        filesystem, path = filesystem or fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    return filesystem, path.rstrip("/") or "/"


def _files_of(filesystem: Any, path: str) -> list[Found]:
    info = retried(lambda: filesystem.get_file_info(path), repr(path))
    if info.type == fs.FileType.File:
        return [Found(info, {})]
    folder, pattern = path, []
    if info.type == fs.FileType.NotFound:
        if not (wildcard := _WILDCARD.search(path)):
            raise ValueError(f"there is no file or folder {path!r}")
        folder = path[: wildcard.start()].rpartition("/")[0]
        pattern = path[len(folder) :].strip("/").split("/")
    listed = _listed(filesystem, folder or "/", pattern)
    found = []
    for parts, info in sorted(((_below(folder, info.path), info) for info in listed), key=lambda item: item[0]):
        if info.type == fs.FileType.Directory or (below := _unmatched(parts, pattern)) is None:
            continue
        if "_delta_log" in parts and not any(map(_is_hidden, parts[: parts.index("_delta_log")])):
            raise ValueError(
                f"{path!r} holds a Delta table, whose folder keeps the files of deleted rows: "
                "pass the list of its current files"
            )
        is_named = not below and not pattern[-1].endswith("*")
        if not any(map(_is_hidden, parts)) and (is_named or _is_parquet(filesystem, info)):
            found.append(Found(info, _partition(parts[:-1])))
    if not found:
        raise ValueError(f"found no Parquet file among {len(listed):,} entries under {path!r}: check the path")
    return found


def _listed(filesystem: Any, folder: str, pattern: Sequence[str]) -> list[Any]:
    """What lies under a folder, but for subfolders that a glob rules out: those may be huge, or closed to this user."""
    is_deep = not pattern or pattern[0] == "**"
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=is_deep)
    listed: list[Any] = retried(lambda: filesystem.get_file_info(selector), repr(folder))
    if isinstance(filesystem, fs.LocalFileSystem):
        # Arrow passes over links whose targets are gone, which would lose their rows in silence.
        known = {info.path for info in listed}
        folders = [folder, *(info.path for info in listed if is_deep and info.type == fs.FileType.Directory)]
        paths = (
            entry.path for each in folders if os.path.isdir(each) for entry in os.scandir(each) if entry.is_symlink()
        )
        listed += [fs.FileInfo(path, fs.FileType.NotFound) for path in paths if path not in known]
    for info in [] if is_deep else listed[:]:
        if info.type == fs.FileType.Directory and _unmatched([info.base_name], pattern[:1]) is not None:
            listed += _listed(filesystem, info.path, pattern[1:])
    return listed


def _below(folder: str, path: str) -> tuple[str, ...]:
    return PurePosixPath(path.lstrip("/")).relative_to(folder.lstrip("/")).parts


def _unmatched(parts: Sequence[str], pattern: Sequence[str]) -> Sequence[str] | None:
    """What is left of a path after the glob, which may have matched a folder above it. None if it does not match."""
    if not pattern:
        return parts
    if pattern[0] == "**":
        tails = (_unmatched(parts[skipped:], pattern[1:]) for skipped in range(len(parts), -1, -1))
        return next((tail for tail in tails if tail is not None), None)
    name = parts[0] if parts else ""
    stem, extension = os.path.splitext(name)
    is_match = name and (fnmatchcase(name, pattern[0]) or fnmatchcase(stem + extension.lower(), pattern[0]))
    return _unmatched(parts[1:], pattern[1:]) if is_match else None


def _is_hidden(name: str) -> bool:
    """Spark's rule, which passes over _SUCCESS, _temporary, _metadata and .crc files."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet(filesystem: Any, info: Any) -> bool:
    """Hive and Athena write files with no extension, so those are known by their first bytes."""
    if extension := os.path.splitext(info.base_name)[1]:
        return extension.lower() in _EXTENSIONS or info.base_name.lower().endswith(_COMPRESSED)

    def begins_right() -> bool:
        with filesystem.open_input_file(info.path) as stream:
            return bool(stream.read(len(MAGIC)) == MAGIC)

    return bool(info.size) and retried(begins_right, repr(info.path))


def _partition(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, equals, value in pairs if equals}

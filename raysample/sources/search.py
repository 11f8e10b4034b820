"""The files that a path, a folder, a glob or a URI covers, in an order that is the same everywhere."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyarrow import fs

from raysample.sources.places import Place, public, verbatim

_WILDCARD = re.compile(r"[*?\[]")


class Match(NamedTuple):
    name: str
    """Its path from the root of the search, or "" if it is the root."""
    info: Any
    """A `pyarrow.fs.FileInfo`."""
    is_named: bool
    """Whether the path spells out how its name ends, and so does more than cover it."""


def search(
    path: str | os.PathLike[str], fits: Callable[[str, str], bool], what: str, filesystem: Any = None
) -> tuple[Place, list[Match]]:
    """The file or folder where any wildcards begin, and the files that they match or that lie in a folder they match.

    `fits(name, part)` says whether a name matches one part of a glob. `what` is sought, for messages.
    """
    root, info, parts = _split(Place.of(path, filesystem))
    if info.type == fs.FileType.NotFound and filesystem is None and verbatim(path) != os.fspath(path):
        # Hive's folders have escapes in their very names, and people paste those into URIs.
        other = _split(Place.of(verbatim(path)))
        root, info, parts = (root, info, parts) if other[1].type == fs.FileType.NotFound else other
    if parts and info.type != fs.FileType.Directory:
        raise ValueError(f"found no {what} for {public(path)}, as the folder {root} is missing{root.suggestion()}")
    if info.type == fs.FileType.NotFound:
        raise ValueError(f"there is no file or folder {root}{root.suggestion()}")
    if info.type == fs.FileType.File:
        return root, [Match("", info, is_named=True)]
    if info.type != fs.FileType.Directory:
        raise ValueError(f"{root} is not a plain file or a folder: save its content to a file first")
    matches = list(_Glob(parts, fits).matches(root))
    for match in matches:
        above, log, _ = f"/{match.name}".partition("/_delta_log/")
        if log and not is_hidden(above):
            raise ValueError(
                f"{root}{above} holds a Delta table, whose folder keeps the files of deleted rows: "
                "export it, or name its current files"
            )
    return root, matches


def is_hidden(path: str) -> bool:
    """Spark's rule, which passes over _SUCCESS, _temporary, _metadata and .crc files."""
    return any(name.startswith(".") or (name.startswith("_") and "=" not in name) for name in path.split("/"))


def _split(place: Place) -> tuple[Place, Any, list[str]]:
    """A glob's root, its info, and the parts after it. Whatever exists is meant as it is spelt, brackets and all."""
    parts: list[str] = []
    root = place
    while (info := root.info()).type == fs.FileType.NotFound and _WILDCARD.search(root.path):
        parts.insert(0, root.name)
        root = root.parent
    return (root, info, parts) if _WILDCARD.search("".join(parts)) or not parts else (place, place.info(), [])


@dataclass(frozen=True)
class _Glob:
    parts: Sequence[str]
    fits: Callable[[str, str], bool]

    def matches(self, folder: Place, above: Sequence[str] = ()) -> Iterator[Match]:
        """Subfolders that the glob rules out are not listed: those may be huge, or closed to this user."""
        is_deep = len(above) == len(self.parts) or self.parts[len(above)] == "**"
        for name, info in folder.listing(recursive=is_deep).items():
            names = [*above, *name.split("/")]
            if info.type in (fs.FileType.File, fs.FileType.NotFound):
                ahead = self._ahead(names[:-1])
                last = len(self.parts) - 1
                is_match = last in ahead and self.fits(names[-1], self.parts[last])
                if is_match or len(self.parts) in ahead:
                    yield Match("/".join(names), info, is_match and not self.parts[last].endswith("*"))
            elif info.type == fs.FileType.Directory and not is_deep and self.fits(name, self.parts[len(above)]):
                yield from self.matches(folder / name, names)

    def _ahead(self, folders: Sequence[str]) -> set[int]:
        """The numbers of the parts that may match next. One past the last means that all have matched."""
        ahead = self._from(0)
        for name in folders:
            moved: set[int] = set()
            for at in ahead:
                if at == len(self.parts) or self.parts[at] == "**":
                    moved |= self._from(at)
                elif self.fits(name, self.parts[at]):
                    moved |= self._from(at + 1)
            ahead = moved
        return ahead

    def _from(self, at: int) -> set[int]:
        """`**` may match no folder at all."""
        end = next((end for end in range(at, len(self.parts)) if self.parts[end] != "**"), len(self.parts))
        return set(range(at, end + 1))

"""Paths and URIs, and the file systems that they are in."""

import os
import posixpath
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from pyarrow import fs

_URI_MARKS = ":/?@!$&'()*+,;=%"


@dataclass(frozen=True)
class Place:
    filesystem: Any
    path: str
    address: str
    """A path or a URI that leads any process here."""

    @classmethod
    def of(cls, address: str | os.PathLike[str]) -> "Place":
        text = os.fspath(address)
        if "://" not in text:
            text = os.path.abspath(os.path.expanduser(text))
            return cls(fs.LocalFileSystem(), text, text)
        try:
            filesystem, path = fs.FileSystem.from_uri(quote(text, safe=_URI_MARKS))
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot open {public(text)}: {public(str(error))}") from None
        return cls(filesystem, path.rstrip("/"), text)

    def __truediv__(self, relative: str) -> "Place":
        path = posixpath.join(self.path, relative)
        if "://" not in self.address:
            return Place(self.filesystem, path, path)
        base, mark, query = self.address.partition("?")
        return Place(self.filesystem, path, f"{posixpath.join(base, quote(relative))}{mark}{query}")

    def __str__(self) -> str:
        return shown(self.path)

    def info(self) -> Any:
        return self.filesystem.get_file_info(self.path)

    def listing(self, *, recursive: bool = False) -> dict[str, Any]:
        """What is in this folder, by its path from here, in an order that is the same on every machine."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = {info.path[len(self.path) :].lstrip("/"): info for info in self.filesystem.get_file_info(selector)}
        return dict(sorted(found.items(), key=lambda item: item[0].split("/")))


def public(address: str | os.PathLike[str]) -> str:
    """A path or a URI for a message: without a password."""
    return shown(re.sub(r"://[^/@\s]*:[^@\s]*@", "://", os.fspath(address)))


def shown(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or reorder a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

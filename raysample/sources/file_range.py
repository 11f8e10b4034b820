"""The bytes of a file that one process has mapped, as another process finds them again."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysample._arrays import Array
from raysample._process import in_ray
from raysample._warnings import warn
from raysample.sources.fingerprint import fingerprint_rows

_FETCH_SECONDS = 600


@dataclass(frozen=True)
class FileRange:
    path: str
    start: int
    stop: int
    identity: tuple[Any, ...]
    """Equal on a shared file system, and not for a copy: only reading all of that could show it to be the same."""
    node: str | None
    """The Ray node on which it was mapped."""

    @classmethod
    def of(cls, path: str, start: int, stop: int, node: str | None) -> "FileRange":
        return cls(path, start, stop, _mapped(path, start, stop)[1], node)

    def open(self) -> Array:
        """The file's own bytes if this process sees it, and else a copy from the node that does."""
        if (content := self._here()) is not None:
            return content
        if self.node is None or not in_ray():
            raise self._lost()
        warn(
            f"this node does not see the file {self.path} that the plan has mapped, so its "
            f"{(self.stop - self.start) / 2**20:,.0f} MiB are copied to each worker here: put it on a shared file "
            "system, or, if each node has a copy, open it in a Recipe"
        )
        if (content := self._from_its_node()) is None:
            raise self._lost()
        return content

    def _here(self) -> Array | None:
        with suppress(OSError, ValueError):  # numpy raises the second if the file is too short.
            content, identity = _mapped(self.path, self.start, self.stop)
            return content if identity == self.identity else None
        return None

    def _from_its_node(self) -> Array | None:
        import ray

        task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": str(self.node)})(_copy)
        try:
            content: Array | None = ray.get(task.remote(self), timeout=_FETCH_SECONDS)
        except ray.exceptions.RayError as error:
            raise RuntimeError(
                f"could not copy {self.path} from the node that mapped it ({error}): put it on a shared file system"
            ) from error
        return content

    def _lost(self) -> ValueError:
        return ValueError(
            f"the file {self.path} has been changed or removed since the plan that maps it was sent here: "
            "leave it as it is while the job runs, or pass np.array(...) of the memmap"
        )


def _copy(wanted: FileRange) -> Array | None:
    content = wanted._here()
    return None if content is None else np.asarray(content)


def _mapped(path: str, start: int, stop: int) -> tuple[Array, tuple[Any, ...]]:
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        content = np.memmap(stream, np.uint8, "r", start, (stop - start,))
    sample = fingerprint_rows(len(content), content.__getitem__, share=256)
    return content, (status.st_ino, status.st_size, status.st_mtime_ns, sample)

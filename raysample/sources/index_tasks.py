"""What indexes use of a running Ray: its nodes to build them, and its object store to bring them to a node."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raysample._ray_internals import has_free_cpu
from raysample.sources.index_file import PIECE_BYTES

_FETCH_SECONDS = 300
_POLL_SECONDS = 1
_PATIENCE_SECONDS = 60
"""A cluster with no free CPU that has finished no part for so long is taken to be working on none."""
_FEWEST_TASKS, _TAKEN_BACK = 32, 8


class Holder(NamedTuple):
    """A node that has an index's file."""

    node: str
    path: Path
    size: int

    @classmethod
    def here(cls, path: Path) -> "Holder":
        return cls(ray.get_runtime_context().get_node_id(), path, path.stat().st_size)

    def pieces(self) -> Iterator[bytes]:
        """Raises FileNotFoundError if the node or its file is out of reach."""
        if not any(node["NodeID"] == self.node and node["Alive"] for node in ray.nodes()):  # type: ignore[no-untyped-call]
            raise FileNotFoundError(self.path)
        task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": self.node})(_piece)
        for start in range(0, self.size, PIECE_BYTES):
            reference = task.remote(self.path, start)
            try:
                yield ray.get(reference, timeout=_FETCH_SECONDS)
            except ray.exceptions.RayError as error:
                ray.cancel(reference)
                raise FileNotFoundError(self.path) from error


def _piece(path: Path, start: int) -> bytes:
    with open(path, "rb") as stream:
        stream.seek(start)
        return stream.read(PIECE_BYTES)


def built_on_ray(
    build: Callable[[Any], Any], parts: Mapping[int, Any], build_here: Callable[[list[int]], Iterator[tuple[int, Any]]]
) -> Iterator[tuple[int, Any]]:
    """Each part's number and result, as they finish.

    The tasks ask for a CPU each, which keeps them off a head that has none and makes an autoscaler add nodes. While the
    cluster has no CPU for them, parts are taken back and built here. So is a part whose task fails: the task's node may
    not see a local file, and any other error is then raised as itself.
    """
    task: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_call)
    shared, waiting, heard = ray.put(build), iter(parts), time.monotonic() if has_free_cpu() else -math.inf
    running: dict[Any, int] = {}
    own: list[int] = []
    try:
        while True:
            room = max(2 * int(ray.cluster_resources().get("CPU", 0)), _FEWEST_TASKS) - len(running)
            running |= {task.remote(shared, parts[number]): number for number in islice(waiting, max(room, 0))}
            if len(own) >= _TAKEN_BACK or not running:
                yield from build_here(own)
                own = []
            if not running:
                return
            is_starved = time.monotonic() - heard > _PATIENCE_SECONDS and not has_free_cpu()
            if done := ray.wait(list(running), timeout=0 if is_starved else _POLL_SECONDS)[0]:
                number, heard = running.pop(done[0]), time.monotonic()
                try:
                    yield number, ray.get(done[0])
                except ray.exceptions.RayError:
                    own.append(number)
            elif is_starved:
                for reference in list(running)[-_TAKEN_BACK:]:  # Those that are least likely to have begun.
                    ray.cancel(reference, force=True)
                    own.append(running.pop(reference))
    finally:
        for reference in running:
            ray.cancel(reference, force=True)  # An interrupt could leave a process with half an import.


def _call(build: Callable[[Any], Any], part: Any) -> Any:
    return build(part)

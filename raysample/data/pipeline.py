"""Makes a worker's batches on the cluster's free CPUs: those of lazy Ray Datasets, and of a loader's `map_batches`.

Each micro-batch is a chain of Ray calls, one for each stage. Only the worker starts chains, which bounds the look-ahead
and keeps the plan in charge. A chain is a function of its task, so one that is lost with a node is simply run again.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import ray
import ray.cloudpickle
import torch

from raysample._checks import amount, brief, whole
from raysample._warnings import warn
from raysample.data.mapping import MapBatches
from raysample.data.pools import Actors, Tasks, unfinished
from raysample.data.stage_calls import Steps
from raysample.data.stages import ClusterReader, stages_of
from raysample.loading.executor import Start
from raysample.loading.fetching import Fetcher, FetchTask
from raysample.loading.transfer import pinned
from raysample.sources.ray_dataset import NODE_SECONDS

WARN_SECONDS = 60
"""How long a worker waits in silence while the cluster lacks what a call needs. A node may be on its way."""

_LOOK_AHEAD, _FARTHEST = 8, 64
_POLL_SECONDS = 1
_SIZE_SECONDS = 5
"""How often the look-ahead follows the size of the cluster."""
_TRIES = 5


class PipelineExecutor:
    """An `Executor`. Its actors outlive epochs and changes."""

    def __init__(
        self, fetcher: Fetcher, map_batches: MapBatches | None, arguments: Mapping[str, Any], world_size: int
    ) -> None:
        for name in ("num_workers", "worker_init_fn", "multiprocessing_context", "generator"):
            if arguments.get(name):
                raise ValueError(
                    f"{name}={brief(arguments[name])} is for DataLoader subprocesses, and with "
                    f"{'map_batches' if map_batches else 'from_ray and no num_workers'} there are none: leave it out, "
                    "and raise prefetch_factor to keep more CPUs busy"
                )
        if map_batches and fetcher.pack_collator:
            raise ValueError(
                "map_batches cannot follow Packed, which needs every document's tokens before the plan is built: "
                "tokenize in the Dataset or the files that the plan reads"
            )
        self._fetcher, self._map_batches, self._world_size = fetcher, map_batches, world_size
        ahead, seconds = arguments.get("prefetch_factor"), arguments.get("timeout")
        self._ahead = None if ahead is None else whole("prefetch_factor", ahead, 1)
        self._seconds = amount("timeout", seconds) if seconds else NODE_SECONDS
        self._pins = arguments.get("pin_memory", True)
        self._pipeline: _Pipeline | None = None

    def run(self, tasks: Iterator[FetchTask], device: torch.device, start: Start) -> Iterator[Any]:
        if self._pipeline is None:
            stages = stages_of(self._fetcher, self._map_batches.resources() if self._map_batches else None)
            pools = [Actors(each) if each.resources.actors else Tasks(each, self._world_size) for each in stages]
            self._pipeline = _Pipeline(pools, self._seconds)
        batches = self._pipeline.run(tasks, self._look_ahead)
        return map(pinned, batches) if self._pins and device.type == "cuda" else batches

    def close(self) -> None:
        if self._pipeline and ray.is_initialized():
            with suppress(ray.exceptions.RayError):  # It went with an earlier cluster.
                self._pipeline.close()
        self._pipeline = None

    def _look_ahead(self) -> int:
        """A lazy Dataset is to use the whole cluster, as it would in Ray Data. Calls that wait make that grow."""
        if self._ahead or not any(isinstance(reader, ClusterReader) for reader in self._fetcher.readers):
            return self._ahead or _LOOK_AHEAD
        share = math.ceil(2 * ray.cluster_resources().get("CPU", 0) / self._world_size)
        return int(min(max(share, _LOOK_AHEAD), _FARTHEST))


@dataclass
class _Chain:
    task: FetchTask
    results: list[Any] = field(default_factory=list)
    """A reference for each stage that has been called."""

    def is_made(self, seconds: float) -> bool:
        return bool(ray.wait(self.results[-1:], timeout=seconds)[0])


class _Pipeline:
    def __init__(self, pools: list[Tasks], seconds: float) -> None:
        self._pools, self._seconds = pools, seconds
        self._steps = [Steps.put(pool.stage.steps, is_last=pool is pools[-1]) for pool in pools]
        self._chains: deque[_Chain] = deque()
        self._dropped: list[_Chain] = []
        """Those of earlier runs that are still under way."""

    def run(self, tasks: Iterator[FetchTask], look_ahead: Callable[[], int]) -> Iterator[Any]:
        """A batch for each task, in order."""
        self._dropped = [chain for chain in (*self._dropped, *self._chains) if unfinished(chain.results[-1:])]
        chains = self._chains = deque()
        ahead, looked = 0, -math.inf
        while True:
            if time.monotonic() - looked > _SIZE_SECONDS:
                ahead, looked = max(ahead, look_ahead()), time.monotonic()
            for task in islice(tasks, ahead - len(chains)):
                chains.append(_Chain(task))
                self._start(chains[-1])
            if not chains:
                return
            # This starts to bring those that are ready to this node.
            ray.wait([chain.results[-1] for chain in chains], num_returns=len(chains), timeout=0)
            packed = self._first_result(ahead)
            chains.popleft()
            self._dropped = [chain for chain in self._dropped if unfinished(chain.results[-1:])]
            yield packed.open()

    def close(self) -> None:
        """Also cancels the calls that are running, or waiting for a CPU."""
        for chain in (*self._dropped, *self._chains):
            for stage in self._stages_left(chain):
                self._pools[stage].cancel(chain.results[stage])
        self._dropped, self._chains = [], deque()
        for pool in self._pools:
            pool.close()

    def _start(self, chain: _Chain) -> None:
        chain.results, value = [], ray.cloudpickle.dumps(chain.task)  # type: ignore[no-untyped-call]
        for pool, steps in zip(self._pools, self._steps, strict=True):
            self._wait_until(pool.has_started, lambda: pool)  # noqa: B023
            chain.results.append(value := pool.submit(steps, value))

    def _first_result(self, ahead: int) -> Any:
        """Ray runs a task again if its process or node dies. An actor's call is made again here, on one that lives."""
        chain, tries = self._chains[0], 0
        while True:
            if left := self._stages_left(chain):
                self._pools[left[0]].is_behind(ahead)
            self._wait_until(chain.is_made, lambda: self._pools[min(self._stages_left(chain), default=-1)])
            try:
                return ray.get(chain.results[-1], timeout=self._seconds)
            except ray.exceptions.RayError as error:
                if (tries := tries + 1) == _TRIES or isinstance(error, ray.exceptions.GetTimeoutError):
                    names = " and ".join(pool.stage.name for pool in self._pools)
                    raise RuntimeError(f"the cluster could not run {names} for a batch: {error}") from error
            time.sleep(tries - 1)
            for pool in self._pools:
                pool.mend()
            self._start(chain)

    def _wait_until(self, is_done: Callable[[float], bool], busy: Callable[[], Tasks]) -> None:
        """`is_done` waits for some seconds at most. `busy` gives the pool that has the work now."""
        began, has_warned = time.monotonic(), False
        while not is_done(_POLL_SECONDS):
            if (waited := time.monotonic() - began) >= self._seconds:
                raise RuntimeError(f"waited {waited:.0f} s for a batch{_cause(busy())}, or pass a longer timeout")
            if waited >= WARN_SECONDS and not has_warned and (has_warned := bool((pool := busy()).lacking())):
                warn(f"waiting up to {self._seconds:g} s for a batch{_cause(pool)}, unless nodes are on their way")

    def _stages_left(self, chain: _Chain) -> list[int]:
        left = set(unfinished(chain.results))
        return [stage for stage, result in enumerate(chain.results) if result in left]


def _cause(pool: Tasks) -> str:
    for name, need in pool.lacking().items():
        return (
            f", and the cluster has no {name} free for {pool.stage.name}: a call needs {need:g}, and training workers "
            f"or other tasks hold the {ray.cluster_resources().get(name, 0):g} there are. Add nodes, give the workers "
            "less, or do the work beside them (with num_workers and no map_batches)"
        )
    return f" from {pool.stage.name}: check that the function returns and that a node has the resources it asks for"

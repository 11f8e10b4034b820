"""Runs fetch tasks: in the training process, or in a torch DataLoader whose workers outlive epochs and changes."""

import contextlib
import math
import multiprocessing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, TensorDataset

from raysample._checks import amount, suggestion
from raysample._warnings import warn
from raysample.loading.fetching import Fetcher, FetchTask
from raysample.loading.results import Result
from raysample.loading.seeding import WorkerSeeds
from raysample.loading.transfer import pinned
from raysample.loading.watchdog import Watchdog
from raysample.loading.worker import WorkerDataset, init_worker, require_picklable

BATCH_SECONDS = 600
"""How long a loader waits for a batch from its subprocesses, unless it is given a `timeout`."""

_PASSED_ON = {
    "num_workers",
    "prefetch_factor",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
}
_OWN = {"collate_fn", "map_batches", "micro_batch", "micro_tokens", "resume", "accept", "device", "seed_samples"}
_OWN |= {"on_error", "max_errors", "equal_slices", "cache_dir", "cache_limit"}
# Each of these with the values that mean nothing, and what to do instead of giving another.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "batch_size": ((), "the plan's batch is the global one, and micro_batch caps a forward pass"),
    "shuffle": ((None, False), "the plan's order decides: use Shuffle or InOrder"),
    "sampler": ((None,), "the plan's order decides: put a sampler under a plan with Ported"),
    "batch_sampler": ((None,), "the plan's order decides: put a sampler under a plan with Ported"),
    "drop_last": ((False,), "pass it to the Plan"),
    "in_order": ((True,), "batches would arrive in the order in which they happen to be ready"),
    "dataset": ((), "the plan holds the data"),
    "persistent_workers": ((True, False), "it is True or False"),
}


class Start(NamedTuple):
    """Tells one start of a loader's processes from another."""

    step: int
    yielded: int
    """The batches that the loader has yielded before."""


class Executor(Protocol):
    def run(self, tasks: Iterator[FetchTask], device: torch.device, start: Start) -> Iterator[Any]:
        """A batch for each of these endless tasks. Whatever was under way is dropped."""

    def close(self) -> None:
        """End any processes. A later `run` starts new ones."""


def checked_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The DataLoader arguments to pass on. Those that would break the order are refused."""
    for name, value in arguments.items():
        if name in _REFUSED:
            harmless, advice = _REFUSED[name]
            if not any(value is other for other in harmless):
                raise ValueError(f"a Loader cannot take {name}={value!r}: {advice}")
        elif name == "map_batches":
            raise ValueError(
                "map_batches needs Ray Train: pass it to get_dataset_shard(...).loader(), or use collate_fn"
            )
        elif name not in _PASSED_ON:
            raise ValueError(f"a Loader has no argument {name!r}{suggestion(name, [*_PASSED_ON, *_OWN])}")
    return {name: value for name, value in arguments.items() if name in _PASSED_ON}


def executor_for(fetcher: Fetcher, arguments: Mapping[str, Any], rank: int) -> Executor:
    """From a loader's DataLoader arguments."""
    _warn_of_idle(arguments)
    arguments = dict(arguments)
    seconds = arguments.pop("timeout", BATCH_SECONDS)
    seconds = amount("timeout", seconds) if seconds else math.inf
    # torch checks them now, not at the first batch.
    trial = DataLoader(TensorDataset(torch.empty(0, device="cpu")), **arguments)
    if arguments.get("num_workers"):
        require_picklable(fetcher, trial.multiprocessing_context)
        return DataLoaderExecutor(fetcher, arguments, seconds, WorkerSeeds(arguments.get("generator"), rank))
    return InProcessExecutor(fetcher, arguments.get("pin_memory"))


def _warn_of_idle(arguments: Mapping[str, Any]) -> None:
    idle = [name for name in ("timeout", "worker_init_fn", "generator") if arguments.get(name)]
    for name in () if arguments.get("num_workers") else idle:
        warn(f"{name} is for subprocesses, and has no effect without num_workers")
    if arguments.get("pin_memory") and not torch.cuda.is_available():
        warn("pin_memory=True has no effect, because this process has no GPU")


def should_pin(pin_memory: bool | None, device: torch.device) -> bool:
    return (device.type == "cuda" if pin_memory is None else pin_memory) and torch.cuda.is_available()


@dataclass(frozen=True)
class InProcessExecutor:
    """Makes each batch when it is asked for, as a DataLoader without workers does."""

    fetcher: Fetcher
    pin_memory: bool | None

    def run(self, tasks: Iterator[FetchTask], device: torch.device, start: Start) -> Iterator[Any]:
        batches = map(self.fetcher, tasks)
        return map(pinned, batches) if should_pin(self.pin_memory, device) else batches

    def close(self) -> None:
        """It has no processes."""


class DataLoaderExecutor:
    """A DataLoader whose sampler is the endless tasks, so that its workers prefetch across the ends of epochs."""

    def __init__(self, fetcher: Fetcher, arguments: Mapping[str, Any], seconds: float, seeds: WorkerSeeds) -> None:
        self._dataset = WorkerDataset(fetcher, arguments.get("worker_init_fn"))
        self._arguments = {**arguments, "worker_init_fn": init_worker, "persistent_workers": True}
        self._seconds, self._seeds, self._tasks = seconds, seeds, _Tasks()
        self._loader: DataLoader[Any] | None = None

    def run(self, tasks: Iterator[FetchTask], device: torch.device, start: Start) -> Iterator[Any]:
        if self._loader is None:
            self._loader = self._build(device, start)
        watchdog = self._loader.multiprocessing_context
        self._tasks.current = watchdog.excusing(tasks)
        # The thread that pins memory takes the current device for its own.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            results = watchdog.wait(iter, self._loader)
        return map(Result.open, map(watchdog.wait, repeat(next), repeat(results)))

    def close(self) -> None:
        self._loader = None

    def _build(self, device: torch.device, start: Start) -> DataLoader[Any]:
        arguments: dict[str, Any] = self._arguments | {
            "dataset": self._dataset,
            "generator": self._seeds.generator(*start),
        }
        arguments["pin_memory"] = should_pin(arguments.get("pin_memory"), device)
        loader: DataLoader[Any] = DataLoader(batch_size=None, sampler=self._tasks, **arguments)
        context = loader.multiprocessing_context or multiprocessing.get_context()
        loader.multiprocessing_context = Watchdog(context, self._seconds)
        return loader


class _Tasks:
    """The DataLoader's sampler."""

    current: Iterator[FetchTask]

    def __iter__(self) -> Iterator[FetchTask]:
        return self.current

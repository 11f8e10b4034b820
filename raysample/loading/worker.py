"""What runs in a DataLoader's subprocess."""

import gc
import multiprocessing
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from raysample._default_device import clear_default_device
from raysample._process import cloud_pickler, in_ray
from raysample.loading.fetching import Fetcher, FetchTask
from raysample.loading.results import PickledResult, Result, failed


@dataclass(frozen=True)
class WorkerDataset:
    """The DataLoader's dataset, if it has subprocesses."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], Any] | None

    def __getitem__(self, task: FetchTask) -> PickledResult:
        try:
            return PickledResult(Result(self.fetcher(task)))
        except Exception as error:  # torch would send its class by name, and drop it if it has none.
            return PickledResult(failed(error, "a DataLoader subprocess"))

    def __reduce__(self) -> tuple[Any, ...]:
        """For spawned subprocesses."""
        fields = self.fetcher, self.worker_init_fn
        return (_unpickle, (cloud_pickler().dumps(fields),)) if in_ray() else (WorkerDataset, fields)


def require_picklable(fetcher: Fetcher, context: Any) -> None:
    """Refuse the functions of views that cannot reach subprocesses which are started in this context."""
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if (method or multiprocessing.get_all_start_methods()[0]) == "fork":
        return
    for each in (each for transform in fetcher.transforms if transform for each in transform.functions):
        try:
            (cloud_pickler() if in_ray() else pickle).dumps(each.function)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                f"the function {each.name!r} of a view cannot be pickled, so the loader's subprocesses cannot get it "
                f"({error}): define it at the top of a module, or pass multiprocessing_context='fork'"
            ) from error


def init_worker(worker: int) -> None:
    """The DataLoader's `worker_init_fn`. It shows the user's code the user's dataset, or for a mix a dict of them."""
    gc.freeze()  # The parent's garbage may hold CUDA or pinned tensors, and freeing one after a fork aborts.
    clear_default_device()
    info: Any = get_worker_info()
    fetcher, worker_init_fn = info.dataset.fetcher, info.dataset.worker_init_fn
    readers = dict(zip(fetcher.names, fetcher.readers, strict=True))
    datasets = {name: reader.dataset for name, reader in readers.items() if reader and reader.dataset is not None}
    object.__setattr__(info, "dataset", datasets if len(readers) > 1 else datasets.get(fetcher.names[0]))
    if worker_init_fn:
        try:
            worker_init_fn(worker)
        except Exception as error:
            raise RuntimeError(f"worker_init_fn raised {error!r}") from error


def _unpickle(payload: bytes) -> WorkerDataset:
    return WorkerDataset(*pickle.loads(payload))

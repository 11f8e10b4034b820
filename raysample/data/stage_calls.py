"""What runs in the cluster's processes: one stage, for one micro-batch."""

import pickle
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any

import ray
import ray.cloudpickle

from raysample._default_device import cpu_as_default
from raysample.data.packed_result import PackedResult
from raysample.loading.results import Result, failed
from raysample.sources.fingerprint import digest

_FETCH_SECONDS = 600


@dataclass(frozen=True)
class Steps:
    """A stage's steps in the object store. Ranks with equal ones share one copy in each process."""

    digest: str
    is_last: bool
    pickled: Any = field(compare=False)

    @classmethod
    def put(cls, steps: tuple[Any, ...], *, is_last: bool) -> "Steps":
        pickled = ray.cloudpickle.dumps(steps)  # type: ignore[no-untyped-call]
        return cls(digest(pickled), is_last, ray.put(pickled))


def run_stage(steps: Steps, task: Any, *_: Any) -> tuple[Any, None]:
    """The task for the next stage, or from the last a batch. An error waits its turn: the batches before it are good.

    The first stage gets its task pickled. The second value is for a later call to wait for.
    """
    if isinstance(task, PackedResult):
        return task, None
    try:
        task = pickle.loads(task) if isinstance(task, bytes) else task
        for step in _loaded(steps):
            with cpu_as_default():  # Unpickling has imported the user's modules, which may set a device.
                task = step(task)
        return PackedResult.of(Result(task)) if steps.is_last else task, None
    except Exception as error:
        return PackedResult.of(failed(error, "a process on the cluster")), None


class StageActor:
    def warm_up(self) -> None:
        import_module("raysample.data.stages")

    def run(self, *arguments: Any) -> Any:
        return run_stage(*arguments)[0]


@lru_cache(maxsize=8)
def _loaded(steps: Steps) -> Any:
    return pickle.loads(ray.get(steps.pickled, timeout=_FETCH_SECONDS))

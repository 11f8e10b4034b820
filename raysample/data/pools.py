"""Where a stage's calls go: to Ray tasks, or to a pool of actors."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from raysample.data.stage_calls import StageActor, run_stage
from raysample.data.stages import Stage

_GROW_SECONDS = _ASK_SECONDS = 1
_IGNORED = ("max_concurrency", "retry_exceptions", "max_task_retries", "num_returns")
"""Threads would share the seeded generators, and a user's exception is a result like any other. A call that Ray tried
again would wait for its own actor, whose node may be gone for good."""
_PLACEMENT = ("num_gpus", "memory", "resources", "accelerator_type", "label_selector", "scheduling_strategy")


def unfinished(references: list[Any]) -> list[Any]:
    return ray.wait(references, num_returns=len(references), timeout=0, fetch_local=False)[1] if references else []


class Tasks:
    def __init__(self, stage: Stage, world_size: int) -> None:
        self.stage, most = stage, stage.resources.most_tasks
        # Without max_calls, Ray would start a process for each call that has a GPU.
        self._function: Any = ray.remote(**{"max_calls": 0, **self._options(), "num_returns": 2})(run_stage)
        self._earlier: deque[Any] = deque(
            maxlen=math.ceil(most / (world_size if stage.is_shared else 1)) if most else 0
        )
        """The latest calls, if only so many may run at once. Each new one waits for the first of them."""

    def has_started(self, seconds: float) -> bool:
        """Whether it can take a call, after a wait of about so long at most."""
        return True

    def submit(self, *arguments: Any) -> Any:
        more = self.stage.resources.more_options
        function = self._function.options(**more()) if more else self._function
        waits_for = [self._earlier[0]] if self._earlier and len(self._earlier) == self._earlier.maxlen else []
        result, finished = function.remote(*arguments, *waits_for)
        self._earlier.append(finished)
        return result

    def lacking(self) -> dict[str, float]:
        """What a call needs, of the resources that the cluster has not enough of free."""
        free = ray.available_resources()
        return {name: need for name, need in self._needs().items() if free.get(name, 0) < need}

    def is_behind(self, most: int) -> None:
        """Hear that the loop is waiting for this stage, in which it has `most` calls at a time."""

    def mend(self) -> None:
        """Hear that a call has failed."""
        self._earlier.clear()

    def cancel(self, reference: Any) -> None:
        ray.cancel(reference, force=True)  # An interrupt could leave a process with half a reader or half an import.

    def close(self) -> None:
        self._earlier.clear()

    def _options(self) -> dict[str, Any]:
        given = {name: value for name, value in self.stage.resources.options.items() if name not in _IGNORED}
        # Not the caller's strategy, which may keep calls in its placement group. Nor SPREAD, which gives every node a
        # call now and then, so that an autoscaler never finds one idle.
        return {"num_cpus": 1, "scheduling_strategy": "DEFAULT", **given}

    def _needs(self) -> dict[str, float]:
        options = self._options()
        needs = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus"), "memory": options.get("memory")}
        return {name: need for name, need in (needs | (options.get("resources") or {})).items() if need}


@dataclass
class _Actor:
    handle: Any
    ready: Any
    """A call that only asks for an answer. It waits for the actor's first start, and fails during a restart."""
    calls: list[Any] = field(default_factory=list)
    has_served: bool = False
    has_answered: bool = False
    asked_at: float = field(default_factory=time.monotonic)

    def is_up(self) -> bool:
        if not (self.has_answered or unfinished([self.ready])):
            try:
                ray.get(self.ready)
            except ray.exceptions.ActorUnavailableError:
                if time.monotonic() - self.asked_at > _ASK_SECONDS:
                    self.ready, self.asked_at = self.handle.warm_up.remote(), time.monotonic()
                return False
            except ray.exceptions.RayError:  # Its calls will fail too, and say why.
                pass
            self.has_answered = True
        return self.has_answered


class Actors(Tasks):
    """The actors have names, by which all ranks find the same ones. Each lasts while the rank that made it does."""

    def __init__(self, stage: Stage) -> None:
        assert stage.resources.actors
        self.stage, (size, self._most) = stage, stage.resources.actors
        self._actors = [self._actor(slot) for slot in range(size)]
        self._turn, self._grown_at = time.time_ns(), time.monotonic()
        self._demand: list[Any] = []

    def has_started(self, seconds: float) -> bool:
        if not self._started():
            if waiting := unfinished([each.ready for each in self._actors]):
                ray.wait(waiting, timeout=seconds)
            else:
                time.sleep(seconds)
        return bool(self._started())

    def submit(self, *arguments: Any) -> Any:
        """To the least busy of those that have started: the cluster may have no room for the others."""
        started = self._started()
        for each in started:
            calls = unfinished(each.calls)
            each.calls, each.has_served = calls, each.has_served or len(calls) < len(each.calls)
        self._turn += 1
        first = self._turn % len(started)
        actor = min(started[first:] + started[:first], key=lambda each: len(each.calls))
        actor.calls.append(result := actor.handle.run.remote(*arguments))
        return result

    def lacking(self) -> dict[str, float]:
        return {} if self._started() else super().lacking()

    def is_behind(self, most: int) -> None:
        """A pool that may grow takes one more actor at a time, and leaves a CPU for the other stages."""
        size, now = len(self._actors), time.monotonic()
        is_due = now - self._grown_at > _GROW_SECONDS and all(each.has_served for each in self._actors)
        if size < min(self._most, most) and is_due:
            self._grown_at, needs = now, self._needs()
            free = ray.available_resources()
            has_room = all(free.get(name, 0) >= need + (name == "CPU") for name, need in needs.items())
            if has_room or self._exists(size):
                self._actors.append(self._actor(size))
            elif not unfinished(self._demand):
                self._demand = [self._ask_for_node()]

    def mend(self) -> None:
        """Give no call to an actor until it has answered again, and replace one whose rank has let go of it."""
        for slot, old in enumerate(self._actors):
            if old.has_answered:
                new = self._actor(slot)
                is_same = new.handle == old.handle  # Then the old handle stays, as it may be what keeps the actor.
                self._actors[slot] = replace(old, ready=new.ready, has_answered=False) if is_same else new

    def cancel(self, reference: Any) -> None:
        ray.cancel(reference)

    def close(self) -> None:
        for reference in unfinished(self._demand):
            super().cancel(reference)
        for actor in () if self.stage.is_shared else self._actors:
            ray.kill(actor.handle)
        self._actors = []

    def _started(self) -> list[_Actor]:
        return [each for each in self._actors if each.is_up()]

    def _actor(self, slot: int) -> _Actor:
        more = self.stage.resources.more_options
        options = {"max_restarts": -1, **self._options(), **(more() if more else {})}
        actors: Any = ray.remote(StageActor)
        handle = actors.options(**options, name=self._name(slot), get_if_exists=True).remote()
        return _Actor(handle, handle.warm_up.remote())

    def _ask_for_node(self) -> Any:
        """An autoscaler sees a waiting task as it would a waiting actor, which might take the last CPU and keep it."""
        options = self._options()
        place = {name: options[name] for name in _PLACEMENT if name in options}
        return ray.remote(**place, num_cpus=max(options["num_cpus"], 2))(lambda: None).remote()

    def _exists(self, slot: int) -> bool:
        with suppress(ValueError):
            return ray.get_actor(self._name(slot)) is not None
        return False

    def _name(self, slot: int) -> str:
        return f"raysample-{self.stage.pool}-{slot}"

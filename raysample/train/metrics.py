"""A plan's status as Ray metrics, which Prometheus collects from the driver's node with the prefix "ray_"."""

from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Gauge

_PLAN = ("run", "dataset")


class Gauges:
    """They are not counters, because a rollback takes them back. No tag names a rank: there may be thousands."""

    def __init__(self) -> None:
        self._step = Gauge("raysample_step", "The next step of the slowest rank.", _PLAN)
        self._draws = Gauge("raysample_source_draws", "Rows that a source gave before that step.", (*_PLAN, "source"))
        self._wait = Gauge(
            "raysample_data_wait_seconds", "How long a rank of this worker group has waited for data.", (*_PLAN, "rank")
        )

    def set(self, run: str, key: str, status: Mapping[str, Any]) -> None:
        tags = {"run": run, "dataset": key}
        self._step.set(status["step"], tags)
        for name, source in status["sources"].items():
            self._draws.set(source["drawn"], tags | {"source": name})
        if waits := [rank["seconds_waited"] for rank in status["ranks"].values()]:
            self._wait.set(max(waits), tags | {"rank": "slowest"})
            self._wait.set(sum(waits) / len(waits), tags | {"rank": "mean"})

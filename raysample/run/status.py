"""What `status()` says of a live run."""

from collections.abc import Mapping
from typing import Any

from raysample.plan import codec
from raysample.plan.spec import pass_length
from raysample.run.history import History

LOG_KEPT = 1000
"""How many of the latest changes a status shows."""
_SUMMARISED = ("step", "epoch", "world_size", "attempt")


def status_of(history: History, progress: Mapping[int, tuple[int, float]], leased: int) -> dict[str, Any]:
    """`progress` has each rank's next step and its wait for data. `leased` is the first step that can still change."""
    attempt, branch = history.attempts[-1], history.branches[-1]
    step = max(min((step for step, _ in progress.values()), default=0), branch.first_step)
    spec, state = attempt.spec, branch.active.timeline.step_state(step)
    shares, epoch_length = spec.shares(state.settings), state.settings.epoch_length
    if state.interleaver:
        drawn = state.interleaver.drawn()
    else:  # One source, or a ported mixture, of which only drawing all rows again would count each source's.
        drawn = {name: round((state.epoch * epoch_length + state.offset) * share) for name, share in shares.items()}
    return {
        "attempt": attempt.number,
        "world_size": attempt.group.size,
        "step": step,
        "epoch": state.epoch,
        "leased": leased,
        "batch": state.settings.batch,
        "ranks": {rank: {"step": at, "seconds_waited": waited} for rank, (at, waited) in sorted(progress.items())},
        "sources": {
            name: {
                "share": shares[name],
                "drawn": drawn.get(name, 0),
                "passes": drawn.get(name, 0) / (pass_length(spec.properties, name) or epoch_length),
            }
            for name in spec.names
        },
        "log": [
            {"attempt": change.attempt, "time": change.time, **codec.write_change(change.resolved)}
            for change in history.changes[-LOG_KEPT:]
        ],
    }


def summary_of(
    name: str | None, config_name: str | None, statuses: Mapping[str, Mapping[str, Any] | None] | None = None
) -> dict[str, Any]:
    """A run's entry in a list of runs. `statuses` has None for a plan whose position is not known at the moment."""
    datasets = {
        key: {field: status[field] if status else None for field in _SUMMARISED}
        for key, status in (statuses or {}).items()
    }
    return {
        "name": name or config_name,
        "config_name": config_name,
        "state": "running" if any((statuses or {}).values()) else "starting",
        "datasets": datasets,
    }

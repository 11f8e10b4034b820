"""What a run's folder or a checkpoint says about a plan, without the plan."""

import math
from dataclasses import dataclass, replace

from pyarrow import fs

from raysample._checks import suggestion
from raysample.plan import codec
from raysample.plan.differences import differences
from raysample.plan.spec import PlanSpec
from raysample.plan.state import SavedState, describe
from raysample.run.checkpoints import CHECKPOINT, find_checkpoint, lightning_advice
from raysample.run.history import Attempt, History, LoggedChange
from raysample.run.journal import Journal, journal_keys
from raysample.storage.location import Location

_CHECKPOINTS_READ = 8


@dataclass(frozen=True)
class Records:
    key: str
    run: Location
    spec: PlanSpec
    """Of the checkpoint, or of the last attempt that got as far as training."""
    fingerprints: dict[str, str | None]
    state: SavedState | None = None
    """If a checkpoint was asked for."""
    saved_step: int | None = None
    """Where the checkpoint stands, or the run's latest."""
    leased: int | None = None
    """No worker has heard of this step or a later one. None if there is no journal."""
    attempts: tuple[Attempt, ...] = ()
    changes: tuple[LoggedChange, ...] = ()


def read_records(folder: Location, key: str | None) -> Records:
    checkpoint = find_checkpoint(folder)
    keys = checkpoint.keys if checkpoint else journal_keys(folder.filesystem, folder.path)
    inner = [name for name, info in folder.listing().items() if info.type == fs.FileType.Directory]
    if not keys:
        runs = [name for name in inner[:100] if journal_keys(folder.filesystem, (folder / name).path)]
        hint = f"name one of the runs in it, {runs}" if runs else "it holds no raysample state and no journal"
        raise ValueError(f"{folder} is neither a checkpoint nor a run's folder: {hint}{lightning_advice(folder)}")
    key = key or (keys[0] if len(keys) == 1 else "train")
    if key not in keys:
        raise ValueError(f"{folder} has nothing on {key!r}{suggestion(key, keys)}: choose among {keys} with --key")
    if not checkpoint:
        latest = [name for name in inner if name.startswith(CHECKPOINT)][-_CHECKPOINTS_READ:]
        steps = [step for name in latest if (step := _saved_step(folder / name, key)) is not None]
        records = _from_journal(folder, key, None)
        if records is None:
            raise ValueError(f"the journal of {key!r} in {folder} is empty: its workers never started")
        return replace(records, saved_step=max(steps, default=None))
    state, run = SavedState.from_dict(checkpoint.read(key)), checkpoint.run
    return replace(_from_journal(run, key, state) or _from_state(run, key, state), state=state, saved_step=state.step)


def _saved_step(folder: Location, key: str) -> int | None:
    try:
        checkpoint = find_checkpoint(folder)
        saved = checkpoint.read(key) if checkpoint else None
    except (ValueError, OSError):  # It is being written or deleted.
        return None
    return None if saved is None else int(saved["step"])


def _from_journal(run: Location, key: str, state: SavedState | None) -> Records | None:
    history = History(Journal(run.filesystem, run.path, key).read())
    fitting = [
        attempt
        for attempt in history.attempts
        if not (state and differences(state.plan, describe(attempt.spec, attempt.fingerprints)))
    ]
    if not fitting:
        return None
    chosen = next((attempt for attempt in reversed(fitting) if attempt.first_step is not None), fitting[0])
    end = max(state.step, 1) if state else math.inf
    trained = tuple(each for each in history.attempts if each.first_step is not None and each.first_step < end)
    leased = max(attempt.reserved for attempt in history.attempts)
    return Records(
        key, run, chosen.spec, chosen.fingerprints, leased=leased, attempts=trained, changes=tuple(history.changes)
    )


def _from_state(run: Location, key: str, state: SavedState) -> Records:
    """The spec without its schedule, of which a state has only a digest."""
    try:
        settings, sources = codec.read_settings(state.plan), state.plan["sources"]
        locations = {field: number for number, field in enumerate(state.plan)}
        names = tuple(sorted(sources, key=lambda name: locations[f"{name}.length"]))
        fingerprints = {name: state.plan.get(f"{name}.fingerprint") for name in names}
        others = describe(PlanSpec(names, settings, {}), fingerprints)
    except codec.MALFORMED as error:
        raise ValueError(f"the state of {key!r} does not describe a plan ({error!r})") from error
    properties = {field: value for field, value in state.plan.items() if field not in others}
    return Records(key, run, PlanSpec(names, settings, properties), fingerprints)

"""Looks up what a run trained on, without a cluster."""

import os
from dataclasses import replace
from math import inf
from typing import Any

from raysample._checks import suggestion
from raysample.plan.differences import differences, require_consent
from raysample.plan.plan import Plan, compiled_of, with_history
from raysample.plan.resume import obstacle, resumed
from raysample.plan.state import SavedState, describe, file_name
from raysample.run.checkpoints import find_checkpoint, lightning_advice
from raysample.run.history import History
from raysample.run.journal import Journal, journal_keys
from raysample.storage.location import Location


def replay(plan: Plan, path: str | os.PathLike[str], key: str = "train", *, filesystem: Any = None) -> Plan:
    """`plan` with the changes that a run made, so that `.batch(step)` is what the run trained on at that step.

    Args:
        plan: The plan that the run was given.
        path: The run's folder, for the history of its latest attempt; or a checkpoint's, for the history that led to
            it. A path or a URI. A checkpoint that was moved out of its run's folder has lost the journal: if the loop
            or someone outside changed the plan, it then serves only for the steps from its own on.
        key: The plan's key in the trainer's `datasets`.
        filesystem: A `pyarrow.fs.FileSystem` that `path` is in, as for Ray's `storage_filesystem`.
    """
    location = Location.of(path, filesystem)
    filesystem, folder = location.filesystem, location.path
    compiled = compiled_of(plan)
    spec, stepper = compiled.spec, compiled.stepper
    description = describe(spec, {})
    checkpoint = find_checkpoint(location)
    saved = checkpoint.read(key) if checkpoint else None
    run = checkpoint.run if checkpoint and saved is not None else location
    history = History(Journal(filesystem, run.path, key).read(), spec, stepper)
    if saved is not None:
        state = SavedState.from_dict(saved)
        # If the run went on under this plan, it also serves for the checkpoints of that run's earlier plans.
        went_on = history.latest and not differences(describe(history.latest.active.spec, {}), description)
        require_consent(state.plan, description, differences(state.plan, description) if went_on else ())
        # Only the journal tells whether a source's new rows joined the pass.
        uses = [each for each in history.resumed_from if went_on and replace(each, appended=()) == state]
        grown = {name for name in spec.names if description[f"{name}.length"] > state.plan.get(f"{name}.length", inf)}
        state = next((each for each in reversed(uses) if grown >= set(each.appended)), state)
        return with_history(
            compiled, resumed(spec, stepper, state, [compiled.timeline, *history.timelines], history.outside)
        )
    if not history.attempts:
        kind, keys = ("states", checkpoint.keys) if checkpoint else ("journals", journal_keys(filesystem, folder))
        found = f"; it has {kind} for {keys}{suggestion(key, keys)}" if keys else lightning_advice(location)
        raise ValueError(
            f"{folder} is neither a checkpoint with {file_name(key)} nor a run's folder with a journal for "
            f"{key!r}{found}"
        )
    if history.latest is None:
        raise ValueError(
            f"the run in {folder} is not of this plan: {obstacle(describe(history.attempts[-1].spec, {}), description)}"
        )
    return with_history(compiled, history.latest.active.timeline, history.known_until())

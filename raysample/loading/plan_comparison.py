"""Tells a rank of a `torch.distributed` job if its plan is not that of the others.

The ranks meet in the job's key-value store, and none waits for another: a collective would hang a loader that only one
rank makes. Loaders count as the same where the same chain of calls made them, for the same time.
"""

import json
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raysample._warnings import warn
from raysample.loading.meeting import attempt_store, job_store
from raysample.plan.differences import differences, listing
from raysample.sources.fingerprint import digest

_made: Counter[str] = Counter()


def loader_identity() -> str:
    """The same on every rank that runs the same code. Without file names, which may differ from node to node."""
    calls = digest([(frame.f_code.co_qualname, line) for frame, line in traceback.walk_stack(None)])
    _made[calls] += 1
    return f"{calls}-{_made[calls]}"


def compare_with_first(identity: str, rank: int, description: Mapping[str, Any]) -> None:
    """The first rank to come leaves its description, and each later one compares its own with that."""
    if job_store() is None:
        return
    with suppress(RuntimeError):  # The rank that hosts the store has finished.
        own = json.dumps([rank, description])
        first, theirs = json.loads(attempt_store().compare_set(f"plan-{identity}", "", own))
        if fields := differences(theirs, description):
            warn(
                f"the ranks have different plans, so their rows overlap or their steps do not match:\n"
                f"{listing(fields, theirs, description, f'on rank {first}', f'on rank {rank}')}\n"
                "Give all ranks the same data, batch and seed: the loader shards each batch itself"
            )

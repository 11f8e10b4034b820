"""A run's changes, as a reader wants them: in shares, and with a ramp's many stairs as one entry."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raysample.cli.records import Logged

_SHORTEST_SERIES = 6
_SOURCES_NAMED = 8


def summarise(changes: Sequence[Logged]) -> list[dict[str, Any]]:
    kinds: dict[Any, list[Logged]] = {}
    for change in changes:
        kinds.setdefault((change.edit.by, change.attempt, *change.edit.values), []).append(change)
    entries = [_entry(series) for kind in kinds.values() for series in _series(kind)]
    return sorted(entries, key=lambda entry: entry["at"])


def in_words(change: Mapping[str, Any]) -> str:
    parts = []
    if change.get("skip"):
        parts.append(f"skip {change['skip']:,} step(s), up to step {change['at'] + change['skip'] - 1:,}")
    if change.get("weights"):
        largest = sorted(change["weights"].items(), key=lambda item: -item[1])
        named = [f"{name} {percent(share)}" for name, share in largest[:_SOURCES_NAMED]]
        unit = f" (of {change['of']})" if "of" in change else ""
        parts.append(", ".join(named + ["..."] * (len(largest) > _SOURCES_NAMED)) + unit)
    if change.get("batch"):
        parts.append(f"batch {change['batch']:,}")
    if released := [name for name in ("weights", "batch") if change.get(name, True) is None]:
        parts.append(f"release the {' and the '.join(released)}")
    series = f"{change['count']:,} changes, by step {change['until']:,} to: " if change.get("count", 1) > 1 else ""
    return series + "; ".join(parts)


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.2g}%"


def _series(changes: list[Logged]) -> Iterator[list[Logged]]:
    """Changes that follow each other at an even pace stay together. The others come one by one."""
    start = 0
    while start < len(changes):
        gaps, stop = set(), start + 1
        while stop < len(changes) and not changes[stop].edit.skip:
            gaps.add(changes[stop].edit.at - changes[stop - 1].edit.at)
            if max(gaps) - min(gaps) > 1:
                break
            stop += 1
        stop = stop if stop - start >= _SHORTEST_SERIES else start + 1
        yield changes[start:stop]
        start = stop


def _entry(series: list[Logged]) -> dict[str, Any]:
    edit, rules, attempt = series[-1]
    values: dict[str, Any] = dict(edit.values) | ({"skip": edit.skip} if edit.skip else {})
    if values.get("weights"):
        values["weights"] = rules.shares(replace(rules.tuning, weights=values["weights"]))
    when = {"at": series[0].edit.at, "until": edit.at, "count": len(series)}
    return when | {"by": edit.by, "attempt": attempt} | values

"""The questions that `inspect` answers, each as JSON values."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import numpy as np

import raysample as rs
from raysample._checks import brief, suggestion
from raysample.batching.batch import Batch
from raysample.batching.stepper import StepState
from raysample.cli import change_summary, terminal
from raysample.cli.inspect.readable import readable_rows
from raysample.cli.inspect.scanning import Scan, epoch_steps, has_lengths, reach, window_starts
from raysample.cli.inspect.stored_sampler import StoredSampler
from raysample.cli.inspect.subject import Subject
from raysample.cli.inspect.survey import Survey
from raysample.cli.plan_sources import has_content
from raysample.files.listing import Report
from raysample.plan.plan import compiled_of
from raysample.plan.state import file_name

Answer = dict[str, Any]

MOST_LISTED = 2**18
"""The most rows or steps in one answer."""
_REPLACED = 'a loader with on_error="replace" puts other rows in the place of excluded ones, and those are not shown'


def overview(subject: Subject, found: Survey | None) -> Answer:
    """`found` is None if the plan is not known, or there are no steps to go through."""
    spec, records, plan = subject.spec, subject.records, subject.known_plan
    settings = records.state.snapshot.step_state.settings if records and records.state else spec.settings
    shares, sampler = spec.shares(settings), StoredSampler.of(spec)
    sources = {
        name: {
            "length": spec.properties.get(f"{name}.length"),
            "order": spec.properties.get(f"{name}.order"),
            "weight": share,
        }
        for name, share in shares.items()
    }
    answer: Answer = {
        "answer": "overview",
        "kind": subject.kind,
        "path": subject.location.path,
        "key": records and records.key,
        "saved_step": records and records.saved_step,
        "seed": settings.seed,
        "batch": settings.batch,
        "batching": spec.properties.get("batching", "rows"),
        "sampler": sampler and asdict(sampler),
        "unit": "tokens" if spec.row_tokens else "rows",
        "steps_in_epoch": plan and epoch_steps(plan),
        "steps": None,
        "padding": None,
        "sources": sources,
        "changes": change_summary.summarise(subject.changes, _starts(subject, found)),
        "attempts": [
            {"number": each.number, "world_size": each.group.size, "first_step": each.first_step, "time": each.time}
            for each in (records.attempts if records else ())
        ],
    }
    if found is None:
        return answer
    rows, tokens = found.rows.sum(0), found.tokens.sum(0)
    amounts = tokens if spec.row_tokens else rows
    for number, name in enumerate(subject.plan.names):
        if source := sources.get(name):
            share = float(amounts[number] / (amounts.sum() or 1))
            length = len(compiled_of(subject.plan).sources[name])  # With --plan, perhaps that of before it grew.
            passes = rows[number] / (length or 1)  # A ConcatDataset may have an empty source.
            source |= {"length": length, "share": share, "drawn": rows[number], "passes": passes}
            source |= {"tokens": _whole_if_so(tokens[number])} if has_lengths(subject.plan) else {}
    padding = float(1 - tokens.sum() / found.padded.sum()) if found.padded.any() else None
    skipped = len(found.steps) - int(found.trained.sum())
    return answer | {"steps": [found.steps.start, found.steps.stop], "skipped": skipped, "padding": padding}


def _starts(subject: Subject, found: Survey | None) -> dict[int, int] | None:
    # By the rules, since the plan may not be known.
    if "window" not in subject.spec.properties:
        return None
    steps = {change.resolved.at for change in subject.changes if change.resolved.values}
    return window_starts(subject.plan, steps, found.steps.stop) if found else {}


def rows_of_step(subject: Subject, step: int, world_size: int | None, report: Report) -> Answer:
    plan, records, attempt = subject.plan, subject.records, subject.attempt_at(step)
    step_state, is_skipped = reach(plan, step), compiled_of(plan).is_skipped(step)
    world_size = world_size or (attempt.group.size if attempt else 1)
    if records and records.leased is not None and step >= records.leased:
        report(f"the run never got to step {step:,}: these are the rows that it would have had")
    elif records and records.saved_step is None:
        report(f"no checkpoint has a {file_name(records.key)} that would tell whether the run got to step {step:,}")
    elif records and not records.state and step >= (records.saved_step or 0):
        report(f"step {step:,} is not in a checkpoint yet, so the run may have stopped before it")
    if records and not attempt and world_size == 1:
        report("a checkpoint does not say how many ranks there were: give --world-size to see their parts")
    with terminal.progress("working out the step", None):
        rows, excluded = _rows_by_rank(plan, step_state, step, world_size)
    if excluded:
        report(_REPLACED)
    for name, source in compiled_of(plan).sources.items():
        if has_content(source) and (own := [row for row in rows if row["source"] == name]):
            contents = readable_rows(source, np.array([row["row"] for row in own]))
            for row in own:
                row["content"] = contents[row["row"]]
    if records and rows and not any("content" in row for row in rows):
        report("the run kept no copy of its rows: to see their content, give a plan over its data with --plan")
    facts = {"step": step, "epoch": step_state.epoch, "skipped": is_skipped, "world_size": world_size}
    return {"answer": "step", **facts, "attempt": attempt and attempt.number, "rows": rows, "excluded": excluded}


def _rows_by_rank(plan: rs.Plan, state: StepState, step: int, world_size: int) -> tuple[list[Answer], list[Answer]]:
    """The rows that the ranks get, and those that they leave out."""
    stepper, exclusions = compiled_of(plan).stepper, compiled_of(plan).timeline.exclusions(step)
    if (size := len(stepper.batch(state, step))) > MOST_LISTED:
        raise ValueError(
            f"step {step:,} has {size:,} rows, and {MOST_LISTED:,} can be listed: use plan.batch in Python"
        )
    rows: list[Answer] = []
    excluded: list[Answer] = []
    for rank in range(world_size):
        rank_slice = stepper.rank_slice(state, range(step, step + 1), rank, world_size)
        if rank_slice.counts[0]:  # Otherwise it holds filler.
            mask = exclusions.mask(plan.names, rank_slice.rows, step)
            for row, is_excluded in zip(_samples(plan, rank_slice.rows), mask, strict=True):
                (excluded if is_excluded else rows).append({"rank": rank, **row})
        if len(rows) + len(excluded) == size:
            break
    return rows, excluded


def steps_of_row(subject: Subject, spelt: str, steps: range) -> Answer:
    plan, (name, _, number) = subject.plan, spelt.rpartition(":")
    name = name or (plan.names[0] if len(plan.names) == 1 else "")
    if not (name and number.isascii() and number.isdigit()):
        raise ValueError(f"expected a source and a row's number, such as {plan.names[0]}:17, not {brief(spelt)}")
    if name not in plan.names:
        raise ValueError(f"there is no source {name!r}{suggestion(name, plan.names)}, only {brief(list(plan.names))}")
    row, length = int(number), len(compiled_of(plan).sources[name])
    if row >= length:
        raise ValueError(f"source {name!r} has no row {row:,}: its rows are numbered from 0 to {length - 1:,}")
    scan, source, hits = Scan(plan, steps), plan.names.index(name), []
    with terminal.progress("searching", len(steps)) as tell:
        for part, rows, ends in scan.chunks():
            where = np.flatnonzero((rows.index == row) & (rows.source == source))
            hits += [part[turn] for turn in np.unique(np.searchsorted(ends, where, side="right")).tolist()]
            if len(hits) >= MOST_LISTED:
                break
            tell(part.stop - steps.start)
    answer = {"answer": "row", "source": name, "row": row, "steps": [steps.start, scan.end], "found": hits}
    return answer | {"excluded_from": _excluded_from(plan, name, row, range(steps.start, scan.end))}


def _excluded_from(plan: rs.Plan, name: str, row: int, steps: range) -> int | None:
    """The first of these steps that would leave a row out."""

    def is_excluded(step: int) -> bool:
        return bool(compiled_of(plan).timeline.exclusions(step).covers(name, np.array([row]), step)[0])

    return steps[bisect_left(steps, True, key=is_excluded)] if steps and is_excluded(steps[-1]) else None


def first_difference(one: Subject, other: Subject, steps: range) -> Answer:
    """Steps are the same if they hold the same rows of the same sources, in the same order."""
    ours, theirs = one.fingerprints(), other.fingerprints()
    changed = [name for name, step_state in ours.items() if step_state and theirs.get(name) not in (None, step_state)]
    plans = one.plan, other.plan
    scans = [Scan(plan, steps) for plan in plans]
    renamed = np.array([plans[0].names.index(name) if name in plans[0].names else -1 for name in plans[1].names])
    answer: Answer = {"answer": "diff", "paths": [one.location.path, other.location.path], "other_content": changed}
    with terminal.progress("comparing", len(steps)) as tell:
        for pair in zip_longest(*(scan.batches() for scan in scans), fillvalue=(math.inf, None)):
            step = min(number for number, _ in pair)
            if step >= min(scan.end for scan in scans):
                break
            left, right = batches = [batch if number == step else None for number, batch in pair]
            if left is None or right is None or not _are_equal(left, right, renamed):
                sides = [
                    None if batch is None else list(_samples(plan, batch))
                    for plan, batch in zip(plans, batches, strict=True)
                ]
                return answer | {"steps": [steps.start, step + 1], "step": step, "rows": sides}
            if not step % 256:
                tell(int(step) - steps.start)
    return answer | {"steps": [steps.start, min(scan.end for scan in scans)], "step": None, "rows": None}


def _are_equal(left: Batch, right: Batch, renamed: Any) -> bool:
    pairs: list[Any] = [(left.index, right.index), (left.source, renamed[right.source])]
    pairs += [(left.offset, right.offset), (left.pack, right.pack)]
    return all(np.array_equal(ours, theirs) for ours, theirs in pairs if ours is not None or theirs is not None)


def _samples(plan: rs.Plan, batch: Batch) -> Iterator[Answer]:
    arrays = {"row": batch.index, "length": batch.length, "offset": batch.offset, "pack": batch.pack}
    columns = {name: array.tolist() for name, array in arrays.items() if array is not None}
    for position, source in enumerate(batch.source[:MOST_LISTED].tolist()):
        yield {"source": plan.names[source]} | {name: column[position] for name, column in columns.items()}


def _whole_if_so(value: float) -> int | float:
    return int(value) if value == int(value) else float(value)

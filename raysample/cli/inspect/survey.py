"""How much a range of steps draws from each source, and how much of it is padding."""

from dataclasses import dataclass

import numpy as np

import raysample as rs
from raysample._arrays import Array
from raysample.cli import terminal
from raysample.cli.inspect.scanning import Scan, has_lengths, is_ported, is_windowed
from raysample.plan.lease import StepRange
from raysample.plan.plan import compiled_of

_BINS = 160


@dataclass(frozen=True)
class Survey:
    """Sums over consecutive groups of steps. Skipped steps count for nothing."""

    steps: range
    edges: list[int]
    trained: Array
    """Steps in each group."""
    rows: Array
    """By group and source, as Python ints: they may pass 2^63."""
    tokens: Array
    """The same in the unit of the lengths, or by a row's mean if the weights count tokens. Else zeros."""
    padded: Array
    """What each group's steps take up with their padding."""


def survey(plan: rs.Plan, steps: range) -> Survey:
    scan, width = Scan(plan, steps), -(-len(steps) // _BINS)
    found = _survey(scan, width)
    # Cut short by the limit, it would have too few groups for a chart.
    return (
        found
        if len(found.edges) > min(len(found.steps), 20)
        else _survey(Scan(plan, found.steps), -(-len(found.steps) // 40))
    )


def _survey(scan: Scan, width: int) -> Survey:
    plan, steps = scan.plan, scan.steps
    bins, sources = -(-len(steps) // width), len(plan.names)
    trained, padded = np.zeros(bins), np.zeros(bins)
    rows, tokens = np.zeros((bins, sources), object), np.zeros((bins, sources))
    needs_rows = is_windowed(plan) or is_ported(plan)
    with terminal.progress("counting draws", len(steps)) as tell:
        for leased in scan.ranges(width):
            group = (leased.steps.start - steps.start) // width
            if not needs_rows:
                trained[group] += len(leased.steps)
                rows[group] += _drawn(plan, leased)
            for part, rank_slice in scan.rows(leased) if needs_rows else ():
                trained[group] += len(part)
                # A document that is packed in several pieces is one draw.
                drawn = (
                    rank_slice.rows.source
                    if rank_slice.rows.offset is None
                    else rank_slice.rows.source[rank_slice.rows.offset == 0]
                )
                rows[group] += np.bincount(drawn, minlength=sources).astype(object)
                if rank_slice.rows.length is not None:
                    tokens[group] += np.bincount(rank_slice.rows.source, rank_slice.rows.length, sources)
                    padded[group] += np.dot(rank_slice.counts, rank_slice.longest)
            tell(leased.steps.stop - steps.start)
    if (means := compiled_of(plan).spec.row_tokens) and not has_lengths(plan):  # Chunks and packs.
        tokens = rows.astype(float) * [means[name][0] / means[name][1] for name in plan.names]
    edges = [*range(steps.start, scan.end, width), scan.end]
    kept = slice(len(edges) - 1)
    return Survey(range(steps.start, scan.end), edges, trained[kept], rows[kept], tokens[kept], padded[kept])


def _drawn(plan: rs.Plan, leased: StepRange) -> Array:
    """With a fixed batch and a native order, there is no need to work out the rows."""
    first, last = (
        compiled_of(plan).stepper.advance(leased.step_state, step) for step in (leased.steps.start, leased.steps.stop)
    )
    if first.interleaver is None or last.interleaver is None:
        return np.array(
            [min(len(leased.steps) * first.settings.batch, first.settings.epoch_length - first.offset)], object
        )
    before, after = first.interleaver.drawn(), last.interleaver.drawn()
    return np.array([after.get(name, 0) - before.get(name, 0) for name in plan.names], object)

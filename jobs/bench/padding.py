"""Measure the padding and the planning time of token batches, beside lhotse's bucketing sampler.

    python jobs/bench/padding.py

Each plans one epoch of the same log-normal lengths under the same budget. Time is CPU time until every step's rows are
known, and leaves out making the lengths and lhotse's cuts.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import raysample as rs

Lengths = NDArray[np.int64]
PACKED_LENGTH = 2048


def log_normal(rows: int) -> Lengths:
    """mu 4 and sigma 0.8, clipped to 1..1024."""
    return np.clip(np.random.RandomState(0).lognormal(4, 0.8, rows), 1, 1024).astype(np.int64)


def planned(lengths: Lengths, batch: Any) -> list[Any]:
    plan = rs.Plan(range(len(lengths)), batch)
    # An epoch's length is not asked for first: that would plan its windows, and the steps would plan them again.
    batches: list[Any] = []
    tokens = int(lengths.sum())
    while tokens:
        batches.append(plan.batch(len(batches)))
        tokens -= int(batches[-1].length.sum())
    return batches


def with_tokens(lengths: Lengths, budget: int) -> Iterable[tuple[int, int]]:
    return [(len(step) * step.length.max(), step.length.sum()) for step in planned(lengths, rs.Tokens(budget, lengths))]


def with_packing(lengths: Lengths, budget: int) -> Iterable[tuple[int, int]]:
    steps = planned(lengths, rs.Packed(max(1, budget // PACKED_LENGTH), PACKED_LENGTH, lengths))
    return [((step.pack[-1] + 1) * PACKED_LENGTH, step.length.sum()) for step in steps]


def with_lhotse(cuts: Any, budget: int, **arguments: Any) -> Iterable[tuple[int, int]]:
    from lhotse.dataset import DynamicBucketingSampler

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # In memory, so that no reading is timed.
        sampler = DynamicBucketingSampler(cuts, max_duration=budget, shuffle=True, **arguments)
    for batch in sampler:
        durations = [int(cut.duration) for cut in batch]
        yield len(durations) * max(durations), sum(durations)


def measure(
    rows: int = 200_000, budget: int = 8192, buckets: Iterable[int] = (10, 100, 1000)
) -> dict[str, dict[str, float]]:
    """For each planner: "padding", "budget_used" and "largest_step" as fractions, "steps" and "seconds".

    lhotse runs once for each number of `buckets`. Its default is 10; more pad less, and use less of the budget.
    """
    from lhotse import CutSet, MonoCut

    lengths = log_normal(rows)
    cuts = CutSet.from_cuts(MonoCut(str(row), 0, float(length), 0) for row, length in enumerate(lengths))
    planners: dict[str, Callable[[], Iterable[tuple[int, int]]]] = {
        "raysample Tokens": partial(with_tokens, lengths, budget),
        "raysample Packed": partial(with_packing, lengths, budget),
        **{f"lhotse, {count} buckets": partial(with_lhotse, cuts, budget, num_buckets=count) for count in buckets},
    }
    figures = {}
    for name, planner in planners.items():
        began = time.process_time()
        padded, real = np.array(list(planner())).T
        seconds = time.process_time() - began
        if real.sum() != lengths.sum():
            raise RuntimeError(f"{name} planned {real.sum():,} of {lengths.sum():,} tokens")
        figures[name] = {
            "padding": float(1 - real.sum() / padded.sum()),
            "budget_used": float(padded.mean() / budget),
            "largest_step": float(padded.max() / budget),
            "steps": len(padded),
            "seconds": seconds,
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--budget", type=int, default=8192)
    parser.add_argument("--buckets", type=int, nargs="*", default=[10, 100, 1000], help="lhotse runs once with each")
    print(f"{'':<22}{'padding':>9}{'budget used':>13}{'largest step':>14}{'steps':>8}{'seconds':>9}")
    for name, row in measure(**vars(parser.parse_args())).items():
        shares = f"{row['padding']:>9.2%}{row['budget_used']:>13.1%}{row['largest_step']:>14.1%}"
        print(f"{name:<22}{shares}{row['steps']:>8,}{row['seconds']:>9.2f}")


if __name__ == "__main__":
    main()

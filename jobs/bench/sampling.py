"""Measure what per-sample seeds cost, and how long weighted orders take to build and to draw from.

    python jobs/bench/sampling.py

All times are CPU times of one process.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import raysample as rs


def seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def seeding_cost(batch: int, rows: int = 20_000) -> float:
    """Seconds that `seed_samples` adds to a sample of a dataset that does nothing, from the best of three epochs."""
    loaders = [rs.Loader(rs.Plan(range(rows), batch), seed_samples=each) for each in (False, True)]
    plain, seeded = (min(seconds(partial(list, loader)) for _ in range(3)) for loader in loaders)
    return (seeded - plain) / rows


def weighted_times(rows: int, replacement: bool) -> list[float]:
    """Seconds to build the order, to get a pass's first step, and to draw the next million rows."""
    weights = np.random.RandomState(0).exponential(size=rows)
    began = time.process_time()
    plan = rs.Plan(rs.Weighted(range(rows), weights, replacement=replacement), 1000)
    built = time.process_time() - began
    return [built, seconds(lambda: plan.batch(0)), seconds(lambda: [plan.batch(step) for step in range(1, 1001)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10**8, help="of the weighted source")
    rows = parser.parse_args().rows
    for batch in 8, 256:
        print(f"seed_samples, {batch} rows a batch: {seeding_cost(batch) * 1e6:.0f} us a sample")
    for replacement in True, False:
        built, first, more = weighted_times(rows, replacement)
        print(f"{replacement=}: built in {built:.1f} s, first step {first:.3f} s, a million draws {more:.2f} s")


if __name__ == "__main__":
    main()

"""Measure the ports' speed and memory against the ways of their originals.

    python jobs/bench/ports.py

Speed is in CPU time, the best of three. Memory is how far the peak resident size rises during a full pass, in a
process of its own, on Linux.
"""

import argparse
import collections
import itertools
import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raysample as rs
from raysample import samplers

SIZES = (600_000, 300_000, 100_000)
LIST = "a Python list of all indices"


def choice_per_item(count: int) -> Iterator[int]:
    """NeMo's way: one `np.random.choice` for each item."""
    datasets, shares = [range(size) for size in SIZES], np.array(SIZES) ** (1 / 5)
    orders, shares = [iter(np.random.permutation(size)) for size in SIZES], shares / shares.sum()
    for _ in range(count):
        chosen = np.random.choice(np.arange(len(SIZES)), p=shares)
        yield datasets[chosen][next(orders[chosen])]


def through_plan(order: rs.Ported) -> Iterator[int]:
    return itertools.chain.from_iterable(rs.Plan(order, batch=1024).sampler())


def rate(make: Callable[[], Iterable[Any]]) -> float:
    best = 0.0
    for _ in range(3):
        began = time.process_time()
        count, _ = collections.deque(enumerate(make(), 1), maxlen=1)[0]
        best = max(best, count / (time.process_time() - began))
    return best


def one_pass(name: str, n: int) -> Iterable[Any]:
    """On one rank, which holds the most."""
    if name == LIST:
        return list(range(n))
    if name == "torch's DistributedSampler":
        return torch.utils.data.DistributedSampler(range(n), 1, 0)  # type: ignore[arg-type]
    if name == "ConcatDataset":
        return samplers.ConcatDataset([range(n // 2)] * 2, seed=0)
    if name == "DistInfiniteBatchSampler":
        return itertools.islice(itertools.chain.from_iterable(samplers.DistInfiniteBatchSampler(1, 0, n, 256)), n)
    return itertools.islice(getattr(samplers, name)(range(n), shuffle=True, seed=0), n)


def peak_megabytes(name: str, n: int) -> float:
    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    collections.deque(one_pass(name, 1000), maxlen=0)  # Loads the code that a pass runs.
    before = status("VmRSS")
    collections.deque(one_pass(name, n), maxlen=0)
    return (status("VmHWM") - before) / 1e6


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10**7, help="of each sampler's dataset")
    n = parser.parse_args(argv).rows
    torch.set_num_threads(1)
    datasets = [range(size) for size in SIZES]
    mixes: dict[str, Callable[[], Iterable[Any]]] = {
        "one np.random.choice an item": partial(choice_per_item, 100_000),
        "ConcatDataset, global generator": partial(samplers.ConcatDataset, datasets),
        "ConcatDataset, seed=0": partial(samplers.ConcatDataset, datasets, seed=0),
        "Ported(ConcatDataset), 8 ranks": partial(through_plan, rs.Ported(samplers.ConcatDataset, datasets, ranks=8)),
    }
    rates = {name: rate(make) for name, make in mixes.items()}
    print(f"{'Mixing':<36}{'items/s':>12}{'speed-up':>10}")
    for name, speed in rates.items():
        print(f"{name:<36}{speed:>12,.0f}{speed / next(iter(rates.values())):>9.1f}x")

    ports = [name for name in samplers.__all__ if name.endswith("Sampler") or name == "ConcatDataset"]
    names = [LIST, "torch's DistributedSampler", *ports]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.starmap(peak_megabytes, [(name, n) for name in names], chunksize=1)
    print(f"\n{f'A pass over {n:,} rows':<36}{'items/s':>12}{'peak MB':>10}{'of a list':>11}")
    for name, peak in zip(names, peaks, strict=True):
        print(f"{name:<36}{rate(partial(one_pass, name, n)):>12,.0f}{peak:>10.0f}{peak / peaks[0]:>11.0%}", flush=True)


if __name__ == "__main__":
    main()

"""How quickly each library turns out indices. No rows are read."""

import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

RANKS, BATCH = 8, 256
SHARE = BATCH // RANKS
SOURCES, SOURCE_ROWS = 100, 100_000
WEIGHTS = [1 / k for k in range(1, SOURCES + 1)]

Batches = Callable[[int, int], Iterator[Any]]
"""From a length and a step to rank 0's batches from that step on."""


def _raysample() -> Batches:
    import raysample as rs

    def batches(length: int, step: int) -> Iterator[Any]:
        return iter(rs.Plan(range(length), BATCH, schedule=[rs.Change(0, skip=step)] if step else ()).sampler(0, RANKS))

    return batches


def _torch() -> Batches:
    from torch.utils.data import BatchSampler, DistributedSampler

    def batches(length: int, step: int) -> Iterator[Any]:
        rows: Any = range(length)
        return itertools.islice(BatchSampler(DistributedSampler(rows, RANKS, 0), SHARE, drop_last=False), step, None)

    return batches


def _torchdata() -> Batches:
    from torch.utils.data import BatchSampler
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def batches(length: int, step: int) -> Iterator[Any]:
        sampler = StatefulDistributedSampler(range(length), RANKS, 0)
        sampler.load_state_dict({"yielded": step * SHARE})
        return iter(BatchSampler(sampler, SHARE, drop_last=False))

    return batches


def _grain() -> Batches:
    import grain

    def batches(length: int, step: int) -> Iterator[Any]:
        return _by_index(grain.MapDataset.range(length).shuffle(0)[::RANKS].batch(SHARE, batch_fn=list), step)

    return batches


def _by_index(dataset: Any, step: int) -> Iterator[Any]:
    """Quicker than Grain's own iterator, whose threads only help when rows are read."""
    return (dataset[number] for number in range(step, len(dataset)))


LIBRARIES = {"raysample": _raysample, "torch": _torch, "torchdata": _torchdata, "Grain": _grain}


def epoch(library: str, length: int) -> float:
    """Indices a second over one epoch, set-up included."""
    batches = LIBRARIES[library]()
    return max(_rate(lambda: batches(length, 0)) for _ in range(1 if library == "Grain" else 3))


def first_batch(library: str, length: int, part: float) -> tuple[float, float]:
    """Seconds until the first batch from this part of the epoch on, and the bytes by which memory peaked meanwhile."""
    batches = LIBRARIES[library]()
    next(batches(10_000, 1))  # Imports that the library puts off are not part of its work.
    return _latency(lambda: next(batches(length, int(part * length / BATCH))))


def resumed_loader(length: int, part: float) -> tuple[float, float]:
    """`first_batch` for a whole `Loader` that checks and loads a saved state."""
    import raysample as rs

    def loader() -> rs.Loader:
        return rs.Loader(rs.Plan(range(length), BATCH), rank=0, world_size=RANKS)

    def resume() -> None:
        resumed = loader()
        resumed.load_state_dict(state)
        next(iter(resumed))

    earlier = loader()
    earlier.skip(range(int(part * length / BATCH)))
    next(iter(earlier))
    state = earlier.state_dict()
    return _latency(resume)


def mixing(library: str) -> float:
    """Draws a second from 100 shuffled sources with weights 1/k, each draw naming its source and row."""
    if library == "raysample":
        import raysample as rs

        def batches() -> Iterable[Any]:
            weights = {str(number): weight for number, weight in enumerate(WEIGHTS)}
            return rs.Plan(rs.Mix(dict.fromkeys(weights, range(SOURCE_ROWS)), weights), BATCH).sampler(0, RANKS)

        return max(_rate(batches) for _ in range(3))
    import grain

    def theirs() -> Iterable[Any]:
        starts = range(0, SOURCES * SOURCE_ROWS, SOURCE_ROWS)
        sources = [grain.MapDataset.range(start, start + SOURCE_ROWS).shuffle(start).repeat() for start in starts]
        mixed = grain.MapDataset.mix(sources, WEIGHTS)[: SOURCES * SOURCE_ROWS // 10 : RANKS]
        return _by_index(mixed.batch(SHARE, batch_fn=list), 0)

    return max(_rate(theirs) for _ in range(3))


def one_step(*world_sizes: int) -> list[float]:
    """Seconds a step for a rank of 32 rows of a mix, among so many ranks: the best of nine each, taken in turns."""
    import raysample as rs

    def seconds(world_size: int) -> float:
        plan = rs.Plan(rs.Mix({"a": range(10**12), "b": range(10**11)}), SHARE * world_size)
        return SHARE / _rate(lambda: itertools.islice(plan.sampler(0, world_size), 20_000))

    rounds = [list(map(seconds, world_sizes)) for _ in range(9)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _rate(batches: Callable[[], Iterable[Any]]) -> float:
    began = time.perf_counter()
    return sum(map(len, batches())) / (time.perf_counter() - began)


def _latency(work: Callable[[], Any]) -> tuple[float, float]:
    """The median of 21 times, or of as many as fit in a second."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_memory()
    times: list[float] = []
    while len(times) < 21 and sum(times) < 1:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times), _peak_memory() - before


def _peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

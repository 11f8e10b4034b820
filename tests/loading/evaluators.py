"""A job of twelve processes that evaluate on 1 to 12 ranks. It prints what each found, as JSON."""

import json
import multiprocessing
import sys
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import raysample as rs

PROCESSES = 12
# Any rounding on the way would depend on which of these meet first.
WILD = np.random.RandomState(0).standard_normal(50) * 10.0 ** np.random.RandomState(1).randint(-20, 20, 50)


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)


def with_collective(batch):
    dist.all_reduce(torch.ones(1))
    return batch


def evaluate(process, store):
    dist.init_process_group("gloo", f"file://{store}", rank=process, world_size=PROCESSES)
    digits = rs.Plan(rs.InOrder(range(10)), 8)
    mix = rs.Plan(rs.Mix({"a": WILD[:30], "b": WILD[30:]}), rs.Tokens(60, {"a": range(30), "b": range(20)}))
    found = {"layouts": []}
    for size in range(1, PROCESSES + 1):
        loader = partial(rs.Loader, rank=process % size, world_size=size, resume=False, micro_batch=size % 3 or None)
        plain, wild = loader(digits).reduce(with_collective), loader(mix).reduce(lambda batch: batch)
        sums = [wild.mean, wild.total, wild.by_source["a"].total, wild.by_source["b"].count]
        gathered = [loader(plan).gather(lambda batch: batch).tolist() for plan in (digits, mix)]
        found["layouts"].append([plain.mean, plain.count, sums, gathered])
    found["other plan"] = refusal(lambda: rs.Loader(rs.Plan(range(9), 8, seed=int(process == 3))).reduce(abs))
    found["no such rank"] = refusal(lambda: rs.Loader(digits, rank=0, world_size=2).reduce(abs))
    found["too many ranks"] = refusal(lambda: rs.Loader(digits, rank=process, world_size=13).reduce(abs))
    if process != 5:
        found["absent"] = refusal(lambda: rs.Loader(digits).reduce(abs, timeout=1))
    dist.barrier()
    return found


if __name__ == "__main__":
    assert rs.Loader  # Imported once, before the fork.
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        results = pool.map_async(partial(evaluate, store=sys.argv[1]), range(PROCESSES), chunksize=1)
        print(json.dumps(results.get(150)))

"""Each order written the slow and obvious way, in lists, to compare with on inputs of any size."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch

from raysample import samplers

VECTORS = [json.loads(line) for line in Path(__file__).with_name("vectors.jsonl").read_text().splitlines()]


def numbered(sizes):
    """Datasets whose items say where they come from."""
    return [range(at * 10**6, at * 10**6 + size) for at, size in enumerate(sizes)]


def build(name, n, world_size, rank, local_size=1, **arguments):
    """The port `name` over `range(n)`, for one rank."""
    cls = getattr(samplers, name)
    if name == "ConcatDataset":
        return cls(numbered(n), global_rank=rank, world_size=world_size, **arguments)
    if name == "DistInfiniteBatchSampler":
        return cls(world_size, rank, n, **arguments)
    if name == "DistributedEvalSampler":
        return cls(range(n), num_replicas=world_size, rank=rank, **arguments)
    if name == "NaiveSampler":
        return cls(range(n), world_size // local_size, rank // local_size, **arguments)
    return cls(range(n), world_size, rank, rank % local_size, local_size, **arguments)


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def _perms(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda n: torch.randperm(n, generator=generator).tolist()


def order(name, n, world_size, rank, local_size, seed, epoch):
    """What a rank yields when shuffling, with `dataset_repeat=2` or, for SparK, three rows a batch."""
    each, nodes, node = -(-n // world_size), world_size // local_size, rank // local_size
    owned = range(rank % local_size, n, local_size)
    perm = _perms(seed + epoch if name in ("DistributedSampler", "NodeDistributedEpochSampler") else seed)
    if name == "DistributedSampler":
        part = take(itertools.cycle(perm(n)), each * world_size)[rank * each :][:each]
        yield from (part[at] for _ in range(2) for at in perm(each))
    elif name == "DistributedEvalSampler":
        yield from perm(n)[rank::world_size]
    elif name == "NodeDistributedEpochSampler":
        yield from take(itertools.cycle(row for row in perm(n) if row in owned), each * nodes)[node::nodes]
    elif name == "DistInfiniteBatchSampler":
        cuts = torch.linspace(0, n, world_size + 1, dtype=torch.int32)
        for number in itertools.count():
            run = _perms(seed + number)(n)[cuts[rank] : cuts[rank + 1]]
            yield from (tuple(run[at : at + 3]) for at in range(0, len(run), 3))
    else:
        rows = owned if name == "NodeDistributedSampler" else range(n)
        stream = (rows[at] for _ in itertools.count() for at in perm(len(rows)))
        first, step = (rank, world_size) if name == "TrainingSampler" else (node, nodes)
        yield from itertools.islice(stream, first, None, step)


def concat(parts, probabilities, count):
    """`count` items of `parts`, with one `np.random.choice` a draw."""
    orders = [iter(np.random.permutation(len(part))) for part in parts]
    while count:
        chosen = np.random.choice(len(parts), p=probabilities)
        at = next(orders[chosen], None)
        if at is None:
            orders[chosen] = iter(np.random.permutation(len(parts[chosen])))
        else:
            count -= 1
            yield parts[chosen][at]


def through_files(state, tmp_path):
    """The state after a trip through JSON and through `torch.load(weights_only=True)`."""
    torch.save(state, tmp_path / "state.pt")
    return json.loads(json.dumps(torch.load(tmp_path / "state.pt", weights_only=True)))

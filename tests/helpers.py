"""What the tests of several packages share."""

import json
import re
from collections import defaultdict
from pathlib import Path

import raysample as rs

ROOT = Path(__file__).parent.parent


def code_blocks(page):
    """(whether it needs Ray, its code) for each block of Python in a page of the manual."""
    found = re.findall(r"^```python( ray)?\n(.*?)^```$", Path(ROOT, page).read_text(), re.DOTALL | re.MULTILINE)
    return [(bool(needs_ray), code) for needs_ray, code in found]


def pairs(batch):
    """(source, row) for each sample of a `Batch`, or each real one of a `Step`."""
    keep = getattr(batch, "mask", slice(None))
    return list(zip(batch.source[keep].tolist(), batch.index[keep].tolist(), strict=True))


def reference(plan, steps):
    return {step: pairs(plan.batch(step)) for step in steps}


def loaders(plan, world_size, state=None, **arguments):
    made = [rs.Loader(plan, rank=rank, world_size=world_size, **arguments) for rank in range(world_size)]
    if state is not None:
        for loader in made:
            loader.load_state_dict(json.loads(json.dumps(state)))
    return made


def take(loader, steps):
    """The `Step` of every yield of so many whole steps, across epochs."""
    seen = []
    while steps:
        for _ in loader:
            seen.append(loader.step)
            steps -= loader.step.sync
            if not steps:
                break
    return seen


def train(ranks, steps):
    """Run all ranks for so many steps. Returns each step's global batch, with the ranks' rows in rank order."""
    batches = defaultdict(list)
    yields = [take(loader, steps) for loader in ranks]
    assert len({tuple((step.number, step.sync, step.ends_epoch) for step in rank) for rank in yields}) == 1
    for rank in yields:
        for step in rank:
            batches[step.number] += pairs(step)
    return dict(batches)


def assert_resumes_anywhere(plan, steps, layouts=((1, None), (3, None), (2, 2), (5, 1)), between=None):
    """Train on a new layout at every step, from rank 0's state alone, and compare with one undisturbed process.

    `layouts` are (world size, micro_batch). `between(loader, step)` may change the plan after a step.
    """
    steady = rs.Loader(plan)
    state = steady.state_dict()
    for turn in range(steps):
        world_size, micro_batch = layouts[turn % len(layouts)]
        ranks = loaders(plan, world_size, state, micro_batch=micro_batch)
        expected = train([steady], 1)
        assert train(ranks, 1) == expected == reference(steady.plan, expected)
        if between:
            for loader in [steady, *ranks]:
                between(loader, loader.step.number)
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in [steady, *ranks])

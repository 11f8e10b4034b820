"""The outputs recorded from the originals."""

import json

import pytest

from tests.samplers.originals import VECTORS, build, take


@pytest.mark.filterwarnings("ignore:The datasets")
@pytest.mark.parametrize("case", VECTORS, ids=[f"{case['sampler']}-{at}" for at, case in enumerate(VECTORS)])
def test_recorded_output(case):
    for rank, expected in enumerate(case["ranks"]):
        port = build(case["sampler"], case["n"], case["world_size"], rank, case.get("local_size", 1), **case["args"])
        if "epoch" in case:
            port.set_epoch(case["epoch"])
        assert len(port) == case["len"][rank]
        assert json.loads(json.dumps(take(port, case.get("take")))) == expected

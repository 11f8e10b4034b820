"""Orders that users' runs depend on. If one of these fails, mend the code: the numbers are for ever."""

import hashlib

import pytest

import raysample as rs

SOURCES = {"web": range(10**9), "code": range(3000), "faq": rs.InOrder(range(40)), "ü": range(5)}
WEIGHTS = {"web": 0.55, "code": 0.3, "faq": 0.1, "ü": 0.05}
CHANGES = [
    rs.Change(3, weights={"web": 1, "code": 7, "faq": 0, "ü": 2}),
    rs.Change(10, weights=WEIGHTS, batch=50, over=2000),
]
PLANS = {
    **{f"{size} rows": rs.Plan(range(size), 64, seed=7) for size in (5, 64, 65, 4096, 4097, 10**6, 10**12, 2**62)},
    "negative seed": rs.Plan(range(1000), 64, seed=-1, drop_last=True),
    "weights": rs.Plan(rs.Mix(SOURCES, WEIGHTS), 37, seed=7),
    "temperature": rs.Plan(rs.Mix(SOURCES, temperature=3.3, epoch=1000), 37, seed=7, drop_last=True),
    "schedule": rs.Plan(rs.Mix(SOURCES, WEIGHTS), 37, seed=7, schedule=CHANGES),
    "one source a step": rs.Plan(rs.Mix(SOURCES, WEIGHTS, one_source_per_step=True), 37, seed=7),
}
GOLDEN = {
    "5 rows": "bbbfdf9b02d986be",
    "64 rows": "84e6e9526e7badc4",
    "65 rows": "91b0757494d7242a",
    "4096 rows": "de5a94338ed09472",
    "4097 rows": "b2014250eef9fe9d",
    "1000000 rows": "6cf9107a3e38c91e",
    "1000000000000 rows": "f2342d1ab989e617",
    "4611686018427387904 rows": "54031c51c92bd24f",
    "negative seed": "cb7a9cf616412f0a",
    "weights": "5e15f6f20215aee5",
    "temperature": "8d9bb7aab2a7dce7",
    "schedule": "e7dd63873d1e4866",
    "one source a step": "64c9fa3a41b3e00c",
}


def digest(plan):
    batches = map(plan.batch, [*range(30), 1000, 10**9])
    text = str([(batch.source.tolist(), batch.index.tolist()) for batch in batches])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_and_seed_keep_their_order(name):
    assert digest(PLANS[name]) == GOLDEN[name]


def test_first_rows():
    assert rs.Plan(range(10), 10).batch(0).index.tolist() == [1, 2, 9, 8, 6, 5, 3, 0, 4, 7]
    assert rs.Plan(range(10**12), 3, seed=7).batch(3_000_000).index.tolist() == [650293110981, 5927843187, 883531227587]

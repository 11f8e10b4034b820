import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raysample as rs
from raysample.sources.fingerprint import digest
from tests.batching.lengths import LOG_NORMAL, column, documents, epoch_of
from tests.helpers import assert_resumes_anywhere, loaders, pairs, take

SHORT = np.arange(60) * 7 % 23 + 1


def by_length(lengths, budget, **arguments):
    return rs.Plan(range(len(lengths)), rs.Tokens(budget, lengths, **arguments), seed=3)


def mixed(sizes, budget, *, window=None, schedule=(), **arguments):
    """A mix whose sources are given as their lengths."""
    mix = rs.Mix({name: range(len(lengths)) for name, lengths in sizes.items()}, **arguments)
    return rs.Plan(mix, rs.Tokens(budget, sizes, window=window), schedule=schedule)


def test_log_normal_lengths_are_padded_little_and_fill_the_budget():
    plan = by_length(LOG_NORMAL, 8192)
    first, second = epoch_of(plan), epoch_of(plan, 1)
    for batches in first, second:
        longest = np.array([LOG_NORMAL[batch.index].max() for batch in batches])
        padded = longest * [len(batch) for batch in batches]
        assert np.array_equal(np.sort(column(batches, "index")), np.arange(200_000))
        assert padded.max() <= 8192
        assert LOG_NORMAL.sum() >= 0.99 * padded.sum()
        assert padded.mean() >= 0.98 * 8192
        assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.1
    assert not {frozenset(batch.index) for batch in first} & {frozenset(batch.index) for batch in second}


def test_the_window_grows_with_the_budget():
    lengths = np.tile(LOG_NORMAL, 3)
    batches = epoch_of(by_length(lengths, 2**20))
    assert lengths.sum() >= 0.9 * sum(len(batch) * batch.length.max() for batch in batches)


def test_ranks_get_nearly_equal_work():
    plan = by_length(LOG_NORMAL[:30_000], 8192)
    yields = [take(loader, plan.steps_in_epoch(0)) for loader in loaders(plan, 8)]
    rows = np.array([[step.mask.sum() for step in rank] for rank in yields])
    tokens = [sum(LOG_NORMAL[step.index[step.mask]].sum() for step in rank) for rank in yields]
    assert np.ptp(rows, axis=0).max() == 1
    assert max(tokens) < 1.03 * min(tokens)


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=50),
    st.sampled_from([1, 0.1]),
    st.integers(1, 90),
    st.sampled_from([None, 1, 7]),
)
def test_every_row_comes_once_and_within_the_budget(lengths, unit, budget, window):
    lengths, budget = np.array(lengths) * unit, budget * unit
    batches = epoch_of(by_length(lengths, budget, window=window, too_long="alone"), 1)
    assert sorted(column(batches, "index")) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch.index].max() <= budget for batch in batches)


@given(st.integers(1, 7), st.sampled_from([None, 1, 3]), st.sampled_from([None, 23, 40]))
def test_scales_give_the_global_means_under_any_cap(world_size, micro_batch, micro_tokens):
    plan, losses = by_length(SHORT, 90), np.sin(np.arange(60.0))
    ranks = loaders(plan, world_size, micro_batch=micro_batch, micro_tokens=micro_tokens)
    expected_yields = len(ranks[0])
    yields = [take(loader, plan.steps_in_epoch(0)) for loader in ranks]
    assert {len(rank) for rank in yields} == {expected_yields}
    steps = [step for rank in yields for step in rank]
    assert all(len(step.index) <= (micro_batch or 60) for step in steps)
    assert all(len(step.index) * SHORT[step.index].max() <= (micro_tokens or 90) for step in steps)
    for number, batch in enumerate(epoch_of(plan)):
        for scale, counts in ("loss_scale", np.ones(60)), ("token_scale", SHORT), ("target_scale", SHORT - 1):
            found = sum(
                losses[step.index] @ counts[step.index] / max(counts[step.index].sum(), 1) * getattr(step, scale)
                for step in steps
                if step.number == number
            )
            expected = losses[batch.index] @ counts[batch.index] / max(counts[batch.index].sum(), 1)
            assert found / world_size == pytest.approx(expected, abs=1e-12)


def test_a_row_over_the_budget_is_refused_by_number_or_alone():
    lengths = [100, 30, 500, 70, 20]
    with pytest.raises(ValueError, match="row 2 of source 'data' has length 500"):
        by_length(lengths, 400)
    plan = by_length(lengths, 400, too_long="alone")
    assert sorted(sorted(batch.index) for batch in epoch_of(plan)) == [[0, 1, 3, 4], [2]]
    assert [sum(1 for _ in loader) for loader in loaders(plan, 3)] == [2, 2, 2]
    with pytest.raises(ValueError, match="exceeds the budget of 499"):
        rs.Loader(by_length(lengths, 500)).set_batch(499)


def test_totals_past_int32_are_right():
    plan = by_length(np.full(3_000_000, 1000, np.int32), 2_500_000_000)
    assert sorted(int(batch.length.sum()) for batch in epoch_of(plan)) == [500_000_000, 2_500_000_000]


def test_lengths_come_as_an_array_or_a_column_of_numbers_or_of_lists():
    table = pa.table({"ids": documents(SHORT), "count": SHORT})
    expected = list(map(pairs, epoch_of(by_length(SHORT, 90))))
    for source in table, table.to_pylist():
        for lengths in "ids", "count", SHORT.tolist(), SHORT.astype(np.float32), {"data": "ids"}:
            assert list(map(pairs, epoch_of(rs.Plan(source, rs.Tokens(90, lengths), seed=3)))) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rs.Tokens(0, SHORT), "budget must be a positive"),
        (lambda: rs.Tokens(float("nan"), SHORT), "budget must be a positive"),
        (lambda: rs.Tokens(10**400, SHORT), "budget must be a positive"),
        (lambda: rs.Tokens(9, SHORT, window=0), "window must be"),
        (lambda: by_length([1, -1], 9), "row 1 has length -1"),
        (lambda: by_length([1, np.nan], 9), "row 1 has length nan"),
        (lambda: rs.Plan(range(3), rs.Tokens(9, [1, 2])), "each of 3 rows"),
        (lambda: rs.Plan(range(2), rs.Tokens(9, [1, 2]), drop_last=True), "drop_last"),
        (lambda: rs.Plan(rs.Mix({"a": [1], "b": [1]}), rs.Tokens(9, {"a": [1]})), "source 'b': none"),
        (lambda: rs.Plan(rs.Mix({"a": [1]}, unit="tokens"), 4), "needs lengths"),
        (lambda: rs.Loader(rs.Plan(range(9), 4), micro_tokens=8), "micro_tokens=8 needs lengths"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_other_lengths_are_another_plan():
    state = rs.Loader(by_length(SHORT, 90)).state_dict()
    with pytest.raises(ValueError, match=r"data\.lengths"):
        rs.Loader(by_length(SHORT[::-1], 90)).load_state_dict(state)


@pytest.mark.parametrize("one_source_per_step", [False, True])
def test_a_changing_mix_resumes_anywhere(one_source_per_step):
    def change(loader, step):
        if step % 7 == 3:
            loader.set_weights({"a": step, "b": 5})
        if step == 12:
            loader.set_batch(60)

    sizes = {"a": SHORT, "b": SHORT[:5]}
    plan = mixed(sizes, 90, window=25, unit="tokens", one_source_per_step=one_source_per_step)
    assert_resumes_anywhere(plan, 36, between=change)


def test_weights_can_count_tokens():
    sizes = {"short": LOG_NORMAL[:3000] // 8 + 1, "long": LOG_NORMAL[:500]}
    plan = mixed(sizes, 4096, weights={"short": 1, "long": 3}, unit="tokens", epoch=100_000)
    batches = epoch_of(plan)
    tokens = np.bincount(column(batches, "source"), column(batches, "length"))
    assert tokens / tokens.sum() == pytest.approx([0.25, 0.75], abs=0.002)
    assert plan.shares() == pytest.approx({"short": 0.25, "long": 0.75})


@pytest.mark.parametrize("batch", [lambda sizes: rs.Tokens(90, sizes), lambda sizes: rs.Packed(2, 32, sizes)])
def test_steps_of_one_source_ignore_how_the_mix_lists_them(batch):
    sizes, found = {"a": SHORT, "b": SHORT[:40], "c": SHORT[:9]}, []
    for names in "abc", "bca":
        plan = rs.Plan(
            rs.Mix({name: range(len(sizes[name])) for name in names}, one_source_per_step=True), batch(sizes)
        )
        assert all(len(set(step.source)) == 1 for step in epoch_of(plan))
        found.append([(names[step.source[0]], step.index.tolist()) for step in epoch_of(plan)])
    assert found[0] == found[1]


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4),
    st.sampled_from(["first", "last"]),
    st.sampled_from([(1, False), (1, True), (4, True)]),
)
def test_an_epoch_ends_at_the_step_that_gets_through_a_source(sources, epoch, layout):
    (batch, by_step), sizes = layout, [size for size, _ in sources]
    data = {str(number): range(size) for number, size in enumerate(sizes)}
    weights = {str(number): weight for number, (_, weight) in enumerate(sources)}
    batches = epoch_of(rs.Plan(rs.Mix(data, weights, epoch=epoch, one_source_per_step=by_step), batch))
    drawn = np.cumsum([np.bincount(step.source, minlength=len(sizes)) for step in batches], axis=0) >= sizes
    is_through = drawn.any(1) if epoch == "first" else drawn.all(1)
    assert is_through.tolist() == [False] * (len(batches) - 1) + [True]
    assert all(len(set(step.source)) == 1 for step in batches)


def test_an_epoch_can_have_a_given_size_and_sources_keep_their_place():
    plan = mixed({"a": SHORT, "b": SHORT[:30]}, 90, epoch=45)
    epochs = [[pair for batch in epoch_of(plan, epoch) for pair in pairs(batch)] for epoch in range(2)]
    assert [len(rows) for rows in epochs] == [45, 45]
    assert len({*epochs[0], *epochs[1]}) == 90


def test_the_order_is_golden():
    plan = pickle.loads(pickle.dumps(mixed({"a": SHORT, "b": SHORT[:5] / 4}, 90, window=25, unit="tokens")))
    assert digest([pairs(plan.batch(step)) for step in range(40)]) == "ea10ac59c6cfe8c9"
    lengths = np.arange(200_000) * 7919 % 500 + 1
    assert digest([pairs(by_length(lengths, budget).batch(200)) for budget in (8192, 400_000)]) == "4b2083fd7cf941ec"

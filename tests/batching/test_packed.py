import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import raysample as rs
from raysample.sources.fingerprint import digest
from tests.batching.lengths import LOG_NORMAL, column, documents, epoch_of
from tests.helpers import assert_resumes_anywhere, loaders

LENGTHS = np.arange(40) * 7 % 23


def packed(lengths, rows, length, **arguments):
    return rs.Plan(documents(lengths), rs.Packed(rows, length, lengths, **arguments), seed=3)


@pytest.mark.parametrize("rows", [8, 512])
def test_log_normal_lengths_fill_the_rows_and_the_steps(rows):
    plan = rs.Plan(range(200_000), rs.Packed(rows, 2048, LOG_NORMAL))
    batches = epoch_of(plan)
    filled = [np.bincount(batch.pack, batch.length) for batch in batches]
    assert np.array_equal(np.sort(column(batches, "index")), np.arange(200_000))
    assert max(each.max() for each in filled) <= 2048
    assert np.concatenate(filled).mean() >= 0.999 * 2048
    assert sum(len(each) != rows for each in filled) == 1
    means = [batch.length.mean() for batch in batches]
    assert rows == 512 or abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.15
    assert set(epoch_of(plan, 1)[0].index) != set(batches[0].index)


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=25),
    st.integers(1, 5),
    st.integers(1, 24),
    st.sampled_from([None, 1, 9]),
    st.integers(1, 4),
    st.sampled_from([None, 1, 2]),
)
def test_every_token_arrives_once_with_its_boundaries(lengths, rows, length, window, world_size, cap):
    plan = packed(lengths, rows, length, window=window)
    tokens, scales, counts = [], {}, set()
    for loader in loaders(plan, world_size, micro_tokens=cap and cap * length):
        expected, yields = len(loader), [(batch, loader.step) for batch in loader]
        counts |= {expected, len(yields)}
        for batch, step in yields:
            ids, labels, positions, owners = (
                batch[name].flatten() for name in ("input_ids", "labels", "position_ids", "document_ids")
            )
            assert batch["input_ids"].shape[1] == length
            assert 1 <= len(batch["input_ids"]) <= (cap or -(-rows // world_size))
            bounds, is_real = batch["cu_seqlens"], owners >= 0
            assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(ids))
            assert batch["max_seqlen"] == bounds.diff().max()
            assert set(range(0, len(ids), length)) <= set(bounds.tolist())
            assert positions.tolist() == [place for size in bounds.diff().tolist() for place in range(size)]
            assert (ids[is_real] // 1000).tolist() == step.index[owners[is_real].numpy()].tolist()
            is_target = is_real & (positions > 0)
            assert torch.equal(labels, torch.where(is_target, ids, -100))
            assert torch.equal(labels[is_target], ids.roll(1)[is_target] + 1)
            whole = plan.batch(step.number)
            if step.mask.all():
                tokens += ids[is_real].tolist()
                if targets := np.maximum(whole.length - 1, 0).sum():
                    assert step.target_scale == pytest.approx(is_target.sum().item() * world_size / targets)
            found = np.array([step.loss_scale, step.token_scale, step.target_scale]) / world_size
            scales[step.number] = scales.get(step.number, 0) + found
    assert len(counts) == 1
    assert sorted(tokens) == [token for document in documents(lengths) for token in document]
    assert np.allclose(list(scales.values()), 1)
    pieces = column(epoch_of(plan), "index")
    assert np.bincount(pieces).tolist() == [max(1, -(-size // length)) for size in lengths]


def test_attention_by_the_cumulative_lengths_is_that_of_each_document_alone():
    batch = next(iter(rs.Loader(packed(LENGTHS + 1, 4, 32))))
    states = torch.sin(batch["input_ids"][..., None] * torch.arange(1, 5.0, dtype=torch.float64))
    same = batch["document_ids"][:, :, None] == batch["document_ids"][:, None, :]
    masked = scaled_dot_product_attention(states, states, states, same)
    segments = states.flatten(0, 1).split(batch["cu_seqlens"].diff().tolist())
    apart = torch.cat([scaled_dot_product_attention(each, each, each) for each in segments])
    assert torch.allclose(masked.flatten(0, 1), apart)


def test_documents_come_in_many_forms():
    docs = documents(LENGTHS)
    table = pa.table({"ids": docs, "count": LENGTHS})
    expected = [batch["input_ids"].tolist() for batch in rs.Loader(packed(LENGTHS, 3, 16))]
    for source, batch, arguments in [
        (table, rs.Packed(3, 16, "ids"), {"num_workers": 1}),
        (table, rs.Packed(3, 16, "count", column="ids"), {}),
        (table.rename_columns(["input_ids", "count"]).to_pylist(), rs.Packed(3, 16, "count"), {}),
        ([torch.tensor(doc) for doc in docs], rs.Packed(3, 16, LENGTHS), {"seed_samples": True}),
        ([np.array(doc, np.uint16) for doc in docs], rs.Packed(3, 16, LENGTHS), {}),
    ]:
        loader = rs.Loader(rs.Plan(source, batch, seed=3), **arguments)
        assert [batch["input_ids"].tolist() for batch in loader] == expected
    (batch,) = rs.Loader(rs.Plan(pa.table({"text": [b"ab"]}), rs.Packed(1, 3, "text")))
    assert batch["input_ids"].tolist() == [[97, 98, 0]]


def test_a_documents_own_labels_are_kept_and_a_collate_fn_gets_rows_of_pieces():
    document = {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, 4, 5], "tag": "x"}
    plan = rs.Plan([document], rs.Packed(2, 3, "input_ids"))
    (batch,) = rs.Loader(plan)
    assert sorted(batch["labels"].tolist()) == [[-100, -100, 3], [-100, 5, -100]]
    (rows,) = rs.Loader(plan, collate_fn=list)
    assert sorted(rows, key=str) == [
        [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "tag": "x"}],
        [{"input_ids": [4, 5], "labels": [4, 5], "tag": "x"}],
    ]


@pytest.mark.parametrize("one_source_per_step", [False, True])
def test_a_changing_mix_resumes_anywhere(one_source_per_step):
    def change(loader, step):
        if step == 4:
            loader.set_weights({"a": 1, "b": 5})
        if step == 9:
            loader.set_batch(3)

    sources = {"a": pa.table({"ids": documents(LENGTHS)}), "b": [{"ids": [7] * 50}, {"ids": [8]}]}
    mix = rs.Mix(sources, unit="tokens", one_source_per_step=one_source_per_step)
    plan = rs.Plan(mix, rs.Packed(4, 16, "ids", window=15))
    assert_resumes_anywhere(plan, 30, layouts=((1, None), (3, None), (1, 2), (5, 1)), between=change)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rs.Packed(0, 8, [1]), "rows must be"),
        (lambda: packed([1], 2**20, 2**11), "counts rows, not tokens"),
        (lambda: rs.Plan(range(2), rs.Packed(1, 8, [1, 1.5])), "row 1 of source 'data' has length 1.5"),
        (lambda: packed([1], 1, 8).sampler(), "has no sampler"),
        (lambda: list(rs.Loader(rs.Plan([[1] * 9], rs.Packed(1, 8, [8])))), "has 9 tokens, but was packed as 8"),
        (lambda: list(rs.Loader(rs.Plan([{"ids": [1]}], rs.Packed(1, 8, [1])))), "name the column"),
        (lambda: list(rs.Loader(rs.Plan([{"text": "hi"}], rs.Packed(1, 8, "text")))), "tokenize first"),
        (lambda: rs.Loader(packed([1], 1, 8)).load_state_dict(rs.Loader(packed([1], 1, 9)).state_dict()), "length=9"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_order_is_golden():
    lengths = np.arange(150_000) * 7919 % 700
    plans = packed(LENGTHS, 3, 16, window=15), rs.Plan(range(150_000), rs.Packed(64, 512, lengths))
    batches = [plan.batch(step) for plan in plans for step in (0, 1, 30, 1000)]
    assert digest([(batch.index, batch.offset, batch.length, batch.pack) for batch in batches]) == "8047dc43a518cb20"

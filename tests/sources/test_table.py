import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raysample as rs
from raysample.sources.table import ArrowReader

TABLE = pa.table(
    {
        "id": range(40),
        "even": [[row, -row] for row in range(40)],
        "ragged": [list(range(row // 10)) for row in range(40)],
        "text": [None if row == 7 else str(row) for row in range(40)],
        "kind": pa.array("ab"[row % 2] for row in range(40)).dictionary_encode(),
        "record": [{"row": row} for row in range(40)],
    }
)


def chunked(cuts):
    edges = [0, *sorted(cuts), 40]
    return ArrowReader([TABLE[start:stop] for start, stop in pairwise(edges)])


@given(st.lists(st.integers(0, 40), max_size=8), st.lists(st.integers(0, 39), min_size=1, max_size=20))
def test_rows_are_the_same_however_the_table_is_chunked(cuts, rows):
    reader, expected = pickle.loads(pickle.dumps(chunked(cuts))), TABLE.take(rows).to_pydict()
    columns = reader.read(np.array(rows))
    assert {name: [np.asarray(value).tolist() for value in column] for name, column in columns.items()} == expected
    assert reader.read_arrow(np.array(rows)).to_pydict() == expected
    assert reader.fingerprint() == chunked([]).fingerprint()


def test_a_pandas_frame_is_read_by_row_whatever_its_index():
    frame = pd.DataFrame({"x": [5, 6, 7]}, index=[2, 0, 1])
    (batch,) = rs.Loader(rs.Plan(rs.InOrder(frame), 3))
    assert {name: column.tolist() for name, column in batch.items()} == {"x": [5, 6, 7]}


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="more than one column called 'x'"):
        rs.Plan(pa.table([[1], [2]], names=["x", "x"]), 1)

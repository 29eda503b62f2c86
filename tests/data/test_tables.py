"""Tables, columns and missing values."""

import collections.abc

import numpy as np
import pandas as pd
import pytest

import jtrain as jt
from tests.data.sources import real


def test_an_example_of_a_table_is_a_row():
    dataset = jt.DistributedDataset(pd.DataFrame(np.arange(9).reshape(3, 3)))
    assert dataset[0].tolist() == [0, 1, 2]
    assert real(dataset.batches(2)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_named_columns_keep_their_types_and_the_index_is_ignored():
    frame = pd.DataFrame({"x": [0.5, 1.5], "y": [1, 2], "name": ["a", "b"]}, index=[1, 0])
    (batch,) = jt.DistributedDataset(frame).batches(2)
    assert {name: column.tolist() for name, column in batch.data.items()} == frame.to_dict("list")
    assert batch.data["y"].dtype == np.int64
    assert real(jt.DistributedDataset(frame["y"]).batches(2)) == [1, 2]


def test_a_column_of_lists_is_an_array_unless_it_is_ragged():
    frame = pd.DataFrame({"x": [[1, 2], [3, 4]], "ids": [[5], [6, 7]]})
    (batch,) = jt.DistributedDataset(frame[["x"]]).batches(2)
    assert (batch.data["x"].tolist(), batch.data["x"].dtype) == ([[1, 2], [3, 4]], np.int64)
    lengths = jt.DistributedDataset(frame).batches(2, transform=lambda row, _: len(row["ids"]))
    assert real(lengths) == [1, 2]


def test_a_series_of_vectors_is_a_matrix():
    frame = pd.DataFrame({"x": list(np.eye(2)), "y": [1, 2]})
    (alone,), (pair,) = (
        jt.DistributedDataset(data).batches(2) for data in (frame["x"], (frame["x"], frame["y"]))
    )
    for x in (alone.data, pair.data[0]):
        assert (x.tolist(), x.dtype) == ([[1, 0], [0, 1]], np.float64)


def test_a_table_in_a_tree_is_a_matrix():
    frame = pd.DataFrame({"x": [0.5, 1.5], "flag": [True, False], "y": [1, 2]})
    (batch,) = jt.DistributedDataset((frame[["x", "flag"]], frame["y"])).batches(2)
    assert (batch.data[0].tolist(), batch.data[0].dtype) == ([[0.5, 1], [1.5, 0]], np.float64)


class Column(collections.abc.Sequence):
    """Like a column of a Hugging Face dataset: a sequence that is neither a list nor an array."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return self.rows[index]


def test_columns_that_are_read_by_index():
    x = np.arange(12).reshape(3, 2, 2)
    data = Column(x.tolist()), {"y": np.arange(3), "name": Column("abc"), "z": [4, 5, 6]}
    dataset = jt.DistributedDataset(data)
    assert data[0].reads == 0
    _, last = dataset.batches(2)
    assert last.data[0].tolist() == x[2:].tolist()
    assert {k: v.tolist() for k, v in last.data[1].items()} == {"y": [2], "name": ["c"], "z": [6]}
    with pytest.raises(ValueError, match=r"data\[1\] has length 2"):
        jt.DistributedDataset((Column([1, 2, 3]), Column([1, 2])))


FORMS = {
    "examples": lambda x: [{"x": value} for value in x],
    "list": lambda x: {"x": x},
    "objects": lambda x: {"x": np.array(x, object)},
    "column": lambda x: {"x": Column(x)},
    "table": lambda x: pd.DataFrame({"x": pd.Series(x, dtype=object)}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("missing", ["NA", None, pd.NA], ids=repr)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_missing_value_names_its_example_and_a_transform_may_fill_it(form, missing, batch_size):
    def fill(example, rng):
        return example["x"] if isinstance(example["x"], float) else 0.0

    dataset = jt.DistributedDataset(FORMS[form]([1.5, 2.5, missing]))
    with pytest.raises(ValueError, match=r"example 2\['x'\] holds .*example 0\['x'\] holds 1.5"):
        list(dataset.batches(batch_size))
    assert real(dataset.batches(batch_size, transform=fill)) == [1.5, 2.5, 0]


@pytest.mark.parametrize("missing", ["NA", None])
def test_a_missing_value_that_comes_first_or_in_a_stream(missing):
    for batches in (
        jt.DistributedDataset([{"x": missing}, {"x": 1.5}]).batches(2),
        jt.DistributedDataset({"x": [missing, 1.5]}).batches(2),
        jt.stream([{"x": [missing, 1.5]}]),
    ):
        with pytest.raises(ValueError, match=rf"example 0\['x'\] holds {missing!r}"):
            list(batches)


def test_a_list_of_arrays_that_may_be_examples_is_refused():
    rows = list(np.arange(8).reshape(4, 2))
    with pytest.raises(ValueError, match=r"np.stack\(data\).*tuple\(data\)"):
        jt.DistributedDataset(rows)
    assert len(jt.DistributedDataset(tuple(rows))) == len(jt.DistributedDataset(rows[:3])) == 2

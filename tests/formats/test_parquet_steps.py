"""Parquet as rbtool writes it."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import concatenate, outcome_fields
from rbtool.data.values import BFLOAT16
from rbtool.formats.export import Export
from rbtool.formats.memory import from_columns
from rbtool.formats.parquet_steps import write_parquet_steps
from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.formats.support import any_chunk_size
from tests.logs.support import Read

PLAIN = {
    ("observation",): np.float32([[0, 1], [2, 3], [4, 5]]),
    ("action",): np.array([0, 1, 0]),
    ("next", "observation"): np.float32([[2, 3], [2, 3], [6, 7]]),
    **outcome_fields(np.float32([1, 2, 3]), np.array([False, True, False]), np.zeros(3, bool)),
    ("next", "missing"): np.array([[False], [True], [False]]),
    ("collector", "traj_ids"): np.array([0, 0, 1]),
}


def write(path, columns, metadata=None):
    data = from_columns(columns)
    data.metadata = metadata or Metadata()
    fields = {key: (rows.dtype, rows.shape[1:]) for key, rows in columns.items()}
    space = spaces.Discrete(2)
    return write_parquet_steps(Export(data, path, fields, np.array([2, 1]), space, space), path)


@any_chunk_size
def test_every_field_and_the_metadata_come_back(tmp_path):
    columns = PLAIN | {
        ("info", "image"): np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
        ("info.image",): np.float16([np.nan, np.inf, 1]),
        ("text",): np.array(["", "é", "=1"], object),
        ("objects",): np.array([None, {"a": (1, 2)}, 3], object),
        ("half",): np.arange(6, dtype=np.uint16).reshape(3, 2).view(BFLOAT16),
        ("day",): np.array([1, 2, 3], "datetime64[D]"),
        ("seed",): np.uint64([2**64 - 1, 0, 1]),
        ("nothing",): np.zeros((3, 0)),
    }
    metadata = Metadata(None, spaces.Discrete(2), EnvRecipe("A-v0"), action_labels=["a", "b"])
    left_out = write(tmp_path / "a", columns | {("code",): np.array([print] * 3)}, metadata)
    assert left_out == ["'code' holds objects that only pickle can store, and was left out."]
    data = Read(tmp_path / "a").data
    steps = concatenate(list(data.chunks()))
    assert (data.format, data.metadata, steps.keys()) == ("parquet", metadata, columns.keys())
    for key, rows in columns.items():
        np.testing.assert_array_equal(steps[key], rows, strict=True)


def test_pandas_reads_it_and_what_pandas_saves_is_read(tmp_path):
    write(tmp_path / "a", PLAIN)
    frame = pd.read_parquet(tmp_path / "a")
    assert frame.groupby("collector.traj_ids")["next.reward"].sum().tolist() == [3, 3]
    frame.to_parquet(tmp_path / "b")
    Read(tmp_path / "b").assert_equals(Read(tmp_path / "a", {"ends": "truncated"}))


@pytest.mark.parametrize("is_own", [True, False])
def test_a_changed_byte_fails_its_checksum(tmp_path, is_own):
    path = tmp_path / "a"
    write(path, PLAIN)
    if not is_own:
        table = pq.read_table(path).replace_schema_metadata()
        pq.write_table(table, path)
        assert Read(path).data.damage() is None
        pq.write_table(table, path, compression="none", write_page_checksum=True)
    assert Read(path).data.damage() == []
    first, content = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    content[3 + first.total_compressed_size] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged.*checksum"):
        Read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry.update(version=2), "Upgrade rbtool"),
        (lambda entry: entry.pop("fields"), "metadata in .* is damaged"),
        (lambda entry: entry["fields"][0].update(shape=[3]), "is not as the file's metadata says"),
        (lambda entry: entry["fields"][0].update(shape=[10**12]), "rbtool's limit"),
    ],
)
def test_its_metadata_is_checked(tmp_path, change, message):
    write(tmp_path / "a", PLAIN)
    table = pq.read_table(tmp_path / "a")
    change(entry := json.loads(table.schema.metadata[b"rbtool"]))
    pq.write_table(table.replace_schema_metadata({"rbtool": json.dumps(entry)}), tmp_path / "a")
    with pytest.raises(InputError, match=message):
        Read(tmp_path / "a")


@pytest.mark.parametrize("strict", [False, True])
def test_checksums_are_listed_as_skipped_only_where_a_file_lacks_them(tmp_path, strict):
    def skipped(name):
        checks = inspect_buffer(tmp_path / name, strict=strict)["skipped_checks"]
        return [check for check in checks if check.startswith("checksums")]

    write(tmp_path / "own", PLAIN)
    table = pq.read_table(tmp_path / "own").replace_schema_metadata()
    pq.write_table(table, tmp_path / "with", write_page_checksum=True)
    pq.write_table(table, tmp_path / "without")
    assert skipped("own") == skipped("with") == []
    assert skipped("without") == ["checksums: a file was written without them"]

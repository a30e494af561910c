import h5py
import numpy as np
import pytest

from rbtool import InputError
from rbtool.data import limits
from rbtool.formats.hdf5.opening import open_hdf5
from rbtool.formats.hdf5.small_arrays import SmallArray


def read(path, name="x", start=0, stop=10**9):
    """The rows, and whether the short cut gave them."""
    with open_hdf5(path) as root:
        array = root.array(name)
        return array.read(start, stop), isinstance(array, SmallArray)


def arrays_of(path):
    with open_hdf5(path) as root:
        return set(root.arrays())


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "uint64", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((7,), None), ((7,), (3,)), ((7, 5), (4, 5)), ((7, 5), (2, 3)), ((5, 4, 3), (2, 3, 2))],
)
def test_the_short_cut_reads_what_the_library_wrote(tmp_path, dtype, shape, chunks):
    values = np.random.default_rng(0).integers(-3, 100, shape).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks)
    for start, stop in [(0, 99), (2, 5)]:
        rows, is_direct = read(tmp_path / "a.h5", "x", start, stop)
        np.testing.assert_array_equal(rows, values[start:stop], strict=True)
        assert is_direct


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({}, {"compression": "gzip"}),
        ({}, {"shuffle": True}),
        ({}, {"fletcher32": True}),
        ({}, {"dtype": ">f8"}),
        ({}, {"chunks": (1, 1)}),
        ({"libver": "latest"}, {"chunks": (7, 2)}),
    ],
)
def test_the_library_reads_every_other_array(tmp_path, file_options, options):
    values = np.arange(150.0).reshape(50, 3)
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        file.create_dataset("x", data=values, **options)
    rows, is_direct = read(tmp_path / "a.h5", "x", 3, 40)
    np.testing.assert_array_equal(rows, values[3:40], strict=True)
    assert not is_direct


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("written", [0, 2])
def test_unwritten_rows_hold_the_fill_value(tmp_path, chunks, written):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (5,), "f4", chunks=chunks, fillvalue=9)
        if written:
            array[:written] = 1
    assert read(tmp_path / "a.h5")[0].tolist() == [1] * written + [9] * (5 - written)


def test_resized_arrays(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=np.arange(4), chunks=(3,), maxshape=(None,))
        array.resize((9,))
        array[4:] = np.arange(4, 9)
        array.resize((5,))
    assert read(tmp_path / "a.h5")[0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["soft", "external", "raw", "virtual"])
def test_nothing_leads_out_of_the_file(tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = np.arange(3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("group")
        if kind == "soft":
            group["x"] = h5py.SoftLink("/elsewhere")
        elif kind == "external":
            group["x"] = h5py.ExternalLink("other.h5", "x")
        elif kind == "raw":
            group.create_dataset("x", (3,), "u1", external=[(tmp_path / "other.h5", 0, 3)])
        else:
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "x", (3,))
            group.create_virtual_dataset("x", layout)
    with pytest.raises(InputError, match=r"'group/x' in .* is a link, or has its data in other"):
        arrays_of(tmp_path / "a.h5")


def test_a_cycle_of_groups_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("a")
        group["again"] = group
    with pytest.raises(InputError, match="more than 16 deep"):
        arrays_of(tmp_path / "a.h5")


def test_too_many_arrays_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_FIELDS", 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = file["b/c"] = [1]
    with pytest.raises(InputError, match="more than 2 fields"):
        arrays_of(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("shape", "message"), [((10**12, 1), "1,000,000,000,000 rows"), ((1, 10**10), "256 MiB")]
)
def test_huge_declared_sizes_are_refused(tmp_path, shape, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=(1, 1))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.h5")


def test_a_cut_file_is_called_damaged(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(1000)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged HDF5 file"):
        read(path)


def test_only_one_number_is_a_count(tmp_path):
    given = {"one": 3, "small": np.uint8(4), "many": [1, 2], "text": "3"}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(given)
    with open_hdf5(tmp_path / "a.h5") as root:
        counts = [root.count_attribute(name) for name in [*given, "absent"]]
    assert counts == [3, 4, None, None, None]

import h5py
import numpy as np
import pytest

from rbtool import InputError
from rbtool.data import limits
from rbtool.formats.hdf5 import open_hdf5
from tests.helpers import run_python


def read(path, name="x", start=0, stop=10**9):
    with open_hdf5(path) as root:
        return root.array(name).read(start, stop)


def arrays_of(path):
    with open_hdf5(path) as root:
        return set(root.arrays())


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("bool", {}), ("uint64", {"chunks": (7, 2)}), ("f2", {"compression": "gzip"}), (">f8", {})],
)
def test_rows_come_in_their_dtype_and_native_byte_order(tmp_path, dtype, options):
    values = np.arange(150).reshape(50, 3).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, **options)
    for start, stop in [(0, 99), (3, 40)]:
        rows, expected = read(tmp_path / "a.h5", "x", start, stop), values[start:stop]
        np.testing.assert_array_equal(rows, expected.astype(values.dtype.name), strict=True)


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


WRITE_PAST_A_LIMIT = """
import errno, resource, sys
from pathlib import Path
import numpy as np
from rbtool.formats.hdf5 import create_hdf5

resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
try:
    with create_hdf5(Path(sys.argv[1])) as root:
        for episode in range(int(sys.argv[2])):
            root.write((str(episode), "x"), np.ones(int(sys.argv[3])))
except OSError as error:
    print(errno.errorcode[error.errno])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("episodes", "rows"), [(20_000, 10), (1, 1_000_000)])
def test_a_full_disk_is_an_error_and_not_a_crash(tmp_path, episodes, rows):
    pytest.importorskip("resource")
    assert run_python(WRITE_PAST_A_LIMIT, tmp_path / "a.h5", episodes, rows) == "EFBIG\n"

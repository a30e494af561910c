"""Pickles of arrays and plain containers must read as `pickle` reads them."""

import pickle
from fractions import Fraction

import numpy as np
import pytest

from rbtool.formats.pickles import NotPlainPickleError, load_plain

pytestmark = pytest.mark.parametrize("protocol", range(6))
CUBE = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array",
    [
        *(CUBE, CUBE.T, CUBE.transpose(1, 2, 0), CUBE[:, ::2], CUBE.astype(">i2"), CUBE > 3),
        *(CUBE.astype(object), CUBE.astype(object).T, np.array(None), np.empty((0, 2), object)),
        *(np.zeros((0, 3)), np.array(2.5), np.array(["é", ""]), np.array([b"\xff"]), CUBE * 1j),
    ],
)
def test_arrays(protocol, array):
    content = pickle.dumps(array, protocol)
    found = load_plain(content)
    assert (found.shape, found.dtype.kind) == (array.shape, array.dtype.kind)
    np.testing.assert_array_equal(found, array)


@pytest.mark.parametrize(
    "value",
    [
        {np.int64(1): np.float32(2), (np.str_("a"), 2): np.str_(""), frozenset([np.True_]): None},
        [{np.int8(3)}, set(), frozenset([(np.uint8(1),)])],
        [b"", b"\xff", 1j],
    ],
)
def test_scalars_and_containers(protocol, value):
    assert repr(load_plain(pickle.dumps(value, protocol))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [np.array([Fraction(1)]), np.zeros(2, "i4,O"), np.dtype("f4"), np.ndarray, {Fraction(1): 0}],
)
def test_other_objects_are_not_called_damage(protocol, value):
    with pytest.raises(NotPlainPickleError):
        load_plain(pickle.dumps(value, protocol))


def test_damage(protocol):
    with pytest.raises(ValueError, match="cannot be read"):
        load_plain(pickle.dumps(CUBE, protocol)[:-20])

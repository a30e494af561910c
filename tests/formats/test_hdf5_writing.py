import pytest

from tests.helpers import run_python

WRITE_PAST_A_LIMIT = """
import errno, resource, sys
from pathlib import Path
import numpy as np
from rbtool.formats.hdf5.writing import create_hdf5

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

import pytest

from rbtool.data import dataset
from rbtool.logs import row_arrays


@pytest.fixture(params=[pytest.param("tiny chunks on disk", marks=pytest.mark.slow), "one chunk"])
def any_chunk_size(request, monkeypatch):
    if request.param != "one chunk":
        monkeypatch.setattr(dataset, "CHUNK_BYTES", 1)
        monkeypatch.setattr(row_arrays, "MOST_BYTES_IN_MEMORY", 0)

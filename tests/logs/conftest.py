import pytest

from rbtool.data import dataset
from rbtool.formats.common import scratch


@pytest.fixture(params=["tiny chunks on disk", "one chunk"])
def any_chunk_size(request, monkeypatch):
    if request.param != "one chunk":
        monkeypatch.setattr(dataset, "CHUNK_BYTES", 1)
        monkeypatch.setattr(scratch, "MOST_BYTES_IN_MEMORY", 0)

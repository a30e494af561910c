import pytest

from tests.formats.support import set_chunk_bytes


@pytest.fixture(params=[1, 200, 1 << 20])
def chunk_size(request, monkeypatch):
    set_chunk_bytes(monkeypatch, request.param)

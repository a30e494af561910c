import pytest

from tests.jobs import support


@pytest.fixture(autouse=True)
def batches():
    support.batches.clear()
    return support.batches

import pytest

from tests.jobs import support


@pytest.fixture(autouse=True)
def batches():
    support.batches.clear()
    return support.batches


@pytest.fixture(autouse=True)
def quick_runs(no_curves):
    pass

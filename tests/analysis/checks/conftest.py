import pytest

from rbtool.analysis.inspection import summarize
from tests.analysis.support import Chunked, recorded


@pytest.fixture(params=[7, 1000])
def found(request):
    """Give the problems of some steps by kind, read once in small chunks and once in one."""

    def problems(steps, metadata=None):
        summary = summarize(Chunked(steps, request.param, metadata or recorded()))
        return {problem.kind: problem for problem in summary.problems}

    return problems

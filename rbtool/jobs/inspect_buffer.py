"""Summarising and checking a dataset."""

from typing import Any

from rbtool.analysis.summary import summarize
from rbtool.jobs.sources import open_source


def inspect_buffer(source: Any, *, strict: bool = False) -> dict[str, Any]:
    """What `rbtool inspect-buffer --json` prints, for a path or for data in memory.

    Args:
        strict: Also verify the checksums.
    """
    return summarize(open_source(source), checksums=strict).to_json()

"""Summarising and checking a dataset."""

import os

from rbtool.analysis.summary import Summary, summarize
from rbtool.formats.detection import open_dataset


def inspect_buffer(source: str | os.PathLike[str], *, strict: bool = False) -> Summary:
    """`strict` also verifies the checksums."""
    return summarize(open_dataset(source), checksums=strict)

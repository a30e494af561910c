"""Counts of frames, which people write as 1e6."""

from typing import Any

from rbtool.errors import require_count


def frame_count(name: str, value: Any, minimum: int = 1) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    require_count(name, whole, minimum)
    return int(whole)

"""Notes that the readers of several libraries' files share."""

from collections.abc import Iterable
from pathlib import Path

from rbtool.data.dataset import Problem
from rbtool.wording import quoted_list

ENDS_NOT_RECORDED = Problem(
    "ends_not_recorded",
    "info",
    "The data does not say why its episodes ended, so they count as truncated. If they were "
    "terminal, give a schema with 'ends: terminal'.",
)
WRAPPED_RING = Problem(
    "wrapped_ring",
    "info",
    "The buffer was full, so it is read from its oldest row on. The episodes that it starts with "
    "may lack their beginning, which makes their lengths and returns partial.",
)


def ends_not_told_apart(flag: str) -> Problem:
    message = (
        f"'{flag}' does not tell terminals from time limits, so every end that it flags counts as "
        "terminal. If some were time limits, give a schema with 'time_limit'."
    )
    return Problem("ends_not_told_apart", "info", message)


def skipped_fields(names: Iterable[str], reason: str, kind: str = "skipped_fields") -> Problem:
    return Problem(kind, "info", f"Skipped {quoted_list(names, 12)}: {reason}.")


def metadata_mismatch(field: str, disagreement: str) -> Problem:
    message = f"{disagreement}. The data was read as it is; check that it is whole."
    return Problem("metadata_mismatch", "warning", message, field=field)


def origin(format_name: str, path: Path, **details: object) -> dict[str, object]:
    """A provenance entry. Details that were not recorded are left out."""
    recorded = {name: value for name, value in details.items() if value is not None}
    return {"format": format_name, "source": path.absolute().name, **recorded}

"""Numbers, lists and text from files, as they are shown to people."""

from collections.abc import Iterable, Mapping, Sequence


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, in text that may come from a file."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shown(cell: object) -> str:
    """Quote text from a file, and shorten it to fit a message of one line."""
    text = " ".join(str(cell).split())
    return f"'{text[:60]}...'" if len(text) > 63 else f"'{text}'"


def quoted_list(names: Iterable[str], most: int = 8) -> str:
    """List names from a file, each quoted as by `shown`."""
    return listed([shown(name) for name in names], most)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def describe_spread(spread: Mapping[str, float | None] | None) -> str | None:
    if spread is None:
        return None
    mean, std, low, high = (number(spread[name]) for name in ("mean", "std", "min", "max"))
    return f"mean {mean}, std {std}, from {low} to {high}"

"""Numbers, lists, arguments and text from files, as they are shown to people."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


@contextmanager
def on_command_line() -> Iterator[None]:
    """Have messages name flags, and not Python's arguments."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


def as_typed(command_line: str, python: str) -> str:
    """Return the advice that suits the way in which rbtool was called."""
    return command_line if _ON_COMMAND_LINE.get() else python


def argument(name: str, value: object = None) -> str:
    """Spell an argument as its caller would: `--split-by time`, or `split_by='time'`.

    A value of True makes it a switch, and one in capitals stands for what the user will choose.
    """
    flag = f"--{name.replace('_', '-')}"
    if value is None:
        return as_typed(flag, name)
    if value is True:
        return as_typed(flag, f"{name}=True")
    python = value if str(value).isupper() else repr(str(value))
    return as_typed(f"{flag} {value}", f"{name}={python}")


def resuming(run: object) -> str:
    """Return the call that goes on with a run."""
    return as_typed(f"`rbtool train --resume {run}`", f"rbtool.train(resume={str(run)!r})")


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

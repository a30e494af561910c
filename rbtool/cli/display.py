"""Results on standard output."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rbtool.wording import number, printable


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_facts(title: str, facts: Mapping[str, object]) -> None:
    """A title over labelled lines. A fact that is None is left out."""
    print(printable(title))
    shown = {
        printable(label): printable(str(fact)) for label, fact in facts.items() if fact is not None
    }
    for label, fact in shown.items():
        head = f"  {label:<{max(map(len, shown))}}  "
        print(hanging(head, fact, line_width()).rstrip())


def line_width() -> int:
    """A pipe has no limit, so that grep gets each message whole."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def hanging(head: str, text: str, width: int) -> str:
    """`text` beside `head`. Lines break only after commas, so that commands can be copied."""
    first, *others = re.split(r"(?<=[,;]) ", text)
    lines = [head + first]
    for part in others:
        if len(lines[-1]) + 1 + len(part) <= width:
            lines[-1] += f" {part}"
        else:
            lines.append(" " * len(head) + part)
    return "\n".join(lines)


def print_table(rows: Iterable[Sequence[str]], right_from: int | None = None) -> None:
    """Aligned columns, which stay plain text when piped. Those from `right_from` hold numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if right_from is None or column < right_from else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print(("  " + "  ".join(padded)).rstrip())


def print_wrapped(text: str) -> None:
    text = printable(text)
    if sys.stdout.isatty():
        width = min(110, line_width())
        text = textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False)
    print(text)


def print_groups(score: str, groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]) -> None:
    """Each group is its settings, and the mean and interval of its runs."""
    print(f"{score}, over runs that differ only by seed")
    rows = [("Settings", "Runs", "Mean", "95% interval")]
    for settings, one in groups:
        interval = "-" if one["low"] is None else f"{number(one['low'])} to {number(one['high'])}"
        rows.append((" ".join(settings) or "-", str(one["n"]), number(one["mean"]), interval))
    print_table(rows, right_from=1)


def keep_output_clean() -> AbstractContextManager[Any]:
    """Send what environments and a user's classes print to standard error, away from results."""
    return redirect_stdout(sys.stderr)

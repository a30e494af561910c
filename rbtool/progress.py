"""Progress on standard error: a bar on a terminal, and else a line now and then."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from rbtool.wording import printable

_SECONDS_PER_LINE = 10.0
Item = TypeVar("Item")


class Progress:
    """A context manager that shows how much of some work is done.

    Args:
        total: How many units there are, or None if that is not known.
        done: How many were done before, as in a resumed run.
    """

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._done_before = done
        self._label, self._total, self._unit = printable(label), total, unit
        self._bar: Any = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            self._bar = _new_bar(self._label, self._count("{task.completed:,}", "{task.total:,}"))
            self._task = self._bar.add_task("", total=self._total, completed=self._done_before)
            self._bar.start()
            self._bar.console.show_cursor()  # A kill would otherwise leave the cursor hidden.
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def follow(self, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[Item]:
        """Yield the items, counting each one's `size` as done once it has been used."""
        done = 0
        for item in items:
            yield item
            done += size(item)
            self.update(done)

    def update(self, done: int, status: str = "", total: int | None = None) -> None:
        """Show that `done` units are done in all, with a few words of `status` beside them."""
        self._total = total or self._total
        if self._bar is not None:
            self._bar.update(self._task, completed=done, total=self._total, description=status)
        elif time.monotonic() - self._last_line >= _SECONDS_PER_LINE:
            self._last_line = time.monotonic()
            count = self._count(f"{done:,}", f"{self._total or 0:,}")
            print(f"{self._label} {count} {status}".rstrip(), file=sys.stderr, flush=True)

    def _count(self, done: str, total: str) -> str:
        if self._total is None:
            return f"{done} {self._unit}"
        return f"{done}/{total} {self._unit}".strip()


def _new_bar(label: str, count: str) -> Any:
    from rich import progress
    from rich.console import Console
    from rich.constrain import Constrain

    console = Console(stderr=True)

    class Bar(progress.Progress):
        def get_renderable(self) -> Constrain:
            # On a full line, the echoed ^C would wrap, and the bar would not be erased.
            return Constrain(super().get_renderable(), console.width - 3)

    return Bar(
        progress.TextColumn(label.replace("{", "{{").replace("}", "}}"), markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn(count),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    )

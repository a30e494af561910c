"""One case: a copy of a sample to change and use, and what came of it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

import rbtool
from rbtool.errors import InputError, one_line

OUTCOMES = ("Refused", "Right", "Read", "Faults")
_PACKAGE = Path(rbtool.__file__).parent


class WrongDataError(Exception):
    """A reader gave something other than what the file is known to hold."""


class Fault(NamedTuple):
    use: str
    place: str
    message: str
    trace: str = ""


@dataclass
class Result:
    number: int
    change: str = "no change"
    refusals: list[str] = field(default_factory=list)
    was_compared: bool = False
    faults: list[Fault] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        if self.faults:
            return "Faults"
        return "Refused" if self.refusals else "Right" if self.was_compared else "Read"


@dataclass
class Case:
    sample: Path
    """The sound original."""
    folder: Path
    """The copy that is changed. Outputs may be written beside it."""
    random: Random
    result: Result
    announce: Callable[[Result], None] = lambda result: None
    is_content_known: bool = True
    """False after a change that may describe other, equally valid content."""

    def changed(self, description: str, *, is_content_known: bool) -> None:
        self.result.change = f"{self.sample.name}: {description}"
        self.is_content_known = is_content_known
        self.announce(self.result)  # The process may not live to report it.

    def require(self, is_right: bool, what: str) -> None:
        self.result.was_compared = True
        if not is_right:
            raise WrongDataError(what)

    @contextmanager
    def using(self, use: str) -> Iterator[None]:
        """Record how one use of the copy ends: any exception but an `InputError` is a fault."""
        try:
            yield
        except InputError as error:
            self.result.refusals.append(f"{use}: {error}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
            last = (ours or frames)[-1]
            place = f"{'/'.join(Path(last.filename).parts[-2:])}:{last.lineno}"
            message = f"{type(error).__name__}: {one_line(error)}"
            self.result.faults.append(Fault(use, place, message, traceback.format_exc()))

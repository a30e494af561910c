"""The errors that rbtool raises on purpose, and helpers to word them."""

import difflib
import errno
from collections.abc import Iterable


class InputError(ValueError):
    """A bad argument, config or file. The message names the cause and the fix."""


class SamplingError(InputError, RuntimeError):
    """A sample that cannot be drawn. Programs written for TorchRL catch it as a `RuntimeError`."""


class JobError(RuntimeError):
    """Work that started on good input and could not finish."""


class WorkerError(JobError):
    """A collector's worker raised, died or hung. Its traceback follows the message's first line."""


class DivergenceError(JobError):
    """Training has made a metric or a weight huge or NaN."""

    ADVICE = "Lower the agent's learning rates"

    def __init__(self, symptom: str) -> None:
        super().__init__(f"Training diverged: {symptom}. {self.ADVICE}.")


class OutsideError(JobError):
    """An environment or a logger has failed. The run cannot go on, but its agent is sound."""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f'{what} needs the {extra} extra. In a clone, run: pip install ".[{extra}]"')


def nearest(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Return a sentence that offers the closest known name, or else one that lists them all."""
    by_lower_case = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    if otherwise or not by_lower_case:
        return otherwise or "Remove it."
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."


def is_from_torchrl(value: object) -> bool:
    """Return whether an object is TorchRL's, which a half-ported program may pass by mistake."""
    return any(kind.__module__.startswith("torchrl.") for kind in type(value).__mro__)


def one_line(error: BaseException) -> str:
    """Return an error's message without line breaks, or its type if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


def describe_file_limit(error: BaseException | None) -> str | None:
    """Return advice if an error comes from the limit on open files, and otherwise None."""
    while error is not None:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return (
                "This needs more open files than the system allows one process. Raise the limit "
                "in a new shell, as with `ulimit -n 4096`. Or use fewer workers, environments or "
                "saved buffers at once: `rbtool convert` can merge buffers a few at a time."
            )
        error = error.__cause__
    return None


def describe_failure(error: BaseException) -> str:
    """Say in a sentence why collecting stopped."""
    if isinstance(error, WorkerError):
        return str(error).partition("\n")[0]
    return f"Collecting failed with {type(error).__name__}: {one_line(error).rstrip('.')}."

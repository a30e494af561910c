"""Holding back Ctrl-C, SIGTERM and SIGHUP over work that must not stop halfway."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Let a scheduler's SIGTERM, or a closed terminal, keep the work as Ctrl-C does."""
    in_main = threading.current_thread() is threading.main_thread()
    # A signal with another handler is somebody's own, as SIGHUP is nohup's.
    numbers = [n for n in STOP_SIGNALS if in_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def on_stop_signals(action: Callable[[int], None]) -> Iterator[None]:
    """Call `action` with each of those signals that the process does not ignore."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: action(number))
        for number in STOP_SIGNALS
        if in_main and signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver an interrupt that arrives inside the block only once the block has ended."""
    received: list[int] = []
    try:
        with on_stop_signals(received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])

"""The parts that a storage tells of its writes."""

import weakref

from rbtool.buffers.part import Listener


class Listeners:
    """Each is held for as long as something else keeps it alive. Calling this lists them."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Listener]] = []

    def __call__(self) -> list[Listener]:
        return [listener for ref in self._references if (listener := ref()) is not None]

    def add(self, listener: Listener) -> None:
        self.remove(listener)
        self._references.append(weakref.ref(listener))

    def remove(self, listener: Listener) -> None:
        self._references = [weakref.ref(one) for one in self() if one is not listener]

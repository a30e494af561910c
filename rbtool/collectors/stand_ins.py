"""Keeping a module's buffers as they are while it acts, as BatchNorm's would not stay."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class _StandIn(NamedTuple):
    original_values: Tensor
    tensor: Tensor


class StandInBuffers:
    """Each carries its own changes on, until the user changes the buffer that it stands in for."""

    def __init__(self) -> None:
        self._known: dict[int, _StandIn] = {}

    @contextmanager
    def in_use(self, policy: nn.Module) -> Iterator[None]:
        places = [
            (module._buffers, name, buffer)
            for module in policy.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and _can_be_compared(buffer)
        ]
        self._known = {id(buffer): self._stand_in(buffer) for _, _, buffer in places}
        try:
            for buffers, name, buffer in places:
                buffers[name] = self._known[id(buffer)].tensor
            yield
        finally:
            for buffers, name, buffer in places:
                latest, buffers[name] = buffers[name], buffer
                if latest is not None:  # The module may have assigned a new tensor.
                    self._known[id(buffer)] = self._known[id(buffer)]._replace(tensor=latest)

    def _stand_in(self, buffer: Tensor) -> _StandIn:
        known = self._known.get(id(buffer))
        if known is not None and _same(known.original_values, buffer):
            return known
        return _StandIn(buffer.detach().clone(), buffer.detach().clone())


def _can_be_compared(buffer: Tensor) -> bool:
    return not (is_lazy(buffer) or buffer.is_meta) and buffer.layout is torch.strided


def _same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.dtype, first.device) == (second.dtype, second.device)
    return is_alike and torch.equal(first, second)

"""What a buffer and an ensemble share: the way from drawn rows to the user, and back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch

from rbtool.buffers.prefetching import Draw, Prefetcher, Rewind
from rbtool.buffers.samples import pinned
from rbtool.errors import InputError, require_count
from rbtool.transforms.compose import Chains, Compose, Function, OnWrite, code_name


class Sampling(ABC):
    collate_fn: Function | None

    _is_from_command = False
    """True for a training run's own buffer, whose saves no other buffer may replace unasked."""

    def __init__(
        self,
        batch_size: int | None,
        transform: Function | Sequence[Function] | None,
        prefetch: int | None,
        pin_memory: bool,
    ) -> None:
        if batch_size is not None:
            require_count("batch_size", batch_size)
        require_count("prefetch", 0 if prefetch is None else prefetch, minimum=0)
        if prefetch and batch_size is None:
            raise InputError("prefetch needs to know what to draw. Pass batch_size with it.")
        if pin_memory and not torch.cuda.is_available():
            raise InputError("pin_memory needs a CUDA GPU, and torch finds none. Leave it out.")
        self.batch_size, self.pin_memory = batch_size and int(batch_size), pin_memory
        members = transform.transforms if isinstance(transform, Compose) else transform
        self.transform = Compose([] if members is None else members)
        self.sample_count = 0
        """How many samples this object has given. A collector in the background keeps its pace."""
        self._prefetcher = Prefetcher(int(prefetch)) if prefetch else None

    @abstractmethod
    def draw(self, batch_size: int) -> Draw:
        """A sample before its transforms."""

    @abstractmethod
    def _resets(self) -> object:
        """Changes whenever the rows are emptied or loaded."""

    @abstractmethod
    def _bookmark(self) -> Rewind:
        """A function that takes back the draws made from now on."""

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch of the kind that was written, or with `return_info` a pair of it and a dict."""
        draw = self._next(batch_size)
        return (draw.batch, draw.info) if return_info else draw.batch

    def next(self) -> Any:
        """The next sample."""
        return self.sample()

    def __iter__(self) -> Iterator[Any]:
        """Samples without end, or to the end of the pass for a sampler without replacement."""
        while True:
            draw = self._next(None)
            yield draw.batch
            if draw.ends_pass:
                return

    @abstractmethod
    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None: ...

    def update_tensordict_priority(self, data: Any) -> None:
        self.update_priority(data)

    def append_transform(self, transform: Function, *, invert: bool = False) -> Self:
        """Run a transform or any callable on each sample, or with `invert` on each write."""
        return self.insert_transform(len(self.transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Function, *, invert: bool = False) -> Self:
        with self._paused():
            self.transform.insert(index, OnWrite(transform) if invert else transform)
        return self

    def _next(self, batch_size: int | None) -> Draw:
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise InputError("No batch size: pass batch_size to the buffer or to sample.")
        self.sample_count += 1
        if self._prefetcher is None:
            return self._draw(batch_size)
        if batch_size != self.batch_size:
            with self._paused():
                return self._draw(batch_size)
        return self._prefetcher.take(lambda: self._draw(batch_size), self._bookmark, self._resets())

    def _draw(self, batch_size: int) -> Draw:
        draw = self.draw(batch_size)
        if not (self.transform.transforms or self.pin_memory):
            return draw
        batch = self.transform(draw.batch)
        return draw._replace(batch=pinned(batch) if self.pin_memory else batch)

    def _paused(self) -> AbstractContextManager[None]:
        """Within this, no undelivered sample has been drawn. Enter it before any storage lock."""
        return self._prefetcher.paused(self._resets()) if self._prefetcher else nullcontext()

    def _transform_part(self) -> dict[str, Any]:
        return {"transform": Chains(self.transform)} if len(self.transform) else {}

    def _code(self) -> dict[str, list[str]]:
        """What a save cannot hold, by the option that gives it."""
        collate = {} if self.collate_fn is None else {"collate_fn": [code_name(self.collate_fn)]}
        return Chains(self.transform).names() | collate

    def _warn_of_unused(self, saved_parts: Mapping[str, Any]) -> None:
        Chains(self.transform).warn_of_unused(saved_parts.get("transform", {}).get("state", {}))

    def __getstate__(self) -> dict[str, Any]:
        with self._paused():
            return dict(vars(self))

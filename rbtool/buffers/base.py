"""What buffers of every kind share.

`BatchSource` is the way from drawn rows to the user: the batch size, the transforms and
prefetching. A `ReplayBufferEnsemble` is one. `BaseBuffer` adds what a `ReplayBuffer` and a
`RemoteReplayBuffer` both have on top of that: write transforms, indexing and loading.
"""

import copy
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import torch

from rbtool.buffers.altered import ChangeWatch, forget_spaces
from rbtool.buffers.episode_ids import EpisodeIds
from rbtool.buffers.random_stream import PREFETCH_THREAD, RandomStream
from rbtool.buffers.rows import plain_as_list
from rbtool.buffers.saving import open_saved, saved_parts, warn_of_missing_code
from rbtool.buffers.snapshots import Snapshot
from rbtool.buffers.storages.ring import as_key
from rbtool.buffers.trees import map_tensors
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError, SamplingError
from rbtool.options import Count, CountOrZero, checked
from rbtool.transforms.base import without_learning
from rbtool.transforms.compose import Chains, Compose, Function, OnWrite, code_name

Loaded = TypeVar("Loaded")
Rewind: TypeAlias = Callable[[], None]
"""A function that takes back some draws."""


class Draw(NamedTuple):
    """A sample, what its sampler says about it, and whether it is the last of a pass."""

    batch: Any
    info: dict[Any, Any]
    ends_pass: bool


class BatchSource(ABC):
    """Anything that gives samples. A subclass says how to `draw` one."""

    collate_fn: Function | None
    sampler: Any

    _is_from_command = False
    """Whether it is a training run's own buffer, whose saves no other may replace unasked."""

    @checked
    def __init__(
        self,
        batch_size: Count | None,
        transform: Function | Sequence[Function] | None,
        prefetch: CountOrZero | None,
        pin_memory: bool,
    ) -> None:
        if prefetch and batch_size is None:
            raise InputError("prefetch needs to know what to draw. Pass batch_size with it.")
        if pin_memory and not torch.cuda.is_available():
            raise InputError("pin_memory needs a CUDA GPU, and torch finds none. Leave it out.")
        self.batch_size, self.pin_memory = batch_size, pin_memory
        members = transform.transforms if isinstance(transform, Compose) else transform
        self.transform = Compose([] if members is None else members)
        self.sample_count = 0
        """How many samples it has given. A collector in the background keeps pace with this."""
        self._prefetcher = Prefetcher(prefetch) if prefetch else None

    @property
    def prefetch(self) -> int | None:
        """How many samples it draws ahead, or None if it does not."""
        return self._prefetcher.depth if self._prefetcher else None

    @abstractmethod
    def draw(self, batch_size: int) -> Draw:
        """Draw a sample, without its transforms."""

    @property
    @abstractmethod
    def resets(self) -> object:
        """A value that changes whenever the rows are emptied or loaded."""

    @abstractmethod
    def bookmark(self) -> Rewind:
        """Return a function that takes back the draws made from now on."""

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Return a batch of the kind that was written, and with `return_info` a dict about it."""
        draw = self._next_draw(batch_size)
        return (draw.batch, draw.info) if return_info else draw.batch

    def next(self) -> Any:
        """Return the next sample."""
        return self.sample()

    def __iter__(self) -> Iterator[Any]:
        """Yield samples without end, or with a sampler without replacement, until its pass ends."""
        while True:
            draw = self._next_draw(None)
            yield draw.batch
            if draw.ends_pass:
                return

    @abstractmethod
    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None: ...

    def update_tensordict_priority(self, data: Any) -> None:
        """Set the priorities that a sample holds. This is TorchRL's name for `update_priority`."""
        self.update_priority(data)

    def append_transform(self, transform: Function, *, invert: bool = False) -> Self:
        """Run a transform or any callable on each sample, or with `invert` on each write."""
        return self.insert_transform(len(self.transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Function, *, invert: bool = False) -> Self:
        with self.paused():
            self.transform.insert(index, OnWrite(transform) if invert else transform)
        return self

    def _next_draw(self, batch_size: int | None) -> Draw:
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise SamplingError("No batch size: pass batch_size to the buffer or to sample.")
        self.sample_count += 1
        if self._prefetcher is None:
            return self._draw_transformed(batch_size)
        if batch_size != self.batch_size:
            with self.paused():
                return self._draw_transformed(batch_size)
        self._seed_from_torch()
        return self._prefetcher.take(
            partial(self._draw_transformed, batch_size), self.bookmark, self.resets
        )

    def _seed_from_torch(self) -> None:
        """Before drawing ahead, restart the samplers that have no seed if torch has a new one."""
        streams = (one for one in self._samplers() if isinstance(one, RandomStream))
        if due := [stream for stream in streams if stream.is_due_for_seed()]:
            with self.paused():
                for stream in due:
                    stream.reseed()
                    stream.detach()

    def _samplers(self) -> list[Any]:
        return [self.sampler]

    def _draw_transformed(self, batch_size: int) -> Draw:
        draw = self.draw(batch_size)
        if not (self.transform.transforms or self.pin_memory):
            return draw
        batch = self.transform(draw.batch)
        if self.pin_memory:
            batch = map_tensors(batch, lambda tensors: tensors.pin_memory())
        return draw._replace(batch=batch)

    def paused(self) -> AbstractContextManager[None]:
        """Take back the prefetched samples, and draw none in this block. Enter it before a lock."""
        return self._prefetcher.paused(self.resets) if self._prefetcher else nullcontext()

    def _transform_part(self) -> dict[str, Any]:
        return {"transform": Chains(self.transform)} if len(self.transform) else {}

    def _code_names(self) -> dict[str, list[str]]:
        """Return the names of the functions that a save cannot hold, by the option for each."""
        collate = {} if self.collate_fn is None else {"collate_fn": [code_name(self.collate_fn)]}
        return Chains(self.transform).names() | collate

    def _warn_of_unused(self, saved_parts: Mapping[str, Any]) -> None:
        Chains(self.transform).warn_of_unused(saved_parts.get("transform", {}).get("state", {}))

    def __getstate__(self) -> dict[str, Any]:
        with self.paused():
            return dict(vars(self))


class load_method:
    """Makes `load` a class method that, on an instance, fills it instead, as TorchRL's does."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build, self.__doc__ = build, build.__doc__

    def __get__(self, instance: Any, owner: type[Loaded]) -> Callable[..., Loaded]:
        if instance is None:
            return self._build.__get__(owner)

        @wraps(instance.loads)
        def fill(
            path: str | os.PathLike[str],
            *,
            types: Iterable[type] = (),
            allow_pickle: bool = False,
            **options: Any,
        ) -> Any:
            if options:
                raise InputError(
                    f"load fills this buffer, so it cannot take {', '.join(options)}. "
                    f"To build a new one, call {owner.__name__}.load."
                )
            instance.loads(path, types=types, allow_pickle=allow_pickle)
            return instance

        return fill


class BaseBuffer(BatchSource):
    """A batch source that holds rows of its own, in this process or in others."""

    hindsight: Any = None
    """The goal environment by which samples are relabelled, if they are."""

    def __init__(
        self,
        batch_size: int | None,
        transform: Function | Sequence[Function] | None,
        write_transform: Function | Sequence[Function] | None,
        prefetch: int | None,
        pin_memory: bool,
    ) -> None:
        super().__init__(batch_size, transform, prefetch, pin_memory)
        if write_transform is not None and len(on_write := Compose(write_transform)):
            self.transform.insert(0, OnWrite(on_write))
        self.metadata = Metadata()
        """The spaces, environment and configs that made the rows. It is saved with them."""
        self._episode_ids = EpisodeIds()
        self._watch = ChangeWatch()

    def __getitem__(self, index: Any) -> Any:
        """Return filled rows, or one field of all rows, after the transforms."""
        with without_learning():
            if (key := as_key(index)) is None or not len(self.transform):
                return self._get(index)
            rows = self._get(slice(None))
        for name in key:
            rows = rows[name]
        return rows

    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace filled rows. The length and the cursor stay as they are."""
        if as_key(index) is not None:
            raise InputError("Whole rows are assigned, not fields: use buffer[index] = rows.")
        self._set(index, data)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the rows and of every part's state."""
        return self._snapshot().to_state_dict() | {"metadata": self.metadata.to_json()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the rows and state. If that fails, the buffer is as it was."""
        snapshot = Snapshot.from_state_dict(state_dict)
        metadata = self.metadata
        if "metadata" in state_dict:
            metadata = Metadata.from_json(state_dict["metadata"])
        self._warn_of_unused(snapshot.parts)
        self._load_snapshot(snapshot)
        self.metadata = metadata

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Replace the rows and state with a save's. The parts may differ from those saved.

        Args:
            types: The tensorclasses and named tuples that the rows come back as.
            allow_pickle: Load pickled objects, which can run any code.
        """
        self.load_saved(open_saved(path, allow_pickle), types)

    def load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        """Do as `loads` does, with a save that is already open."""
        self._warn_of_unused(saved_parts(saved))
        self._load_saved(saved, types)

    @load_method
    def load(
        cls: Any,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        **options: Any,
    ) -> Any:
        """Open a save with the parts and options it had, except for those given in `options`.

        On an instance, this is `loads`.
        """
        saved = open_saved(path, allow_pickle)
        warn_of_missing_code(saved, options)
        return cls.from_saved(saved, types, options)

    def _notes(self) -> dict[str, Any]:
        """Return what `dumps` records in the manifest besides the options and the parts."""
        code = self._code_names()
        if self.hindsight is not None:
            code["hindsight"] = [
                type(getattr(self.hindsight, "unwrapped", self.hindsight)).__name__
            ]
        return {"code": code, "from_command": self._is_from_command}

    def _transform_and_write(self, data: Any, batched: bool, write: Callable[[Any], Any]) -> Any:
        """Call `write` with the transformed data, and note if observations or actions changed."""
        data = plain_as_list(data) if batched else data
        if not (self.transform.transforms and self.transform.has_inverse):
            return write(data)
        watch = copy.copy(self._watch)  # A write that fails must leave no mark.
        if batched and isinstance(data, list):
            result = write([watch.run(self.transform.inv, item, batched=False) for item in data])
        else:
            result = write(watch.run(self.transform.inv, data, batched))
        self._watch = watch
        forget_spaces(self.metadata, watch.altered)
        return result

    # What a subclass provides

    @property
    @abstractmethod
    def write_count(self) -> int: ...

    @abstractmethod
    def reserve_episode_ids(self, count: int) -> int: ...

    def last_written(self, count: int) -> Any:
        """Return up to `count` stored rows, oldest first, or None if their order is unknown."""
        return None

    @abstractmethod
    def _get(self, index: Any) -> Any:
        """Return rows after the transforms, or a field as it is stored."""

    @abstractmethod
    def _set(self, index: Any, data: Any) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @abstractmethod
    def _load_snapshot(self, snapshot: Snapshot) -> object: ...

    @abstractmethod
    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None: ...

    @classmethod
    @abstractmethod
    def from_saved(
        cls, saved: SavedBuffer, types: Iterable[type], given: Mapping[str, Any]
    ) -> Self: ...


def part_or_default(given: Any, default: Callable[[], Any]) -> Any:
    """Return the given part, the one that a given class or function makes, or the default."""
    if given is None:
        return default()
    is_factory = isinstance(given, type | FunctionType | MethodType | partial)
    return given() if is_factory else given


class Prefetcher:
    """Draws `depth` samples ahead in a thread, in order, and never into the next pass."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._thread = ThreadPoolExecutor(1, PREFETCH_THREAD)
        self._queue: deque[Future[Draw | None]] = deque()
        self._rewinds: deque[Rewind] = deque()  # There is one for each undelivered draw.
        self._halted = False
        self._resets: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self.depth,)

    def take(
        self, draw: Callable[[], Draw], bookmark: Callable[[], Rewind], resets: object
    ) -> Draw:
        """Return the next sample. Those that were drawn before `resets` changed are dropped."""
        with self._own_lock():
            if resets != self._resets:
                self._drain()
                self._resets = resets
            while len(self._queue) <= self.depth:
                self._queue.append(self._thread.submit(self._draw, draw, bookmark))
            try:
                result = self._queue[0].result()
            except BaseException:
                self._drain()
                raise
            assert result is not None
            self._queue.popleft()
            self._rewinds.popleft()
            if result.ends_pass:
                self._drain()
            return result

    @contextmanager
    def paused(self, resets: object) -> Iterator[None]:
        """Take back the samples that were not delivered, and draw none meanwhile."""
        with self._own_lock():
            rewind = self._drain()
            if rewind is not None and resets == self._resets:
                rewind()
            yield

    def _own_lock(self) -> threading.RLock:
        if self._pid != os.getpid():
            self.__init__(self.depth)  # type: ignore[misc]  # A forked child has no thread.
        return self._lock

    def _draw(self, draw: Callable[[], Draw], bookmark: Callable[[], Rewind]) -> Draw | None:
        if self._halted:
            return None
        self._halted = True  # If the draw fails, the later ones are skipped.
        self._rewinds.append(bookmark())
        result = draw()
        self._halted = result.ends_pass
        return result

    def _drain(self) -> Rewind | None:
        """Drop the queued draws, and return the function that takes them back."""
        wait([future for future in reversed(self._queue) if not future.cancel()])
        rewind = self._rewinds[0] if self._rewinds else None
        self._queue.clear()
        self._rewinds.clear()
        self._halted = False
        return rewind

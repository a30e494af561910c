"""What every transform shares: its keys, and the ways that buffers and collectors call it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.steps import Key
from rbtool.errors import InputError, one_line
from rbtool.transforms.batch import (
    NEXT,
    EditableBatch,
    Keys,
    Pair,
    Phase,
    as_keys,
    is_outcome,
    matching_keys,
    spelled,
    without_next,
)

LEARNING = ContextVar("learning", default=True)
"""False while rows are only being looked at, which must not change a transform's state."""


@contextmanager
def without_learning() -> Iterator[None]:
    token = LEARNING.set(False)
    try:
        yield
    finally:
        LEARNING.reset(token)


class Transform:
    """Maps each of `in_keys` to its `out_keys` entry, and leaves its input as it was.

    A subclass defines `_apply_transform`, from one tensor to another, and for an inverse
    `_inv_apply_transform`, which maps `out_keys_inv` back to `in_keys_inv`. One that needs the
    whole batch overrides `__call__` instead. A key that holds further keys stands for them all.
    """

    default_keys: ClassVar[tuple[str, ...]] = ()
    """Read where `in_keys` is None: at the root and under "next", wherever they are present."""
    fallback_key: ClassVar[str | None] = None
    """Stands in for the one default key in data that lacks it."""

    def __init__(
        self,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
    ) -> None:
        self._uses_defaults = in_keys is None
        self.in_keys = as_keys("in_keys", self.default_keys if in_keys is None else in_keys)
        self.out_keys = matching_keys("out_keys", out_keys, "in_keys", self.in_keys)
        self.in_keys_inv = as_keys("in_keys_inv", () if in_keys_inv is None else in_keys_inv)
        self.out_keys_inv = matching_keys(
            "out_keys_inv", out_keys_inv, "in_keys_inv", self.in_keys_inv
        )

    def __call__(self, data: Any) -> Any:
        """The transformed batch, of the same kind as `data`."""
        return self._run(data, "batch")

    @property
    def has_inverse(self) -> bool:
        """False where `inv` is the identity, so that callers can skip it."""
        return bool(self.in_keys_inv) or type(self).inv is not Transform.inv

    def inv(self, data: Any) -> Any:
        """Runs on rows being written, and on actions before a step. Absent keys are skipped."""
        if not self.has_inverse:
            return data
        batch = EditableBatch(data, self._name)
        self._invert(batch)
        return batch.data

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        """Transform the first observations of the environments that were just reset."""
        return self._run(root, "reset") if self._has_standard_call else self(root)

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        """Transform the outcome of a step. `root` has been through every transform already.

        State that lasts for an episode goes in the data, under a key that starts with "_".
        """
        return self._run(next, "step") if self._has_standard_call else self(next)

    def state_dict(self) -> dict[str, Any]:
        """A flat copy of what the transform has learned from data."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            raise InputError(
                f"{self._name} keeps no state, but was given {', '.join(state_dict)}. "
                "Use the transforms that the state was saved from."
            )

    def forget(self) -> None:
        """Drop what the transform goes on learning from data. Its buffer has been emptied."""

    def __repr__(self) -> str:
        keys = ", ".join(map(spelled, self.in_keys))
        return f"{self._name}(in_keys=[{keys}])" if keys else f"{self._name}()"

    def _apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self._name} must define _apply_transform or __call__.")

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self._name} must define _inv_apply_transform.")

    def _transform(self, batch: EditableBatch) -> None:
        self._map(batch, self._leaf_pairs(batch), self._apply_transform)

    def _invert(self, batch: EditableBatch) -> None:
        self._map(batch, _expanded(batch, self._inverse_pairs(batch)), self._inv_apply_transform)

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _has_standard_call(self) -> bool:
        return type(self).__call__ is Transform.__call__

    def _run(self, data: Any, phase: Phase) -> Any:
        batch = EditableBatch(data, self._name, phase)
        self._transform(batch)
        return batch.data

    def _map(
        self, batch: EditableBatch, pairs: list[Pair], function: Callable[[Tensor], Tensor]
    ) -> None:
        # All are read first, since one pair may write what another reads.
        values = [batch.tensor(source) for source, _ in pairs]
        for (source, target), value in zip(pairs, values, strict=True):
            try:
                result = function(value)
            except (InputError, IndexError, RuntimeError) as error:
                if isinstance(error, NotImplementedError):
                    raise
                raise InputError(
                    f"{self._name} cannot transform {spelled(source)}, of shape "
                    f"{list(value.shape)}: {one_line(error)}"
                ) from error
            batch.set(target, result)

    def _pairs(self, batch: EditableBatch) -> list[Pair]:
        """The keys to read and write in this batch. An absent one fails when it is read."""
        pairs = list(zip(self.in_keys, self.out_keys, strict=True))
        if batch.phase != "batch":
            pairs = list(dict.fromkeys((without_next(a), without_next(b)) for a, b in pairs))
        if batch.phase == "reset":
            pairs = [pair for pair in pairs if pair[0] in batch or not self._follows_step(pair[0])]
        if not (self._uses_defaults and pairs):
            return pairs
        found = _wherever_present(batch, pairs)
        if not found and self.fallback_key:
            (source, target), fallback = pairs[0], (self.fallback_key,)
            found = _wherever_present(batch, [(fallback, fallback if target == source else target)])
        return found or pairs

    def _leaf_pairs(self, batch: EditableBatch) -> list[Pair]:
        return _expanded(batch, self._pairs(batch))

    def _inverse_pairs(self, batch: EditableBatch) -> list[Pair]:
        pairs = zip(self.out_keys_inv, self.in_keys_inv, strict=True)
        return [(source, target) for source, target in pairs if source in batch]

    def _follows_step(self, key: Key) -> bool:
        """Whether a reset may lack this key."""
        return is_outcome(key)


def _wherever_present(batch: EditableBatch, pairs: list[Pair]) -> list[Pair]:
    return [
        (level + source, level + without_next(target) if level else target)
        for source, target in pairs
        for level in ((), NEXT)
        if level + source in batch
    ]


def _expanded(batch: EditableBatch, pairs: list[Pair]) -> list[Pair]:
    return [
        (leaf, target + leaf[len(source) :])
        for source, target in pairs
        for leaf in batch.numeric_keys(source) or [source]
    ]

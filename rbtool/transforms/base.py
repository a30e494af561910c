"""The base class of transforms: which keys a transform works on, and how it is called.

A buffer calls a transform on each sample, and its `inv` on each write. A collector calls
`on_reset` and `on_step`. In a built-in transform, those end in `_transform` or `_invert`, which
change an `EditableBatch`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeAlias

from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.steps import Key, to_key, without_next
from rbtool.errors import InputError
from rbtool.transforms.batch import NEXT, EditableBatch, Phase, spelled

NestedKey: TypeAlias = str | Sequence[str]
Keys: TypeAlias = str | Sequence[NestedKey]
Pair: TypeAlias = tuple[Key, Key]
"""The key to read and the key to write."""

END_FLAG_NAMES = ("terminated", "truncated", "done")
LEARNING = ContextVar("learning", default=True)
"""False while rows are only being looked at, which must not change a transform's state."""


class Transform:
    """Maps each of `in_keys` to its `out_keys` entry, and leaves its input as it was.

    A subclass defines `_apply_transform`, from one tensor to another, and for an inverse
    `_inv_apply_transform`, which maps `out_keys_inv` back to `in_keys_inv`. One that needs the
    whole batch overrides `__call__` instead. A key that holds further keys stands for them all.
    """

    default_keys: ClassVar[tuple[str, ...]] = ()
    """The keys to read if `in_keys` is None, at the root and under "next" wherever present."""
    fallback_key: ClassVar[str | None] = None
    """The key to read in data that lacks the one default key."""

    def __init__(
        self,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
    ) -> None:
        self._uses_defaults = in_keys is None
        self.in_keys = _parse_keys("in_keys", self.default_keys if in_keys is None else in_keys)
        self.out_keys = _parse_out_keys("out_keys", out_keys, self.in_keys)
        self.in_keys_inv = _parse_keys("in_keys_inv", () if in_keys_inv is None else in_keys_inv)
        self.out_keys_inv = _parse_out_keys("out_keys_inv", out_keys_inv, self.in_keys_inv)

    def __call__(self, data: Any) -> Any:
        """Return the transformed batch, which is of the same kind as `data`."""
        return self._run(data, "batch")

    @property
    def has_inverse(self) -> bool:
        """Whether `inv` does anything. Callers skip it otherwise."""
        return bool(self.in_keys_inv) or type(self).inv is not Transform.inv

    def inv(self, data: Any) -> Any:
        """Transform rows that are being written, or actions before a step. Skip absent keys."""
        if not self.has_inverse:
            return data
        batch = EditableBatch(data, self._name)
        self._invert(batch)
        return batch.data

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        """Transform the first observations of the environments that were just reset."""
        return self(root) if self._overrides_call else self._run(root, "reset")

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        """Transform the outcome of a step. `root` has been through every transform already.

        State that lasts for an episode goes in the data, under a key that starts with "_".
        """
        return self(next) if self._overrides_call else self._run(next, "step")

    def state_dict(self) -> dict[str, Any]:
        """Return a flat copy of what the transform has learned from data."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            raise InputError(
                f"{self._name} keeps no state, but was given {', '.join(state_dict)}. "
                "Use the transforms that the state was saved from."
            )

    def forget(self) -> None:
        """Drop what the transform goes on learning from data, because its buffer was emptied."""

    def __repr__(self) -> str:
        keys = ", ".join(map(spelled, self.in_keys))
        return f"{self._name}(in_keys=[{keys}])" if keys else f"{self._name}()"

    # What subclasses override

    def _apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self._name} must define _apply_transform or __call__.")

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self._name} must define _inv_apply_transform.")

    def _transform(self, batch: EditableBatch) -> None:
        batch.apply(self._apply_transform, self._leaf_pairs(batch))

    def _invert(self, batch: EditableBatch) -> None:
        batch.apply(self._inv_apply_transform, _expanded(batch, self._inverse_pairs(batch)))

    def _comes_with_a_step(self, key: Key) -> bool:
        """Return whether a reset may lack this key, as it lacks the reward and the end flags."""
        return key[-1] in END_FLAG_NAMES or any("reward" in part for part in key)

    # Which keys of a batch are read and written

    def _pairs(self, batch: EditableBatch) -> list[Pair]:
        """Return the keys to read and write in this batch. An absent one fails when it is read."""
        if batch.phase == "batch":
            pairs = list(zip(self.in_keys, self.out_keys, strict=True))
        else:
            pairs = self._collector_pairs()
        if batch.phase == "reset":
            pairs = [
                (source, target)
                for source, target in pairs
                if source in batch or not self._comes_with_a_step(source)
            ]
        if not (self._uses_defaults and pairs):
            return pairs
        found = _wherever_present(batch, pairs)
        if not found and self.fallback_key:
            (source, target), fallback = pairs[0], (self.fallback_key,)
            found = _wherever_present(batch, [(fallback, fallback if target == source else target)])
        return found or pairs

    def _collector_pairs(self) -> list[Pair]:
        """Return the pairs for a reset or a step, in which `k` and `("next", k)` are one key."""
        pairs = zip(map(without_next, self.in_keys), map(without_next, self.out_keys), strict=True)
        return list(dict.fromkeys(pairs))

    def _leaf_pairs(self, batch: EditableBatch) -> list[Pair]:
        return _expanded(batch, self._pairs(batch))

    def _inverse_pairs(self, batch: EditableBatch) -> list[Pair]:
        pairs = zip(self.out_keys_inv, self.in_keys_inv, strict=True)
        return [(source, target) for source, target in pairs if source in batch]

    def _run(self, data: Any, phase: Phase) -> Any:
        batch = EditableBatch(data, self._name, phase)
        self._transform(batch)
        return batch.data

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _overrides_call(self) -> bool:
        return type(self).__call__ is not Transform.__call__


@contextmanager
def without_learning() -> Iterator[None]:
    """Keep transforms from learning from the rows that pass through them inside the block."""
    token = LEARNING.set(False)
    try:
        yield
    finally:
        LEARNING.reset(token)


def _parse_keys(name: str, keys: object) -> list[Key]:
    if isinstance(keys, str):
        return [to_key(name, keys)]
    if not isinstance(keys, Sequence):
        raise InputError(f"{name} must be a key or a list of keys, not {keys!r}.")
    return [to_key(name, key) for key in keys]


def _parse_out_keys(name: str, keys: object, in_keys: list[Key]) -> list[Key]:
    """Return one key to write for each of `in_keys`, which by default are written over."""
    out_keys = list(in_keys) if keys is None else _parse_keys(name, keys)
    if len(out_keys) != len(in_keys):
        raise InputError(
            f"{name} must have one key for each of the {len(in_keys)} in "
            f"{name.replace('out', 'in')}, not {len(out_keys)}. "
            "Put a nested key in a list of its own: [['next', 'reward']]."
        )
    return out_keys


def _wherever_present(batch: EditableBatch, pairs: list[Pair]) -> list[Pair]:
    """Return each pair for the root and for "next", where the batch has its key there."""
    found = []
    for source, target in pairs:
        if source in batch:
            found.append((source, target))
        if NEXT + source in batch:
            found.append((NEXT + source, NEXT + without_next(target)))
    return found


def _expanded(batch: EditableBatch, pairs: list[Pair]) -> list[Pair]:
    """Replace each key that holds further keys with the numeric leaves below it."""
    return [
        (leaf, target + leaf[len(source) :])
        for source, target in pairs
        for leaf in batch.numeric_keys(source) or [source]
    ]

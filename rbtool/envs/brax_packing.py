"""A Brax state as one row of numbers for each dtype.

A state has dozens of arrays, and each costs a call to JAX or to DLPack more than its values do.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from rbtool.data.steps import Key, dotted
from rbtool.errors import InputError

Packed: TypeAlias = dict[str, Any]
"""By the name of the dtype."""


@dataclass(frozen=True)
class Slot:
    """Where one array of a state lies in its row."""

    key: Key
    shape: tuple[int, ...]
    columns: slice


class Packing:
    """`pack` and `unpack` take one state, under `jax.vmap`. `slots` says what each row holds."""

    def __init__(self, like: Any) -> None:
        paths, self._structure = jax.tree_util.tree_flatten_with_path(like)
        self.slots: dict[str, list[Slot]] = {}
        self._leaves: list[tuple[Any, str, Slot]] = []
        for path, leaf in paths:
            plain = jax.eval_shape(_plain, leaf)
            dtype, size = plain.dtype.name, math.prod(plain.shape)
            start = self.slots[dtype][-1].columns.stop if dtype in self.slots else 0
            slot = Slot(tuple(map(_name, path)), plain.shape, slice(start, start + size))
            self._leaves.append((leaf, dtype, slot))
            if size:
                self.slots.setdefault(dtype, []).append(slot)

    def pack(self, state: Any) -> Packed:
        rows: dict[str, list[Any]] = {dtype: [] for dtype in self.slots}
        values = self._structure.flatten_up_to(state)
        for value, (_, dtype, slot) in zip(values, self._leaves, strict=True):
            value = _plain(jnp.asarray(value))
            if is_float(value.dtype) and not is_float(dtype):
                raise InputError(
                    f"The Brax state's '{dotted(slot.key)}' is {dtype} after a reset, and "
                    f"{value.dtype} after a step. Give it one dtype."
                )
            if value.size:
                rows[dtype].append(value.astype(dtype).ravel())
        return {dtype: jnp.concatenate(parts) for dtype, parts in rows.items()}

    def unpack(self, packed: Packed) -> Any:
        values = []
        for leaf, dtype, slot in self._leaves:
            if not math.prod(slot.shape):
                values.append(jnp.zeros(leaf.shape, leaf.dtype))
                continue
            value = packed[dtype][slot.columns].reshape(slot.shape)
            if _is_key(leaf):
                values.append(jax.random.wrap_key_data(value.astype(jnp.uint32)))
            else:
                values.append(value.astype(leaf.dtype))
        return self._structure.unflatten(values)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(dtype), jnp.floating))


def _plain(value: Any) -> Any:
    """Torch has no random keys, and few operations on the uint32 that they are made of."""
    value = jax.random.key_data(value) if _is_key(value) else value
    return value.astype(jnp.int32) if value.dtype == jnp.uint32 else value


def _is_key(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def _name(entry: Any) -> str:
    return str(next(getattr(entry, one) for one in ("name", "key", "idx") if hasattr(entry, one)))

"""Transforms that rename, join, reshape, cast, check or pin a batch's entries."""

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Key, to_key, without_next
from rbtool.errors import InputError, one_line
from rbtool.options import Whole, checked
from rbtool.transforms.base import Keys, NestedKey, Pair, Transform
from rbtool.transforms.batch import NEXT, EditableBatch, spelled


class RenameTransform(Transform):
    """Moves entries of any type to other keys. With `create_copy`, the old keys stay too."""

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.create_copy = create_copy

    def _transform(self, batch: EditableBatch) -> None:
        self._rename(batch, self._pairs(batch))

    def _invert(self, batch: EditableBatch) -> None:
        self._rename(batch, self._inverse_pairs(batch))

    def _rename(self, batch: EditableBatch, pairs: list[Pair]) -> None:
        moved = {target: batch.get(source) for source, target in pairs}
        if not self.create_copy:
            for source, _ in pairs:
                batch.remove(source)
        for target, value in moved.items():
            batch.set(target, value)


class CatTensors(Transform):
    """Concatenates entries into one: by default, every vector under "observation".

    `sort` orders them by name. `unsqueeze_if_oor` adds `dim` to an entry that lacks it.
    """

    default_keys = ("observation",)

    @checked
    def __init__(
        self,
        in_keys: Keys | None = None,
        out_key: NestedKey = "observation_vector",
        dim: Whole = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        super().__init__(in_keys)
        if not self.in_keys:
            raise InputError("in_keys must name at least one entry to concatenate.")
        self.out_key = to_key("out_key", out_key)
        self.dim, self.del_keys = dim, del_keys
        self.unsqueeze_if_oor, self.sort = unsqueeze_if_oor, sort

    def _transform(self, batch: EditableBatch) -> None:
        target = self.out_key if batch.phase == "batch" else without_next(self.out_key)
        if self._uses_defaults:
            for source, _ in self._pairs(batch):
                own_target = NEXT + without_next(target) if source[:1] == NEXT else target
                self._join(batch, self._vectors(batch, source), own_target)
            return
        sources = [source for source, _ in self._leaf_pairs(batch)]
        # A result that holds a reward exists only after a step, like the reward.
        if batch.phase != "reset" or all(without_next(key) in batch for key in self.in_keys):
            self._join(batch, sources, target)

    def _vectors(self, batch: EditableBatch, key: Key) -> list[Key]:
        """Return the keys under `key` that hold a vector for each row, or what will become one."""
        ranks = (batch.ndim, batch.ndim + 1) if self.unsqueeze_if_oor else (batch.ndim + 1,)
        found = [leaf for leaf in batch.numeric_keys(key) if batch.tensor(leaf).ndim in ranks]
        if not found:
            raise InputError(f"CatTensors found no vectors under {spelled(key)}. Set in_keys.")
        return found

    def _join(self, batch: EditableBatch, sources: list[Key], target: Key) -> None:
        sources = sorted(sources) if self.sort else sources
        values = [batch.tensor(source) for source in sources]
        dim = batch.dim(self.dim)
        if self.unsqueeze_if_oor:
            values = [_with_dim(value, dim, batch.ndim) for value in values]
        try:
            joined = torch.cat(values, dim)
        except (IndexError, RuntimeError) as error:
            shapes = (f"{spelled(k)} {list(v.shape)}" for k, v in zip(sources, values, strict=True))
            raise InputError(
                f"CatTensors cannot join {', '.join(shapes)} along dim {dim}: {one_line(error)}"
            ) from error
        if self.del_keys:
            for source in sources:
                batch.remove(source)
        batch.set(target, joined)


class FlattenObservation(Transform):
    """Merges the dimensions from `first_dim` to `last_dim`, both included."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    @checked
    def __init__(
        self,
        first_dim: Whole,
        last_dim: Whole,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        allow_positive_dim: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if not allow_positive_dim:
            _require_negative("first_dim", first_dim)
            _require_negative("last_dim", last_dim)
        if first_dim > last_dim and (first_dim < 0) == (last_dim < 0):
            raise InputError(f"first_dim ({first_dim}) must not come after last_dim ({last_dim}).")
        self.first_dim, self.last_dim = first_dim, last_dim

    def _transform(self, batch: EditableBatch) -> None:
        first, last = batch.dim(self.first_dim), batch.dim(self.last_dim)
        batch.apply(lambda value: value.flatten(first, last), self._leaf_pairs(batch))


class UnsqueezeTransform(Transform):
    """Adds a dimension of size 1 at `dim`. The inverse drops it."""

    @checked
    def __init__(
        self,
        dim: Whole,
        *,
        allow_positive_dim: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if not allow_positive_dim:
            _require_negative("dim", dim)
        if not (self.in_keys or self.in_keys_inv):
            raise InputError(f"{self._name} has no default keys. Set in_keys or in_keys_inv.")
        self.dim = dim

    def _transform(self, batch: EditableBatch) -> None:
        dim = batch.dim(self.dim)
        batch.apply(lambda value: self._reshape(value, dim), self._leaf_pairs(batch))

    def _reshape(self, value: Tensor, dim: int) -> Tensor:
        return value.unsqueeze(dim)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return value.squeeze(self.dim)


class SqueezeTransform(UnsqueezeTransform):
    """Drops `dim` where its size is 1. The inverse adds it."""

    def _reshape(self, value: Tensor, dim: int) -> Tensor:
        return value.squeeze(dim)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return value.unsqueeze(self.dim)


class DoubleToFloat(Transform):
    """Casts `in_keys`, by default every float64 entry, to float32, and `in_keys_inv` back."""

    def _pairs(self, batch: EditableBatch) -> list[Pair]:
        if not self._uses_defaults:
            return super()._pairs(batch)
        return [(key, key) for key, value in batch.leaves() if _is_double(value)]

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.float()

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return value.double()


class FiniteTensorDictCheck(Transform):
    """Raises an InputError for a batch that holds a NaN or an infinity."""

    def __init__(self) -> None:
        super().__init__()

    def _transform(self, batch: EditableBatch) -> None:
        for key in batch.numeric_keys():
            finite = batch.tensor(key).isfinite()
            if not finite.all():
                first = (~finite).nonzero()[0].tolist()
                raise InputError(
                    f"{spelled(key)} is not finite: it holds {batch.tensor(key)[*first].item()} "
                    f"at index {first}."
                )


class PinMemoryTransform(Transform):
    """Copies CPU tensors to page-locked memory, from which they reach an accelerator sooner."""

    def __init__(self) -> None:
        if not torch.accelerator.is_available():
            raise InputError(
                "PinMemoryTransform needs an accelerator, and torch finds none. Remove it."
            )
        super().__init__()

    def _transform(self, batch: EditableBatch) -> None:
        for key, value in list(batch.leaves()):
            if isinstance(value, Tensor) and value.is_cpu:
                batch.set(key, value.contiguous().pin_memory())


def _require_negative(name: str, dim: int) -> None:
    if dim >= 0:
        raise InputError(
            f"{name} must be negative, so that it suits any batch shape, not {dim}. "
            "Or set allow_positive_dim."
        )


def _with_dim(value: Tensor, dim: int, batch_dims: int) -> Tensor:
    """Return the value with a further dimension of size 1, if it lacks `dim`."""
    if dim >= 0:
        return value if dim < value.ndim else value.unsqueeze(-1)
    return value if value.ndim + dim >= batch_dims else value.unsqueeze(min(batch_dims, value.ndim))


def _is_double(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == torch.float64
    return isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64

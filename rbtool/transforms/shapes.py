"""Transforms that add, drop or merge dimensions."""

from torch import Tensor

from rbtool.errors import InputError
from rbtool.transforms.arguments import require_dim
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import Keys

_ADVICE = " Or set allow_positive_dim."


class FlattenObservation(Transform):
    """Merges the dimensions from `first_dim` to `last_dim`, both included."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(
        self,
        first_dim: int,
        last_dim: int,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        allow_positive_dim: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        require_dim("first_dim", first_dim, allow_positive_dim, _ADVICE)
        require_dim("last_dim", last_dim, allow_positive_dim, _ADVICE)
        if first_dim > last_dim and (first_dim < 0) == (last_dim < 0):
            raise InputError(f"first_dim ({first_dim}) must not come after last_dim ({last_dim}).")
        self.first_dim, self.last_dim = first_dim, last_dim

    def _transform(self, batch: Batch) -> None:
        first, last = batch.dim(self.first_dim), batch.dim(self.last_dim)
        self._map(batch, self._leaf_pairs(batch), lambda value: value.flatten(first, last))


class UnsqueezeTransform(Transform):
    """Adds a dimension of size 1 at `dim`. The inverse drops it."""

    def __init__(
        self,
        dim: int,
        *,
        allow_positive_dim: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        require_dim("dim", dim, allow_positive_dim, _ADVICE)
        if not (self.in_keys or self.in_keys_inv):
            raise InputError(f"{self._name} has no default keys. Set in_keys or in_keys_inv.")
        self.dim = dim

    def _transform(self, batch: Batch) -> None:
        dim = batch.dim(self.dim)
        self._map(batch, self._leaf_pairs(batch), lambda value: self._reshape(value, dim))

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

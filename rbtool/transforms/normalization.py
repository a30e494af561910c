"""Standardising values by fixed statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rbtool.data.steps import Key, to_key
from rbtool.errors import InputError, require_positive
from rbtool.transforms.arguments import Numbers, as_scale, like, number_tensor
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import Keys, NestedKey, spelled, without_next


class ObservationNorm(Transform):
    """`value * scale + loc`, or with `standard_normal`, `(value - loc) / scale`.

    Give `loc` and `scale`, or call `init_stats`. `eps` is the smallest scale.
    """

    default_keys = ("observation",)

    def __init__(
        self,
        loc: Numbers | None = None,
        scale: Numbers | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
        standard_normal: bool = False,
        eps: float | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if (loc is None) != (scale is None):
            raise InputError("Give both loc and scale, or neither and call init_stats(data).")
        self.standard_normal, self.eps = standard_normal, 1e-6 if eps is None else eps
        require_positive("eps", self.eps)
        self.loc = None if loc is None else number_tensor("loc", loc)
        self.scale = None if scale is None else as_scale(scale, self.eps)

    @property
    def initialized(self) -> bool:
        return self.loc is not None

    def init_stats(
        self,
        data: Any,
        reduce_dim: int | Sequence[int] | None = None,
        *,
        key: NestedKey | None = None,
        keep_dims: Sequence[int] = (),
    ) -> None:
        """Set `loc` and `scale` so that `data[key]` comes out with mean 0 and deviation 1.

        `reduce_dim` defaults to the batch's dimensions, less any padding. Those of them in
        `keep_dims` stay with size 1, as statistics for each channel of an image need.
        """
        batch = Batch(data, self._name)
        source = self._only_key(batch) if key is None else to_key("key", key)
        values, real = batch.tensor(source).detach().double(), batch.real_rows()
        if reduce_dim is None and real is not None and not keep_dims:
            values, reduce_dim = values[real], 0
        if reduce_dim is None:
            reduce_dim = range(batch.ndim)
        dims = _dims("reduce_dim", reduce_dim, values)
        kept = _dims("keep_dims", keep_dims, values)
        if not set(kept) <= set(dims):
            raise InputError(f"keep_dims must be among reduce_dim {dims}, not {keep_dims!r}.")
        if torch.Size(values.shape[dim] for dim in dims).numel() < 2 or not values.isfinite().all():
            raise InputError(f"init_stats needs two or more rows of {spelled(source)}, all finite.")
        dropped = [dim for dim in dims if dim not in kept]
        std, mean = (one.squeeze(dropped) for one in torch.std_mean(values, dims, keepdim=True))
        std = std.clamp_min(self.eps)
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)

    def state_dict(self) -> dict[str, Any]:
        if self.loc is None or self.scale is None:
            return {}
        return {"loc": self.loc.clone(), "scale": self.scale.clone()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if set(state_dict) == {"loc", "scale"}:
            self.loc, self.scale = (
                number_tensor(name, state_dict[name]) for name in ("loc", "scale")
            )
        elif state_dict:
            raise InputError(
                f"ObservationNorm's state is loc and scale, not {', '.join(state_dict)}."
            )

    def _only_key(self, batch: Batch) -> Key:
        sources = [source for source, _ in self._leaf_pairs(batch)]
        if len(set(map(without_next, sources))) != 1:
            found = ", ".join(map(spelled, sources)) or "the data's keys"
            raise InputError(f"init_stats measures one entry. Set key to one of {found}.")
        return sources[0]

    def _apply_transform(self, value: Tensor) -> Tensor:
        return self._affine(value, divide=self.standard_normal)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        return self._affine(value, divide=not self.standard_normal)

    def _affine(self, value: Tensor, divide: bool) -> Tensor:
        if self.loc is None or self.scale is None:
            raise InputError("it has no statistics. Give loc and scale, or call init_stats(data).")
        loc, scale = like(self.loc, value), like(self.scale, value)
        return (value - loc) / scale if divide else value * scale + loc


def _dims(name: str, dims: int | Sequence[int], values: Tensor) -> list[int]:
    dims = dims if isinstance(dims, Sequence) else [dims]
    if not all(isinstance(dim, int) and -values.ndim <= dim < values.ndim for dim in dims):
        raise InputError(f"{name} must be dimensions of {list(values.shape)}, not {dims!r}.")
    return sorted({dim % values.ndim for dim in dims})

"""Standardising values by fixed statistics."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rbtool.data.locks import give_lock
from rbtool.data.steps import Key, dotted, to_key
from rbtool.errors import InputError, require_count, require_number, require_positive
from rbtool.transforms.arguments import Numbers, as_scale, like, number_tensor
from rbtool.transforms.base import LEARNING, Transform
from rbtool.transforms.batch import EditableBatch, Keys, NestedKey, Pair, spelled, without_next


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
        batch = EditableBatch(data, self._name)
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

    def _only_key(self, batch: EditableBatch) -> Key:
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


class Moments(NamedTuple):
    """In float64. The variance is kept itself, since sums of squares cancel for large values."""

    weight: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        variance, mean = torch.var_mean(rows.detach().double(), dim=0, correction=0)
        return cls(mean.new_tensor(len(rows)), mean, variance)

    def followed_by(self, new: "Moments", decay: float) -> "Moments":
        old_weight, old_mean, old_variance = (part.to(new.mean.device) for part in self)
        weight = old_weight * decay + new.weight
        share, shift = new.weight / weight, new.mean - old_mean
        variance = torch.lerp(old_variance, new.variance, share) + share * (1 - share) * shift**2
        return Moments(weight, old_mean + share * shift, variance)


class VecNorm(Transform):
    """Standardises by a running mean and variance, which each call updates until `freeze`.

    Earlier rows lose weight by `decay` at each call, and `eps` is the smallest variance. A key and
    its successor under "next" share statistics. `shapes` gives those a shape for each of `in_keys`,
    to pool further dimensions than the batch's.
    """

    default_keys = ("observation", "reward")
    _lock: Any

    def __init__(
        self,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        *,
        decay: float = 0.9999,
        eps: float = 1e-4,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        require_number("decay", decay, 0, 1)
        require_positive("eps", eps)
        self.decay, self.eps, self.frozen = decay, eps, False
        self._shapes = {} if shapes is None else _shapes_by_key(shapes, self.in_keys)
        self._moments: dict[str, Moments] = {}
        give_lock(self, "_lock")

    def freeze(self) -> Self:
        """Stop updating the statistics, as for evaluation."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        self.frozen = False
        return self

    def forget(self) -> None:
        with self._lock:
            if not self.frozen:
                self._moments = {}

    def state_dict(self) -> dict[str, Any]:
        # Loading never unfreezes: one that was frozen for evaluation must stay so.
        frozen: dict[str, Any] = {"frozen": True} if self.frozen else {}
        with self._lock:
            return frozen | {
                f"{name}.{field}": part.clone()
                for name, moments in self._moments.items()
                for field, part in moments._asdict().items()
            }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state_dict = dict(state_dict)
        frozen = bool(state_dict.pop("frozen", self.frozen))
        names = dict.fromkeys(name.rpartition(".")[0] for name in state_dict)
        fields = {name: [f"{name}.{field}" for field in Moments._fields] for name in names}
        if set(state_dict) != {field for own in fields.values() for field in own}:
            raise InputError(
                "VecNorm's state is a weight, a mean and a variance for each key, "
                f"not {', '.join(state_dict)}."
            )
        loaded = {
            name: Moments(*(number_tensor(field, state_dict[field]) for field in own))
            for name, own in fields.items()
        }
        with self._lock:
            self._moments, self.frozen = loaded, frozen

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {**vars(self), "_moments": dict(self._moments), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        give_lock(self, "_lock")

    def _transform(self, batch: EditableBatch) -> None:
        sharing: dict[Key, list[Pair]] = {}
        for pair in self._leaf_pairs(batch):
            sharing.setdefault(without_next(pair[0]), []).append(pair)
        for key, pairs in sharing.items():
            moments = self._observe(key, batch.tensor(pairs[0][0]), batch)
            self._map(batch, pairs, partial(self._standardize, moments))

    def _observe(self, key: Key, value: Tensor, batch: EditableBatch) -> Moments | None:
        name = dotted(key)
        with self._lock:
            moments = self._moments.get(name)
            shape = self._shapes.get(key, value.shape[batch.ndim :])
            shape = shape if moments is None else moments.mean.shape
            if value.shape[max(value.ndim - len(shape), 0) :] != shape:
                raise InputError(
                    f"VecNorm's statistics of {spelled(key)} have the shape {list(shape)}, "
                    f"which does not fit data of shape {list(value.shape)}."
                )
            if (
                not self.frozen
                and LEARNING.get()
                and len(rows := _usable_rows(value, shape, batch))
            ):
                new = Moments.of(rows)
                moments = new if moments is None else moments.followed_by(new, self.decay)
                self._moments[name] = moments
            return moments

    def _standardize(self, moments: Moments | None, value: Tensor) -> Tensor:
        if moments is None:
            if self.frozen:
                raise InputError("it is frozen without statistics. Load some, or unfreeze it.")
            return like(value, value)
        std = moments.variance.clamp_min(self.eps).sqrt().to(value.device)
        return like((value.double() - moments.mean.to(value.device)) / std, value)


def _usable_rows(value: Tensor, shape: torch.Size, batch: EditableBatch) -> Tensor:
    """Padding would bias the statistics, and one NaN would spoil them for good."""
    real = batch.real_rows()
    if real is not None and value.ndim - len(shape) >= real.ndim:
        value = value[real]
    rows = value.reshape(-1, *shape)
    finite = rows.isfinite().reshape(len(rows), shape.numel()).all(1)
    return rows if finite.all() else rows[finite]


def _shapes_by_key(shapes: Sequence[Sequence[int]], keys: list[Key]) -> dict[Key, torch.Size]:
    is_list = isinstance(shapes, Sequence) and all(isinstance(one, Sequence) for one in shapes)
    if not is_list or len(shapes) != len(keys):
        raise InputError(f"shapes must hold one shape for each of in_keys, not {shapes!r}.")
    for size in (size for shape in shapes for size in shape):
        require_count("Each size in shapes", size)
    return {without_next(key): torch.Size(shape) for key, shape in zip(keys, shapes, strict=True)}

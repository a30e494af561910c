"""Standardising values: `ObservationNorm` by fixed statistics, and `VecNorm` by running ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import torch
from pydantic import SkipValidation
from torch import Tensor

from rbtool.data.locks import give_lock
from rbtool.data.steps import Key, dotted, to_key, without_next
from rbtool.errors import InputError
from rbtool.options import Count, Fraction, Positive, Wanted, check, checked
from rbtool.transforms.base import LEARNING, Keys, NestedKey, Pair, Transform
from rbtool.transforms.batch import EditableBatch, spelled


def _all_numbers(condition: Callable[[Tensor], Tensor]) -> Callable[[Any], bool]:
    """Return a test of whether an argument holds only numbers that meet the condition."""

    def holds(value: Any) -> bool:
        try:
            return bool(condition(as_float64(value)).all())
        except (TypeError, ValueError, RuntimeError):
            return False

    return holds


Numbers: TypeAlias = SkipValidation[float | Sequence[Any] | Tensor]
FiniteNumbers: TypeAlias = Annotated[
    Numbers, Wanted("a finite number or an array of them", _all_numbers(torch.isfinite))
]
Scales: TypeAlias = Annotated[
    FiniteNumbers,
    Wanted("a finite number of at least 0, or an array of them", _all_numbers(lambda x: x >= 0)),
]
Bounds: TypeAlias = Annotated[
    Numbers, Wanted("a number or an array of them", _all_numbers(lambda x: ~x.isnan()))
]


class ObservationNorm(Transform):
    """Computes `value * scale + loc`, or with `standard_normal`, `(value - loc) / scale`.

    Give `loc` and `scale`, or call `init_stats`. `eps` is the smallest scale.
    """

    default_keys = ("observation",)

    @checked
    def __init__(
        self,
        loc: FiniteNumbers | None = None,
        scale: Scales | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        in_keys_inv: Keys | None = None,
        out_keys_inv: Keys | None = None,
        standard_normal: bool = False,
        eps: Positive | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if (loc is None) != (scale is None):
            raise InputError("Give both loc and scale, or neither and call init_stats(data).")
        self.standard_normal, self.eps = standard_normal, 1e-6 if eps is None else eps
        self.loc = None if loc is None else as_float64(loc)
        self.scale = None if scale is None else as_float64(scale).clamp_min(self.eps)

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
        row_count = torch.Size(values.shape[dim] for dim in dims).numel()
        if row_count < 2 or not values.isfinite().all():
            raise InputError(f"init_stats needs two or more rows of {spelled(source)}, all finite.")
        dropped = [dim for dim in dims if dim not in kept]
        std, mean = torch.std_mean(values, dims, keepdim=True)
        std, mean = std.squeeze(dropped).clamp_min(self.eps), mean.squeeze(dropped)
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)

    def state_dict(self) -> dict[str, Any]:
        if self.loc is None or self.scale is None:
            return {}
        return {"loc": self.loc.clone(), "scale": self.scale.clone()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if set(state_dict) == {"loc", "scale"}:
            self.loc, self.scale = _saved(state_dict, "loc"), _saved(state_dict, "scale")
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
        return affine(value, self.loc, self.scale, divide=divide)


class Moments(NamedTuple):
    """A weighted mean and variance in float64. Sums of squares would cancel for large values."""

    weight: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        variance, mean = torch.var_mean(rows.detach().double(), dim=0, correction=0)
        return cls(mean.new_tensor(len(rows)), mean, variance)

    def followed_by(self, new: "Moments", decay: float) -> "Moments":
        """Return the moments of both sets of rows, with these ones' weight times `decay`."""
        old_weight, old_mean, old_variance = (part.to(new.mean.device) for part in self)
        weight = old_weight * decay + new.weight
        share, shift = new.weight / weight, new.mean - old_mean
        variance = torch.lerp(old_variance, new.variance, share) + share * (1 - share) * shift**2
        return Moments(weight, old_mean + share * shift, variance)


class VecNorm(Transform):
    """Standardises by a running mean and variance, which each call updates until `freeze`.

    A key and its successor under "next" share their statistics.

    Args:
        decay: The factor by which earlier rows lose weight at each call.
        eps: The smallest variance.
        shapes: The shape of the statistics of each of `in_keys`. By default only the batch
            dimensions are pooled.
    """

    default_keys = ("observation", "reward")
    _lock: Any

    @checked
    def __init__(
        self,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        *,
        decay: Fraction = 0.9999,
        eps: Positive = 1e-4,
        shapes: Sequence[Sequence[Count]] | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.decay, self.eps, self.frozen = decay, eps, False
        self._shapes: dict[Key, torch.Size] = {}
        if shapes is not None:
            if len(shapes) != len(self.in_keys):
                raise InputError(f"shapes must hold one shape for each of in_keys, not {shapes!r}.")
            for key, shape in zip(self.in_keys, shapes, strict=True):
                self._shapes[without_next(key)] = torch.Size(shape)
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
            name: Moments(*(_saved(state_dict, field) for field in own))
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
            batch.apply(partial(self._standardize, moments), pairs)

    def _observe(self, key: Key, value: Tensor, batch: EditableBatch) -> Moments | None:
        """Update a key's statistics with this value if they may change, and return them."""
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
            if self.frozen or not LEARNING.get():
                return moments
            if len(rows := _usable_rows(value, shape, batch)):
                new = Moments.of(rows)
                moments = new if moments is None else moments.followed_by(new, self.decay)
                self._moments[name] = moments
            return moments

    def _standardize(self, moments: Moments | None, value: Tensor) -> Tensor:
        if moments is None:
            if self.frozen:
                raise InputError("it is frozen without statistics. Load some, or unfreeze it.")
            return cast_like(value, value)
        std = moments.variance.clamp_min(self.eps).sqrt().to(value.device)
        return cast_like((value.double() - moments.mean.to(value.device)) / std, value)


def affine(value: Tensor, loc: Tensor, scale: Tensor, *, divide: bool) -> Tensor:
    """Return `value * scale + loc`, or with `divide` its inverse, `(value - loc) / scale`."""
    loc, scale = cast_like(loc, value), cast_like(scale, value)
    return (value - loc) / scale if divide else value * scale + loc


def as_float64(numbers: Numbers) -> Tensor:
    """Return a float64 copy of an argument, which `cast_like` later suits to the data."""
    return torch.as_tensor(numbers, dtype=torch.float64).detach().clone()


def cast_like(numbers: Tensor, value: Tensor) -> Tensor:
    """Return `numbers` on the value's device, in its dtype or, for integers, the default one."""
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    return numbers.to(value.device, dtype)


def _saved(state_dict: Mapping[str, Any], name: str) -> Tensor:
    return as_float64(check(name, state_dict[name], FiniteNumbers))


def _dims(name: str, dims: int | Sequence[int], values: Tensor) -> list[int]:
    """Return the given dimensions of `values` as sorted, positive numbers."""
    dims = dims if isinstance(dims, Sequence) else [dims]
    if not all(isinstance(dim, int) and -values.ndim <= dim < values.ndim for dim in dims):
        raise InputError(f"{name} must be dimensions of {list(values.shape)}, not {dims!r}.")
    return sorted({dim % values.ndim for dim in dims})


def _usable_rows(value: Tensor, shape: torch.Size, batch: EditableBatch) -> Tensor:
    """Return the finite, real rows. Padding would bias the statistics, and NaN spoil them."""
    real = batch.real_rows()
    if real is not None and value.ndim - len(shape) >= real.ndim:
        value = value[real]
    rows = value.reshape(-1, *shape)
    finite = rows.isfinite().reshape(len(rows), shape.numel()).all(1)
    return rows if finite.all() else rows[finite]

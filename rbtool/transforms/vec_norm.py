"""Standardising values by running statistics."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rbtool.data.forks import give_lock
from rbtool.data.steps import Key, dotted
from rbtool.errors import InputError, require_count, require_number, require_positive
from rbtool.transforms.arguments import like, number_tensor
from rbtool.transforms.base import LEARNING, Transform
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import Keys, Pair, spelled, without_next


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

    def _transform(self, batch: Batch) -> None:
        sharing: dict[Key, list[Pair]] = {}
        for pair in self._leaf_pairs(batch):
            sharing.setdefault(without_next(pair[0]), []).append(pair)
        for key, pairs in sharing.items():
            moments = self._observe(key, batch.tensor(pairs[0][0]), batch)
            self._map(batch, pairs, partial(self._standardize, moments))

    def _observe(self, key: Key, value: Tensor, batch: Batch) -> Moments | None:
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


def _usable_rows(value: Tensor, shape: torch.Size, batch: Batch) -> Tensor:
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

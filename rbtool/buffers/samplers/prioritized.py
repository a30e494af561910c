"""Prioritized experience replay: the sampler, and then the forms that an update may take."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.buffers.rows import Reduction, Rows, reduce_rows
from rbtool.buffers.samplers.base import Mass, Sampler, flat_numbers
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.ring import as_slots
from rbtool.buffers.tensors import to_host
from rbtool.containers import child, find, is_tensor_collection
from rbtool.data.damage import MalformedError, SavedCountOrZero, expect
from rbtool.data.limits import capacity_for, grown
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError, SamplingError
from rbtool.options import Count, Finite, PositiveOrZero, check, checked

if TYPE_CHECKING:
    from rbtool.buffers.kernels import SumTree

_HIGHEST_WEIGHT = 1e290  # Any number of these still has a finite sum.


class _SavedPriorityState(TypedDict, total=False):
    samples: SavedCountOrZero
    highest: Finite
    alpha: Finite
    beta: Finite


class PrioritizedSampler(Sampler):
    """Draws row i in proportion to w_i = (priority_i + eps) ** alpha.

    A sample carries `priority_weight`, which is (min w / w_i) ** beta, and `write_id`. A new row
    starts at the priority under the buffer's `priority_key`, or else at the highest so far.

    Args:
        max_capacity: The size of the storage, where the buffer is given none. A storage with a
            larger `max_size` is refused.
        alpha: How much priorities matter. With 0, sampling is uniform.
        beta: How much the weights correct for that. With 1, they do so fully.
        eps: Added to each priority, so that every row can be drawn.
        beta_end: Where beta arrives, in a straight line, after `beta_steps` samples.
        reduction: Makes one priority of a row's several values, such as a trajectory's errors.
    """

    exclusive = True
    _derived = ("_tree",)
    _progress = ("_samples",)

    @checked
    def __init__(
        self,
        max_capacity: Count | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        eps: float = 1e-8,
        reduction: Reduction = "max",
        beta_end: float | None = None,
        beta_steps: int | None = None,
    ) -> None:
        if beta_end is not None or beta_steps is not None:
            beta_end = check("beta_end", beta_end, PositiveOrZero)
            beta_steps = check("beta_steps", beta_steps, Count)
        self.max_capacity, self.eps, self.reduction = max_capacity, eps, reduction
        self.beta_end, self.beta_steps = beta_end, beta_steps
        self._exponents_set: set[str] = set()
        self.alpha, self.beta = alpha, beta
        # Only exponents that are set later count as state, so that a load overrides no option.
        self._exponents_given = {"alpha": self._alpha, "beta": self._beta}
        self._exponents_set.clear()
        self.priority_key: Key = ("td_error",)
        self._key_is_taken = False
        self._keeps_priority: Array | None = None
        """For each row of the assignment under way, whether it keeps its learned priority."""
        self._samples = 0
        self.highest = 0.0
        """The highest priority so far, here or in any storage that is sampled with this one."""
        self._priorities: Array | None = None

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self._alpha = check("alpha", alpha, PositiveOrZero)
        self._exponents_set.add("alpha")
        self._tree: SumTree | None = None

    @property
    def eps(self) -> float:
        return self._eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self._eps, self._tree = check("eps", eps, PositiveOrZero), None

    @property
    def beta(self) -> float:
        """The exponent of the next sample's weights. Setting it restarts any annealing there."""
        if self.beta_end is None or self.beta_steps is None:
            return self._beta
        return self._beta + (self.beta_end - self._beta) * min(1, self._samples / self.beta_steps)

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta, self._samples = check("beta", beta, PositiveOrZero), 0
        self._exponents_set.add("beta")

    @property
    def priorities(self) -> Tensor:
        """A copy of each filled row's priority."""
        return torch.tensor(self._slot_priorities()[: len(self._registered_storage())])

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        slots, weights = self._draw(batch_size)
        return torch.from_numpy(slots), {
            "priority_weight": torch.from_numpy(weights),
            "write_id": torch.from_numpy(storage.ring.write_ids(slots)),
        }

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        tree = self._weights_tree()
        return Mass(tree.total, tree.lowest)

    def count_sample(self) -> None:
        """Anneal `beta` by one sample that was drawn elsewhere, by a remote buffer's shards."""
        self._samples += 1

    def update_priority(self, index: Any, priority: Any, write_id: Any = None) -> None:
        """Set the priorities of rows. With `write_id`, rows replaced since are left alone."""
        storage = self._registered_storage()
        index, values = to_host(index), to_host(priority)
        ids = None if write_id is None else to_host(write_id)
        if index.ndim == 1 and self._try_quick_update(storage, index, values, ids):
            return
        index, values, ids = flat_update(index, values, ids, self.reduction, self.needs_episodes)
        with storage.lock:
            if ids is not None:
                fresh = storage.ring.holds(index, ids)
            else:
                # The index -1 is a row that was not kept, or if all rows are kept, the last row.
                fresh = index != -1
                if not fresh.all() and _keeps_all(storage):
                    fresh[:] = True
            if not fresh.all():
                index, values = index[fresh], values[fresh]
            if len(index):
                slots = as_slots(index, storage.ring.length)
                self._set(slots, values, self.require_usable(values, "A priority"))

    # Following the storage

    def use_priority_key(self, key: Key) -> None:
        """Read new rows' priorities from this field. All buffers of one sampler must agree."""
        if self._key_is_taken and key != self.priority_key:
            raise InputError(
                f"This sampler already goes by the priority_key '{dotted(self.priority_key)}', "
                f"not '{dotted(key)}'. Pass the same key, or make a new sampler."
            )
        self.priority_key, self._key_is_taken = key, True

    def register_storage(self, storage: Storage) -> None:
        if self.max_capacity and self.max_capacity < (storage.max_size or 0):
            raise InputError(
                f"max_capacity is {self.max_capacity:,}, which is less than the storage holds. "
                "Leave it out."
            )
        if self._priorities is not None and self.storage is None:
            self._require_one_for_each_row(len(self._priorities), storage)
        super().register_storage(storage)

    def optional_fields(self) -> dict[Key, float]:
        return {self.priority_key: self.highest or 1.0}

    def check_write(self, rows: Rows) -> None:
        storage = self._registered_storage()
        self._slot_priorities()  # The rows that are there must have theirs before more come.
        self._keeps_priority = None
        if (values := storage.field_of(rows, self.priority_key)) is not None:
            new, _ = self.first_priorities(values, rows.count)
            if (slots := rows.assigned_to) is not None and slots.max() < len(storage):
                # A stored value that is assigned back is stale, and the learned priority is not.
                stored = storage.field(self.priority_key, slots)
                if stored is not None:
                    self._keeps_priority = new == reduce_rows(stored, self.reduction)

    def on_write(self, slots: Array, rows: Rows) -> None:
        storage = self._registered_storage()
        self._priorities = grown(self._slot_priorities(), len(storage), storage.max_size)
        if self._tree is not None and self._tree.capacity < len(storage):
            self._tree = None
        values = storage.field_of(rows, self.priority_key)
        priorities, highest = self.first_priorities(values, len(slots))
        if self._keeps_priority is not None:
            priorities = np.where(self._keeps_priority, self._priorities[slots], priorities)
        self._set(slots, priorities, highest)

    def on_reset(self) -> None:
        self._priorities, self._tree, self.highest, self._samples = None, None, 0.0, 0

    # State

    def options(self) -> dict[str, Any]:
        return super().options() | {"alpha": self._alpha, "beta": self._beta, "eps": self._eps}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {} if self.storage is None else {"rows.priority": self.priorities}
        state |= {name: getattr(self, f"_{name}") for name in sorted(self._exponents_set)}
        return super().state_dict() | state | {"highest": self.highest, "samples": self._samples}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        expect(state_dict, _SavedPriorityState, "sampler")
        if "rows.priority" in state_dict:
            saved = flat_numbers(state_dict["rows.priority"], "iuf", "priorities")
            priorities = saved.astype(np.float64)
            limit = self._priority_limit()
            if not (
                0 <= state_dict.get("highest", -1) <= limit
                and ((priorities >= 0) & (priorities <= limit)).all()
            ):
                raise MalformedError("a priority is missing, negative or not finite")
            if self.storage is not None:
                self._require_one_for_each_row(len(priorities), self.storage)
            self._priorities, self._tree = priorities, None
            self.highest = state_dict["highest"]
        if "samples" in state_dict:
            for name, given in self._exponents_given.items():
                setattr(self, name, state_dict.get(name, given))
            self._exponents_set = self._exponents_given.keys() & state_dict.keys()
            self._samples = state_dict["samples"]
        super().load_state_dict(state_dict)

    # Priorities and their weights

    def _try_quick_update(
        self, storage: Storage, slots: Array, values: Array, ids: Array | None
    ) -> bool:
        """Make the usual update, of one good value for each fresh row, or else return False."""
        one_each = values.shape in (slots.shape, (len(slots), 1))
        if not (one_each and slots.dtype == np.int64 and values.dtype.kind == "f"):
            return False
        if ids is not None and ids.shape != slots.shape:
            return False
        priorities = values.astype(np.float64).reshape(-1)
        with storage.lock:
            if self._tree is None:
                return False
            ring = storage.ring
            highest = self._tree.highest_if_valid(
                slots, ring.length, priorities, self._priority_limit()
            )
            if highest < 0 or (ids is not None and (ring.write_ids(slots) != ids).any()):
                return False
            self._set(slots, priorities, highest)
        return True

    def _priority_limit(self) -> float:
        return _HIGHEST_WEIGHT ** (1 / max(1.0, self._alpha))

    def _weights_tree(self) -> "SumTree":
        if self._tree is None:
            from rbtool.buffers.kernels import SumTree

            storage = self._registered_storage()
            filled = self._slot_priorities()[: len(storage)]
            weights = self._weights(np.arange(len(storage)), filled)
            self._tree = SumTree(weights, capacity_for(len(storage), storage.max_size))
        return self._tree

    def _draw(self, count: int) -> tuple[Array, Array]:
        """Return `count` slots and their importance weights."""
        tree = self._weights_tree()
        total = tree.total
        if not total > 0:
            raise SamplingError("Every row that could be drawn has weight 0. Raise eps above 0.")
        if total == np.inf:
            raise InputError("The weights (priority + eps) ** alpha overflow. Lower alpha or eps.")
        slots, ratios = tree.draw(self.rng.random(count))
        weights = (ratios**self.beta).astype(np.float32)
        self._samples += 1
        return slots, weights

    def _weights(self, slots: Array, priorities: Array) -> Array:
        return (priorities + self._eps) ** self._alpha

    def _set(self, slots: Array, priorities: Array, highest: float) -> None:
        self._slot_priorities()[slots] = priorities
        self.highest = max(self.highest, highest)
        if self._tree is not None:
            self._tree.set(slots, self._weights(slots, priorities))

    def _slot_priorities(self) -> Array:
        """Return the priorities by slot. Rows that came before this sampler get theirs now."""
        if self._priorities is None:
            storage = self._registered_storage()
            filled = np.arange(len(storage))
            if not len(filled):
                self._priorities = np.zeros(0)
            else:
                values = storage.field(self.priority_key, filled)
                self._priorities, self.highest = self.first_priorities(values, len(filled))
        return self._priorities

    def first_priorities(self, values: Array | None, count: int) -> tuple[Array, float]:
        """Return the priorities that new rows start at, given their field, and the highest."""
        default = self.highest or 1.0
        if values is None:
            return np.full(count, default), default
        priorities = reduce_rows(values, self.reduction, absent=default)
        return priorities, self.require_usable(priorities, f"'{dotted(self.priority_key)}'")

    def require_usable(self, priorities: Array, name: str) -> float:
        """Refuse priorities that are negative or not finite, and return the highest."""
        highest = float(np.maximum.reduce(priorities))
        limit = self._priority_limit()
        if not (np.minimum.reduce(priorities) >= 0 and highest <= limit):
            wrong = priorities[~((priorities >= 0) & (priorities <= limit))][0]
            raise InputError(
                f"{name} is {'NaN' if np.isnan(wrong) else wrong}, and priorities must be finite "
                "and not negative. Use the size of the error, and check the loss for divergence."
            )
        return highest

    def _require_one_for_each_row(self, count: int, storage: Storage) -> None:
        if count != len(storage):
            raise InputError(
                f"There are {count:,} saved priorities for {len(storage):,} rows. "
                "Load the storage first."
            )

    def _registered_storage(self) -> Storage:
        if self.storage is None:
            raise RuntimeError("The sampler has no storage. Call register_storage(storage) first.")
        return self.storage


def _keeps_all(storage: Storage) -> bool:
    writers = [part for part in storage.listeners() if part.role == "writer"]
    return storage.episodic and all(getattr(writer, "keeps_all", False) for writer in writers)


def read_update(index: Any, priority: Any, write_id: Any, key: Key) -> tuple[Any, Any, Any]:
    """Return an update's index, priorities and write ids. `index` may be a whole sample."""
    if is_tensor_collection(index) or isinstance(index, Mapping):
        sample, index = index, child(index, "index")
        write_id = child(sample, "write_id") if write_id is None else write_id
        if index is None:
            raise InputError("The sample has no 'index'. Keep that key, or pass the index itself.")
        if priority is None:
            priority = find(sample, key)
    if priority is None:
        raise InputError(f"No priorities: pass them, or set '{dotted(key)}' in the sample.")
    return index, priority, write_id


def flat_update(
    index: Array, values: Array, ids: Array | None, reduction: Reduction, of_slices: bool
) -> tuple[Array, Array, Array | None]:
    """Return an update's index, priorities and write ids as flat arrays of one length."""
    if index.dtype == bool:
        raise InputError("Priorities are set by index, not by mask. Pass mask.nonzero()[:, 0].")
    if ids is not None and ids.shape != index.shape:
        raise InputError(
            f"write_id has shape {list(ids.shape)}, and index has {list(index.shape)}. "
            "Pass both as the sample gave them."
        )
    if index.ndim > 1 and index.size and not of_slices and _is_per_trajectory(index):
        index = index.reshape(len(index), -1)[:, 0]
        ids = None if ids is None else ids.reshape(len(index), -1)[:, 0]
    values = _priority_for_each_index(values, index.shape, reduction)
    return index.reshape(-1), values, None if ids is None else ids.reshape(-1)


def _is_per_trajectory(index: Array) -> bool:
    """Return whether each sampled trajectory's index is repeated over its steps."""
    steps = index.reshape(len(index), -1)
    return bool((steps == steps[:, :1]).all())


def _priority_for_each_index(values: Array, shape: tuple[int, ...], reduction: Reduction) -> Array:
    count = math.prod(shape)
    if values.shape[: len(shape)] == shape and values.size:
        return reduce_rows(values.reshape(count, -1), reduction)
    if values.size == 1 or values.shape == shape[: values.ndim]:  # All or a slice share one.
        shared = reduce_rows(values.reshape(-1), reduction)
        return shared.repeat(count // max(1, values.size))
    raise InputError(
        f"The priorities have shape {list(values.shape)}, which does not start with the "
        f"index's {list(shape)}. Give one for each index."
    )

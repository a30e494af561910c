"""Categories: the observation's columns whose values are labels, and no quantities.

A step holds a label's *code*. That is its position among the column's labels, unless they are all
numbers, which then stand for themselves. Two logs may give one word different codes, so the second
half of this file aligns them by word.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space
from rbtool.data.steps import NEXT_OBSERVATION, OBSERVATION, TERMINATED, Array, Steps
from rbtool.errors import InputError
from rbtool.logs.clock_columns import clock_names
from rbtool.logs.names import as_amounts, label_key
from rbtool.wording import quoted_list, shown

NO_LABEL = -1
MOST_FLAGS = 64
"""A category with more labels is too wide for the small models that describe a log."""


@dataclass(frozen=True)
class Category:
    """One such column."""

    name: str
    place: int
    """Its position in the flat observation."""
    labels: Sequence[str]

    @cached_property
    def has_own_codes(self) -> bool:
        """Whether its labels are all numbers that float32 tells apart."""
        with np.errstate(over="ignore"):
            amounts = np.array(as_amounts(self.labels) or (), np.float32)
        return len(np.unique(amounts[np.isfinite(amounts)])) == len(self.labels)

    @cached_property
    def codes(self) -> Array:
        """Each label's code, in float32."""
        codes = as_amounts(self.labels) if self.has_own_codes else range(len(self.labels))
        return np.array(codes, np.float32)

    def positions(self, codes: Array) -> Array:
        """Return the position of each code's label, or `NO_LABEL`."""
        order = np.argsort(self.codes)
        with np.errstate(over="ignore"):
            codes = np.asarray(codes, np.float32)
        nearest = order[np.searchsorted(self.codes[order], codes) % len(order)]
        return np.where(self.codes[nearest] == codes, nearest, NO_LABEL)

    def position_of(self, word: str) -> int:
        """Return the position of a label in any letter case, or `NO_LABEL`."""
        return self._by_key.get(label_key(word), NO_LABEL)

    def codes_at(self, positions: Array) -> Array:
        """Return the codes of the labels at these positions, and NaN for `NO_LABEL`."""
        return np.append(self.codes, np.float32(np.nan))[positions]

    def one_hot(self, codes: Array) -> Array:
        """Return a flag for each label, along a new last axis."""
        return np.asarray(self.positions(codes)[..., None] == np.arange(len(self.labels)))

    @property
    def flag_names(self) -> list[str]:
        """What the columns of `one_hot` are called."""
        return [f"{self.name} = {label}" for label in self.labels]

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {label_key(label): position for position, label in enumerate(self.labels)}


def categories_of(metadata: Metadata) -> list[Category]:
    """Return the categories among the observation's columns, in their order."""
    labels = metadata.observation_labels or {}
    names = enumerate(metadata.observation_names or ())
    return [Category(name, place, labels[name]) for place, name in names if labels.get(name)]


def with_flags(rows: Array, categories: Sequence[Category]) -> Array:
    """Return flat observations with a flag for each label in place of each category's code.

    A category of over `MOST_FLAGS` labels is left out.
    """
    if not categories:
        return rows
    parts = [rows[:, [place]] for place in range(rows.shape[1])]
    for one in categories:
        is_wide = len(one.labels) > MOST_FLAGS
        parts[one.place] = rows[:, :0] if is_wide else one.one_hot(rows[:, one.place])
    return np.hstack(parts).astype(rows.dtype)


def computed_places(metadata: Metadata) -> list[int]:
    """Return where the observation has codes and clocks, which no sensor measured."""
    computed = {*(metadata.observation_labels or ()), *clock_names(metadata.clock)}
    return [at for at, name in enumerate(metadata.observation_names or ()) if name in computed]


def with_shared_labels(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return the datasets with one set of codes: the first one's, and new ones for new words."""
    first = next((one for one in datasets if one.metadata.observation_labels), None)
    if first is None:
        return list(datasets)
    shared = {name: list(own) for name, own in (first.metadata.observation_labels or {}).items()}
    for category in (one for data in datasets for one in categories_of(data.metadata)):
        if labels := shared.get(category.name):
            known = set(map(label_key, labels))
            labels += [one for one in category.labels if label_key(one) not in known]
    wanted = replace(first.metadata, observation_labels=shared)
    return [with_labels(one, wanted, str(first.path)) for one in datasets]


def with_labels(dataset: Dataset, wanted: Metadata, owner: str) -> Dataset:
    """Return the dataset with the codes of `wanted`. Reading it refuses a word that has none.

    Data with other columns is returned as it is, for its caller to refuse. Data that records no
    columns is taken to hold those codes already.

    Args:
        owner: What a refusal calls the source of `wanted`.
    """
    own, labels = dataset.metadata, wanted.observation_labels or {}
    is_alike = wanted.observation_names and own.observation_names in (
        None,
        wanted.observation_names,
    )
    if not is_alike or (own.observation_labels or {}) == labels:
        return dataset
    differing = labels.keys() ^ (own.observation_labels or {}).keys()
    if own.observation_names and differing:
        raise InputError(
            f"Only one of {dataset.path} and {owner} has {quoted_list(sorted(differing))} as a "
            "category. Read both by a schema with the same `categories`."
        )
    return _Recoded(dataset, wanted, owner)


class _Recoded(Dataset):
    def __init__(self, data: Dataset, wanted: Metadata, owner: str) -> None:
        super().__init__(data.path)
        self.format, self.episodic = data.format, data.episodic
        self.schema = getattr(data, "schema", None)
        self._data, self._wanted, self._owner = data, wanted, owner
        self._pairs = list(zip(categories_of(data.metadata), categories_of(wanted), strict=False))
        self._copy_from_source()

    def chunks(self) -> Iterator[Steps]:
        for chunk in self._data.chunks():
            yield self._recoded(dict(chunk)) if self._pairs else chunk
        self._copy_from_source()

    def damage(self) -> list[str] | None:
        return self._data.damage()

    def use_action_space(self, space: Space) -> None:
        self._data.use_action_space(space)
        self._copy_from_source()

    def _copy_from_source(self) -> None:
        self.notes, wanted = self._data.notes, self._wanted
        self.metadata = replace(
            self._data.metadata,
            observation_names=wanted.observation_names,
            observation_labels=wanted.observation_labels,
        )

    def _recoded(self, steps: Steps) -> Steps:
        for key in (key for key in (OBSERVATION, NEXT_OBSERVATION) if key in steps):
            steps[key] = rows = np.array(steps[key])
            for own, wanted in self._pairs:
                positions = own.positions(rows[:, own.place])
                moves = np.array([*map(wanted.position_of, own.labels), NO_LABEL])
                codes = wanted.codes_at(moves[positions])
                if key == NEXT_OBSERVATION and TERMINATED in steps:  # Nothing acts after the end.
                    is_moot = np.isnan(codes) & (steps[TERMINATED].reshape(-1) != 0)
                    codes = np.where(is_moot, steps[OBSERVATION][:, own.place], codes)
                if (is_new := np.isnan(codes) & (positions != NO_LABEL)).any():
                    raise self._new_word_error(wanted, own.labels[positions[is_new.argmax()]])
                rows[:, own.place] = codes
        return steps

    def _new_word_error(self, wanted: Category, word: str) -> InputError:
        return InputError(
            f"{self.path} has {shown(word)} in {shown(wanted.name)}, which {self._owner} never "
            f"saw. It knows {quoted_list(wanted.labels)}. Leave those rows out with `where` in a "
            "schema, or train a new run on data that has it."
        )

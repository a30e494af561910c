"""Arrays that hold whole episodes, unfolded into tables with a row for each step.

Such arrays have the shape [episodes, time, ...] or [time, environments, ...], or they have one
more observation than actions, or both. Unfolding finds which axis is time, splits the arrays into
episodes, removes their padding, and joins them again one after another.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from rbtool.data.limits import MOST_ROWS
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.array_tables import ArrayTable, FrameTable
from rbtool.logs.columns import LogColumns, is_counter
from rbtool.logs.names import bare_key
from rbtool.logs.row_arrays import run_ends
from rbtool.logs.schema import Axes, Schema
from rbtool.logs.table import Table
from rbtool.wording import counted, shown

EpisodeColumns = dict[str, Array]
"""One episode's part of each array."""

_LENGTHS = ("length", "lengths", "episode_length", "episode_lengths", "seq_lens")
_MASKS = ("mask", "valid", "filled")
_SAMPLE = 100


def unfold_episodes(tables: Sequence[Table], schema: Schema) -> list[Table]:
    """Give each table a row for each step. A table that has one already is returned as it is."""
    unfolded: list[Table] = []
    for number, table in enumerate(tables):
        if isinstance(table, ArrayTable) and not (schema.long or schema.join):
            first_id = number * MOST_ROWS  # No two files share an episode id.
            unfolded.append(_EpisodeArrays(table, schema).unfold(first_id))
        elif schema.axes:
            raise InputError(f"{table.source} is not made of arrays. Remove axes from the schema.")
        else:
            unfolded.append(table)
    return unfolded


class _UnfoldedTable(FrameTable):
    """The steps of all episodes, whose messages name the episode and the step."""

    def __init__(self, original: Table, columns: dict[str, Array], lengths: list[int]) -> None:
        super().__init__(columns, original.source)
        self.format, self._starts = original.format, np.cumsum([0, *lengths])

    def place(self, row: int) -> str:
        episode = int(np.searchsorted(self._starts, row, "right")) - 1
        return f"{self.source}, episode {episode}, step {row - self._starts[episode]}"


class _EpisodeArrays:
    """A table of arrays, which may or may not hold whole episodes."""

    def __init__(self, table: ArrayTable, schema: Schema) -> None:
        self._table, self._schema, self._shapes = table, schema, table.shapes()
        # The schema may also name columns that only unfolding adds.
        present: dict[str, Any] = {
            key: tuple(filter(table.header.matching, getattr(schema, key)))
            for key in ("episode", "next_observation", "next_action_mask", "ignore")
        }
        columns = LogColumns(table.header, replace(schema, **present))
        self._roles = roles = columns.roles
        if not roles.observation:
            columns.observe_the_rest({name for name, shape in self._shapes.items() if shape})
        self._flags = [*roles.terminated, *roles.truncated, *roles.done]
        self._outcomes = [*roles.reward, *self._flags, *roles.not_done]
        self._needed = [*roles.observation, *roles.next_observation, *roles.action, *self._outcomes]

    @property
    def _observation(self) -> str:
        return max(self._roles.observation, key=self._shapes.__getitem__)

    @property
    def _action(self) -> str:
        return self._roles.action[0]

    def unfold(self, first_id: int) -> Table:
        table, roles, shapes = self._table, self._roles, self._shapes
        if not (roles.observation and roles.action and all(map(shapes.get, self._needed))):
            return table  # Reading it as a plain table says what it lacks.
        if (axes := self._schema.axes or self._infer_axes()) != "steps":
            episodes = self._split_along(axes)
            lengths = [self._length_without_padding(episode) for episode in episodes]
        elif episodes := self._split_flat_arrays():
            lengths = [len(episode[self._action]) for episode in episodes]
        else:
            return table
        columns = self._join(episodes, lengths, first_id)
        steps = _UnfoldedTable(table, columns, lengths)
        padding = sum(len(episode[self._action]) for episode in episodes) - sum(lengths)
        has_finals = f"next_{self._observation}" in columns.keys() - shapes.keys()
        oddities = {
            "arrays of [episodes, time]": axes == "episodes_first",
            "arrays of [time, episodes]": axes == "time_first",
            "a final observation after the last action": has_finals,
            f"no use for {counted(padding, 'step')} of padding": padding > 0,
        }
        steps.oddities = [oddity for oddity, is_found in oddities.items() if is_found]
        return steps

    def _infer_axes(self) -> Axes:
        """Tell from the shapes, and else from the values, whether an axis is time, and which."""
        observed, acted = self._shapes[self._observation], self._shapes[self._action]
        if min(len(observed), len(acted)) < 2 or acted[1] < 2 or not acted[0]:
            return "steps"
        extra = observed[0] - acted[0], observed[1] - acted[1]
        have_two_axes = [self._shapes[name][:2] == acted[:2] for name in self._outcomes]
        if extra not in ((0, 0), (0, 1), (1, 0)) or (self._outcomes and not any(have_two_axes)):
            return "steps"
        if not self._outcomes and len(acted) == 2:
            # An action of [n, k] is a vector for each step, or a choice for each of k steps.
            if len(observed) == 2:
                return "steps"
            if np.asarray(self._table.whole(self._action)[0]).dtype.kind == "f":
                return "steps" if len(observed) == 4 else self._refuse_axes()
        if all(have_two_axes) and extra == (1, 0):
            return "time_first"
        if all(have_two_axes) and (extra == (0, 1) or self._is_time_the_second_axis()):
            return "episodes_first"
        self._refuse_axes()

    def _is_time_the_second_axis(self) -> bool:
        """Return False if time may be the first axis, as in the arrays of a vector environment."""
        episodes = self._split_along("episodes_first")[:_SAMPLE]
        flags = [self._flagged(episode) for episode in episodes]
        ends_once = all(np.diff(one.astype(int), prepend=0).clip(0).sum() == 1 for one in flags)
        shapes = {episode[self._observation].shape for episode in episodes}
        if ends_once or len(shapes) > 1 or len(episodes) == 1:
            return True

        def sample(name: str) -> Array:
            starts = (episode[name][:_SAMPLE] for episode in episodes)
            return np.array([rows.reshape(len(rows), -1)[:, :_SAMPLE] for rows in starts])

        # Along the axis of time, a successor is much nearer to the following observation.
        now = sample(self._observation)
        then = sample(self._roles.next_observation[0]) if self._roles.next_observation else now
        if now.shape != then.shape or {now.dtype.kind, then.dtype.kind} - set("biuf"):
            return True
        now, then = np.nan_to_num([now, then], posinf=0, neginf=0).astype(float)
        down, along = np.abs(now[1:] - then[:-1]).mean(), np.abs(now[:, 1:] - then[:, :-1]).mean()
        return bool(along < 0.7 * down or (down >= 0.7 * along and not np.any(flags)))

    def _refuse_axes(self) -> NoReturn:
        shapes = ", ".join(f"{shown(name)} {list(self._shapes[name])}" for name in self._needed[:6])
        raise InputError(
            f"The arrays of {self._table.source} do not show which axis is time: {shapes}. In a "
            "schema, put `axes: episodes_first` for [episodes, time, ...], `axes: time_first` for "
            "[time, environments, ...], or `axes: steps` if each row is one step."
        )

    def _split_along(self, axes: Axes) -> list[EpisodeColumns]:
        """Split arrays that have an axis for episodes. Arrays that do not fit it are left out."""
        acted = self._shapes[self._action]
        if len(acted) < 2:
            raise InputError(
                f"{shown(self._action)} in {self._table.source} has only one axis. Remove axes "
                "from the schema."
            )
        count = acted[1] if axes == "time_first" else acted[0]
        columns = {}
        for name, shape in self._shapes.items():
            if axes == "time_first" and shape[1:2] == (count,):
                columns[name] = np.swapaxes(self._table.whole(name), 0, 1)
            elif axes == "time_first" and shape == acted[:1]:
                columns[name] = np.tile(self._table.whole(name), (count, 1))
            elif shape[:1] == (count,):
                columns[name] = self._table.whole(name)
        episodes = [
            {name: np.asarray(rows[i]) for name, rows in columns.items()} for i in range(count)
        ]
        for number, episode in enumerate(episodes):
            self._check_lengths(number, episode)
        return episodes

    def _check_lengths(self, number: int, episode: EpisodeColumns) -> None:
        steps = len(np.atleast_1d(episode[self._action]))
        for name in self._needed:
            allowed: list[tuple[int, ...]] = [(steps,)]
            if name in self._outcomes:
                allowed.append(())  # One reward or flag may stand for the whole episode.
            elif name in self._roles.observation:
                allowed.append((steps + 1,))
            if name not in episode or episode[name].shape[:1] not in allowed:
                raise InputError(
                    f"In episode {number} of {self._table.source}, {shown(name)} does not have a "
                    f"value for each of the {counted(steps, 'action')}. Give it one for each."
                )

    def _split_flat_arrays(self) -> list[EpisodeColumns]:
        """Split flat arrays that have one more observation in all, or one more in each episode."""
        steps, rows = self._shapes[self._action][0], self._shapes[self._observation][0]
        is_aligned = all(self._shapes[name][0] == steps for name in self._outcomes)
        if not 0 < steps < rows or not is_aligned or self._roles.next_observation:
            return []
        names = [name for name, shape in self._shapes.items() if shape[:1] in ((steps,), (rows,))]
        whole = {name: np.asarray(self._table.whole(name)) for name in names}
        stops = np.flatnonzero(self._ends(whole))[:-1] + 1 if rows > steps + 1 else np.zeros(0, int)
        if rows != steps + len(stops) + 1:
            return []
        # Each earlier episode's final observation moves a stop one row further.
        later_stops = stops + np.arange(1, len(stops) + 1)
        parts = {
            name: np.split(values, later_stops if len(values) == rows else stops)
            for name, values in whole.items()
        }
        return [{name: parts[name][i] for name in names} for i in range(len(stops) + 1)]

    def _length_without_padding(self, episode: EpisodeColumns) -> int:
        """Count an episode's steps, before whatever fills it up to the length of the others."""
        flagged = self._flagged(episode)
        steps = len(flagged)
        end = int(flagged.argmax()) + 1 if flagged.any() else None
        for name, values in episode.items():
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                continue
            if bare_key(name) in _LENGTHS and values.size == 1:
                return int(np.clip(values.item(), 0, steps))
            if bare_key(name) in _MASKS and values.size == steps:
                length = int(np.count_nonzero(values))
                if values.reshape(-1)[:length].all():  # It may also be the opposite of done.
                    return end if end == length + 1 else length

        # With no length and no mask, only the values show the padding.
        rows = [episode[name] for name in (self._observation, self._action, *self._roles.reward)]
        if not steps or any(one.dtype.kind not in "biuf" for one in rows):
            return steps
        observed, acted, *rewards = (
            np.nan_to_num(one[:steps].reshape(steps, -1)) for one in rows if one.ndim
        )
        if end is not None:  # The row after the end may hold the final observation.
            is_still = all((one == one[:1]).all() for one in (observed[end + 1 :], acted[end:]))
            return end if is_still and not any(one[end:].any() for one in rewards) else steps
        is_filled = np.any([one.any(axis=1) for one in (observed, acted, *rewards)], axis=0)
        if observed.shape[1] == 1:  # A single 0 may well be a state.
            is_filled |= np.isfinite(rows[0][:steps].reshape(-1))
        return int(np.flatnonzero(is_filled).max(initial=-1)) + 1

    def _join(
        self, episodes: list[EpisodeColumns], lengths: list[int], first_id: int
    ) -> dict[str, Array]:
        """Put the episodes' steps one after another, with an id for each episode."""
        source = self._table.source
        parts = [self._steps(one, n) for one, n in zip(episodes, lengths, strict=True) if n]
        if not parts:
            raise InputError(f"{source} holds only padding. Give a log with some steps.")
        try:
            names = [name for name in parts[0] if all(name in part for part in parts)]
            columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The episodes of {source} differ in the shape or type of a step's values. Give "
                "every step the same number of values."
            ) from error
        if not self._roles.episode:
            ends = np.concatenate([self._ends(part) for part in parts])
            columns["episode"] = first_id + np.cumsum(ends) - ends
        return columns

    def _steps(self, episode: EpisodeColumns, length: int) -> EpisodeColumns:
        """Return the first `length` steps, with successors wherever an array has one more row."""
        count, roles = len(episode[self._action]), self._roles
        steps: EpisodeColumns = {}
        for name, values in episode.items():
            if not values.ndim:
                steps[name] = np.repeat(values, length)
                if name in self._outcomes:  # An episode's outcome belongs to its last step alone.
                    steps[name][:-1] = name in roles.not_done
            elif len(values) in (count, count + 1):
                steps[name] = values[:length]
                is_state = name not in (*roles.time, *roles.episode) and not is_counter(name)
                if len(values) > count and is_state:
                    steps[f"next_{name}"] = values[1 : length + 1]
        if len(episode[self._observation]) > count:  # The row after an earlier end is a reset.
            steps["next_missing"] = np.append(self._ends(steps)[:-1], False)
        return steps

    def _flagged(self, episode: EpisodeColumns) -> Array:
        flagged = np.zeros(len(episode[self._action]), bool)
        for name in [*self._flags, *self._roles.not_done]:
            if episode[name].size == len(flagged):
                flagged |= episode[name].reshape(-1) == (1 if name in self._flags else 0)
        return flagged

    def _ends(self, episode: EpisodeColumns) -> Array:
        """Mark the steps that have an end flag, that are their id's last, or that none follows."""
        ends = self._flagged(episode)
        for name in self._roles.episode:
            if name in episode and episode[name].size == len(ends):
                ends |= run_ends(episode[name].reshape(-1))
        ends[-1] = True
        return ends

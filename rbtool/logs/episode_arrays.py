"""Arrays that hold whole episodes, as tables with a row for each step.

They have the shape [episodes, time, ...], or they have one more observation than actions, or both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rbtool.data.limits import MOST_ROWS
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import bare_key
from rbtool.logs.array_files import ArrayTable, Frame
from rbtool.logs.files import Table
from rbtool.logs.roles import Assignment, is_counter
from rbtool.logs.schema import Axes, Schema
from rbtool.logs.timeline import changes
from rbtool.wording import counted, shown

Episode = dict[str, Array]
_LENGTHS = ("length", "lengths", "episode_length", "episode_lengths", "seq_lens")
_MASKS = ("mask", "valid", "filled")
_SAMPLE = 100


def with_a_row_for_each_step(tables: Sequence[Table], schema: Schema) -> list[Table]:
    """Tables that already have one are returned as they are."""
    unfolded: list[Table] = []
    for number, table in enumerate(tables):
        if isinstance(table, ArrayTable) and not schema.long:
            # No two files share an id.
            unfolded.append(_Unfolding(table, schema).table(first_id=number * MOST_ROWS))
        elif schema.axes:
            raise InputError(f"{table.source} is not made of arrays. Remove axes from the schema.")
        else:
            unfolded.append(table)
    return unfolded


class _Steps(Frame):
    def __init__(self, original: Table, columns: Episode, lengths: list[int]) -> None:
        super().__init__(columns, original.source)
        self.format, self._starts = original.format, np.cumsum([0, *lengths])

    def place(self, row: int) -> str:
        episode = int(np.searchsorted(self._starts, row, "right")) - 1
        return f"{self.source}, episode {episode}, step {row - self._starts[episode]}"


class _Unfolding:
    def __init__(self, table: ArrayTable, schema: Schema) -> None:
        self._table, self._schema, self._shapes = table, schema, table.shapes()

    def table(self, first_id: int) -> Table:
        table, shapes = self._table, self._shapes
        if not self._find_roles():
            return table
        if (axes := self._schema.axes or self._guess_axes()) != "steps":
            episodes = self._episodes(axes)
            lengths = [self._without_padding(one) for one in episodes]
        elif shapes[self._observation][0] > shapes[self._action][0] and (found := self._runs()):
            episodes, lengths = found, [len(one[self._action]) for one in found]
        else:
            return table
        if not any(lengths):
            raise InputError(f"{table.source} holds only padding. Give a log with some steps.")
        parts = [self._steps(one, n) for one, n in zip(episodes, lengths, strict=True) if n]
        try:
            names = [name for name in parts[0] if all(name in part for part in parts)]
            columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The episodes of {table.source} differ in the shape or type of a step's values. "
                "Give every step the same number of values."
            ) from error
        if not self._roles.episode:
            ends = np.concatenate([self._ends(part) for part in parts])
            columns["episode"] = first_id + np.cumsum(ends) - ends
        steps = _Steps(table, columns, lengths)
        padding = sum(len(one[self._action]) for one in episodes) - sum(lengths)
        oddities = {
            "arrays of [episodes, time]": axes == "episodes_first",
            "arrays of [time, episodes]": axes == "time_first",
            "a final observation after the last action": f"next_{self._observation}"
            in columns.keys() - shapes.keys(),
            f"no use for {counted(padding, 'step')} of padding": padding > 0,
        }
        steps.layout = [oddity for oddity, is_found in oddities.items() if is_found]
        return steps

    def _find_roles(self) -> bool:
        """False if the arrays cannot be told apart, which reading them as a table then reports."""
        header, schema = self._table.header, self._schema
        # A schema may also name the columns that unfolding adds.
        own: dict[str, Any] = {
            key: tuple(filter(header.matching, getattr(schema, key)))
            for key in ("episode", "next_observation", "next_action_mask", "ignore")
        }
        assignment = Assignment(header, replace(schema, **own))
        self._roles = roles = assignment.roles
        if not roles.observation:
            assignment.observe_the_rest(lambda name: len(self._shapes.get(name, ())) > 0)
        self._flags = [*roles.terminated, *roles.truncated, *roles.done]
        self._outcomes = [*roles.reward, *self._flags, *roles.not_done]
        self._needed = [*roles.observation, *roles.next_observation, *roles.action, *self._outcomes]
        if not (roles.observation and roles.action and all(map(self._shapes.get, self._needed))):
            return False
        self._observation = max(roles.observation, key=self._shapes.__getitem__)
        self._action = roles.action[0]
        return True

    def _guess_axes(self) -> Axes:
        observed, acted = self._shapes[self._observation], self._shapes[self._action]
        if min(len(observed), len(acted)) < 2 or acted[1] < 2 or not acted[0]:
            return "steps"
        extra = observed[0] - acted[0], observed[1] - acted[1]
        are_timed = [self._shapes[name][:2] == acted[:2] for name in self._outcomes]
        if extra not in ((0, 0), (0, 1), (1, 0)) or (are_timed and not any(are_timed)):
            return "steps"
        if not are_timed and len(acted) == 2:
            # An action of [n, k] is a vector for each step, or a choice for each of k steps.
            if len(observed) == 2:
                return "steps"
            if np.asarray(self._table.whole(self._action)[0]).dtype.kind == "f":
                return "steps" if len(observed) == 4 else self._refuse_axes()
        if not all(are_timed):
            self._refuse_axes()
        if extra == (1, 0):
            return "time_first"
        return (
            "episodes_first" if extra == (0, 1) or self._runs_along_rows() else self._refuse_axes()
        )

    def _runs_along_rows(self) -> bool:
        """False if time may be the first axis, as in the arrays of a vector environment."""
        episodes = self._episodes("episodes_first")[:_SAMPLE]
        flags = [self._flagged(one) for one in episodes]
        ends_once = all(np.diff(one.astype(int), prepend=0).clip(0).sum() == 1 for one in flags)
        shapes = {one[self._observation].shape for one in episodes}
        if ends_once or len(shapes) > 1 or len(episodes) == 1:
            return True

        def sample(name: str) -> Array:
            starts = (one[name][:_SAMPLE] for one in episodes)
            return np.array([rows.reshape(len(rows), -1)[:, :_SAMPLE] for rows in starts])

        # Along the axis of time, a successor is much nearer to the following observation.
        now = sample(self._observation)
        then = sample(self._roles.next_observation[0]) if self._roles.next_observation else now
        if now.shape != then.shape or {now.dtype.kind, then.dtype.kind} - set("biuf"):
            return True
        now, then = np.nan_to_num([now, then], posinf=0, neginf=0).astype(float)
        down, along = np.abs(now[1:] - then[:-1]).mean(), np.abs(now[:, 1:] - then[:, :-1]).mean()
        return bool(along < 0.7 * down or (down >= 0.7 * along and not np.any(flags)))

    def _refuse_axes(self) -> Axes:
        shapes = ", ".join(f"{shown(name)} {list(self._shapes[name])}" for name in self._needed[:6])
        raise InputError(
            f"The arrays of {self._table.source} do not show which axis is time: {shapes}. In a "
            "schema, put `axes: episodes_first` for [episodes, time, ...], `axes: time_first` for "
            "[time, environments, ...], or `axes: steps` if each row is one step."
        )

    def _episodes(self, axes: Axes) -> list[Episode]:
        """Each one's part of every array that has a part for each."""
        acted = self._shapes[self._action]
        if len(acted) < 2:
            raise InputError(
                f"{shown(self._action)} in {self._table.source} has only one axis. Remove axes "
                "from the schema."
            )
        count = acted[axes == "time_first"]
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

    def _check_lengths(self, number: int, episode: Episode) -> None:
        steps = len(np.atleast_1d(episode[self._action]))
        for name in self._needed:
            fits = {
                (steps,),
                () if name in self._outcomes else (steps + (name in self._roles.observation),),
            }
            if name not in episode or episode[name].shape[:1] not in fits:
                raise InputError(
                    f"In episode {number} of {self._table.source}, {shown(name)} does not have a "
                    f"value for each of the {counted(steps, 'action')}. Give it one for each."
                )

    def _runs(self) -> list[Episode] | None:
        """Cuts flat arrays that have one more observation in all, or one more for each episode."""
        steps, rows = self._shapes[self._action][0], self._shapes[self._observation][0]
        is_aligned = all(self._shapes[name][0] == steps for name in self._outcomes)
        if not steps or not is_aligned or self._roles.next_observation:
            return None
        names = [name for name, shape in self._shapes.items() if shape[:1] in ((steps,), (rows,))]
        whole = {name: np.asarray(self._table.whole(name)) for name in names}
        stops = np.flatnonzero(self._ends(whole))[:-1] + 1 if rows > steps + 1 else np.zeros(0, int)
        if rows != steps + len(stops) + 1:
            return None
        parts = {
            name: np.split(values, stops + (np.arange(len(stops)) + 1) * (len(values) == rows))
            for name, values in whole.items()
        }
        return [{name: parts[name][i] for name in names} for i in range(len(stops) + 1)]

    def _flagged(self, episode: Episode) -> Array:
        flagged = np.zeros(len(episode[self._action]), bool)
        for name in [*self._flags, *self._roles.not_done]:
            if episode[name].size == len(flagged):
                flagged |= episode[name].reshape(-1) == (name in self._flags)
        return flagged

    def _ends(self, episode: Episode) -> Array:
        """The steps that have a flag, that are their id's last, or that nothing follows."""
        ends = self._flagged(episode)
        for name in self._roles.episode:
            if name in episode and episode[name].size == len(ends):
                ends |= changes(episode[name].reshape(-1))
        ends[-1] = True
        return ends

    def _without_padding(self, episode: Episode) -> int:
        """How many steps the episode has, before whatever fills it up to the others' length."""
        flagged = self._flagged(episode)
        steps, end = len(flagged), int(flagged.argmax()) + 1 if flagged.any() else None
        for name, values in episode.items():
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                continue
            if bare_key(name) in _LENGTHS and values.size == 1:
                return int(np.clip(values.item(), 0, steps))
            if bare_key(name) in _MASKS and values.size == steps:
                length = int(np.count_nonzero(values))
                if values.reshape(-1)[:length].all():  # It may also be the opposite of done.
                    return end if end == length + 1 else length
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

    def _steps(self, episode: Episode, length: int) -> Episode:
        """The first `length` steps, with a successor wherever an array has one more row."""
        count, roles = len(episode[self._action]), self._roles
        steps: Episode = {}
        for name, values in episode.items():
            if not values.ndim:
                steps[name] = np.repeat(values, length)
                if name in self._outcomes:  # It is how the episode ended.
                    steps[name][:-1] = name in roles.not_done
            elif len(values) in (count, count + 1):
                steps[name] = values[:length]
                is_state = name not in (*roles.time, *roles.episode) and not is_counter(name)
                if len(values) > count and is_state:
                    steps[f"next_{name}"] = values[1 : length + 1]
        if len(episode[self._observation]) > count:  # After an earlier end comes a reset.
            steps["next_missing"] = np.append(self._ends(steps)[:-1], False)
        return steps

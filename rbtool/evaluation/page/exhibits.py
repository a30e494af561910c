"""The sections that show what a policy does beside what the log did, as charts and tables."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from rbtool.analysis.markup import Content, Markup, tag
from rbtool.data.steps import Array
from rbtool.evaluation.page.actuators import BAND, Curve, Usage, share_beyond
from rbtool.evaluation.page.charts import (
    DASHED,
    LIMIT,
    LOG,
    POLICY,
    Palette,
    Series,
    extent,
    histogram_chart,
    line_chart,
    share_chart,
)
from rbtool.evaluation.page.elements import (
    figure,
    key,
    legend,
    long_table,
    number_table,
    ranges,
    row_of_charts,
    three_digits,
)
from rbtool.evaluation.page.log_exhibits import LogExhibits
from rbtool.evaluation.page.responses import ObservedColumn, Response, Responses
from rbtool.evaluation.page.trajectories import (
    Trajectories,
    most_changed,
    typical_and_worst,
)
from rbtool.evaluation.phrases import numbers_to
from rbtool.models.policy import Policy
from rbtool.wording import listed

_STEPS = "steps from the start"
_VIEWS = "all runs", "a typical run", "the policy's worst run"
_BUSIER, _OFTEN_BEYOND = 1.5, 0.01
"""So many times the log's moves, or this share of time beyond its range, are pointed out."""


class Room(NamedTuple):
    """How many of each thing get charts. Tables cover the rest."""

    measurements: int
    actions: int
    responses: int


class _Side(NamedTuple):
    """One column's [steps, runs] values, in the log or under the policy."""

    runs: Trajectories
    values: Array
    colour: str

    def line(self, run: int) -> Series:
        values, ends = self.values[self.runs.is_running[:, run], run], self.runs.terminates[:, run]
        return Series(np.arange(len(values)), values, self.colour, bool(ends.any()))


def _amounts_over_time(
    name: str,
    sides: Sequence[_Side],
    picks: tuple[int, int],
    levels: Sequence[float] = (),
    bounds: Sequence[float] = (),
) -> Markup:
    """Chart a column over all runs and in the two picked ones, on one scale."""
    band = partial(np.quantile, q=BAND)
    charts = [[Series(*one.runs.over_time(one.values, band), one.colour) for one in sides]]
    charts += [[one.line(run) for one in sides] for run in picks]
    limits = extent(*(line.values for lines in charts for line in lines))
    drawn = [
        line_chart(lines, _STEPS, limits=limits, levels=levels, bounds=bounds) for lines in charts
    ]
    return row_of_charts(name, dict(zip(_VIEWS, drawn, strict=True)))


def _labels_over_time(
    name: str, sides: Sequence[_Side], picks: tuple[int, int], palette: Palette
) -> Iterator[Content]:
    """Chart a column of labels over all runs and in the two picked ones, as strips."""
    flags = np.eye(len(palette.groups))
    named = dict(reversed(list(zip(("Log", "Policy"), sides, strict=False))))

    def shares(values: Array) -> Array:
        return np.asarray(flags[values.astype(int)].mean(axis=0))

    charts = [{who: one.runs.over_time(one.values, shares) for who, one in named.items()}]
    for run in picks:
        lines = {who: one.line(run) for who, one in named.items()}
        charts.append(
            {who: Curve(x.points, flags[x.values.astype(int)]) for who, x in lines.items()}
        )
    drawn = [share_chart(strips, palette, _STEPS) for strips in charts]
    yield _label_legend(name, palette)
    yield row_of_charts(name, dict(zip(_VIEWS, drawn, strict=True)))


def _label_legend(name: str, palette: Palette) -> Content:
    return legend(tag("b", name), *zip(palette.colours, palette.names, strict=True))


class PolicyExhibits:
    """What one policy does, beside what the log did."""

    def __init__(self, log: LogExhibits, policy: Policy, room: Room) -> None:
        self._log, self._policy, self._room = log, policy, room
        self._steps, self._actuators = steps, actuators = log.steps, log.actuators
        self._runs = log.model and Trajectories.simulated(log.model, steps, actuators, policy)
        self._usage = (
            self._runs.usage() if self._runs else Usage.along_log(steps, actuators, policy)
        )
        self._palettes: dict[int, Palette] = {}
        """The colours of each of the action's columns that has labels."""
        for column, labels in enumerate(actuators.labels):
            if labels:
                used = (one.values[:, column] for one in (self._usage, log.usage))
                shares = (actuators.summary(column, values) for values in used)
                self._palettes[column] = Palette.of(labels, np.add(*shares))

    def cautions(self) -> list[str]:
        """Point out where the policy goes beyond the log, or works the actuators much harder."""
        names = [*self._steps.system_names, *self._actuators.names]
        shares = [*self._measurements_beyond, *self._actions_beyond]
        often = [
            f"{name} in {share:.0%} of steps"
            for share, name in sorted(zip(shares, names, strict=True), reverse=True)
            if share >= _OFTEN_BEYOND
        ]
        beyond = [f"The policy goes beyond the logged range of {listed(often, 3)}."]
        return (beyond if often else []) + self._harder_work()

    @cached_property
    def _measurements_beyond(self) -> Array:
        if not (own := self._runs):
            return np.zeros(len(self._steps.system_names))
        return share_beyond(own.measurements[own.is_running], self._log.states)

    @cached_property
    def _actions_beyond(self) -> Array:
        shares = share_beyond(self._usage.values, self._log.usage.values)
        return np.where(self._actuators.are_labelled, 0, shares)

    def _harder_work(self) -> list[str]:
        own, logged, names = self._usage, self._log.usage, self._actuators.names
        if not (len(own.moves) and len(logged.moves)):
            return []
        are_labelled = self._actuators.are_labelled
        after, before = (
            np.where(are_labelled, one.switching, one.moves.mean(axis=0)) for one in (own, logged)
        )
        cautions = []
        for is_labelled, verb, how in (
            (True, "switches", "often"),
            (False, "moves", "far per step"),
        ):
            if busier := [
                f"{names[n]} {after[n] / before[n]:,.1f} times as {how}"
                for n in np.flatnonzero(are_labelled == is_labelled)
                if after[n] > _BUSIER * before[n] > 0
            ]:
                cautions.append(f"Compared with the log, the policy {verb} {listed(busier, 3)}.")
        return cautions

    def runs(self) -> Iterator[Content]:
        """Set the policy's simulated runs beside the logged ones."""
        if not (own := self._runs) or not (model := self._log.model):
            yield tag("p", self._log.why_no_runs(), " What follows is on the logged states.")
            return
        logged, names, room = self._log.runs, self._steps.system_names, self._room
        picks = typical_and_worst(own, logged, self._steps.gamma)
        clock, sources = self._steps.clock_columns, self._steps.source_names
        order = [one for one in most_changed(own, logged).tolist() if one not in clock]
        order.sort(key=model.structure.inputs.__contains__)
        charted = list(dict.fromkeys(sources[one] for one in order))
        yield tag(
            "p",
            f"The policy made {own.rewards.shape[1]} runs in {len(model.starts)} simulators, each "
            "learned from a different resample of the log. Beside them is what the log did from "
            "the same starts, under its own disturbances. A line is the median, and a band holds "
            "90% of the runs that are still going.",
            " The charts show the measurements that the policy changes most."
            if charted[room.measurements :]
            else "",
            " Only the first actions are drawn." if self._actuators.names[room.actions :] else "",
        )
        yield legend(
            (POLICY, "policy, simulated"),
            (LOG, "log"),
            "┈ end of the logged range",
            (LIMIT, "limit")
            if any(map(self._log.bounds, charted + self._actuators.names))
            else None,
            "✖ terminated" if self._steps.can_end else None,
        )
        lows, highs = self._log.states.min(axis=0), self._log.states.max(axis=0)
        both = [(logged, LOG), (own, POLICY)]
        for name in charted[: room.measurements]:
            yield self._measurement_over_time(name, both, picks, model.structure.inputs)
        for column, name in enumerate(self._actuators.names[: room.actions]):
            sides = [_Side(one, one.actions[..., column], ink) for one, ink in both]
            if column in self._palettes:
                yield _labels_over_time(name, sides, picks, self._palettes[column])
            else:
                used = self._log.usage.values[:, column]
                yield _amounts_over_time(
                    name, sides, picks, (used.min(), used.max()), self._log.bounds(name)
                )
        yield _amounts_over_time("reward", [_Side(x, x.rewards, ink) for x, ink in both], picks)
        if logged.terminates.any() or own.terminates.any():
            shares = [(one.terminated_share(), ink) for one, ink in both]
            lines = [Series(np.arange(len(y) + 1), np.r_[0, 100 * y], ink) for y, ink in shares]
            yield row_of_charts(
                "terminated", {"share of runs so far": line_chart(lines, _STEPS, unit="%")}
            )

        bands, logged_bands = own.bands(), logged.bands()
        rows = [
            [
                names[n],
                *ranges(bands[::2, n], logged_bands[::2, n], (lows[n], highs[n])),
                f"{self._measurements_beyond[n]:.1%}",
            ]
            for n in order
            if sources[n] not in self._log.labels
        ]
        header = "Policy, 90% of the time", "Log, 90% of the time", "Logged range"
        if rows:
            yield long_table(rows, ["", *header, "Policy beyond it"])
        shares = [one.measurements[one.is_running].mean(axis=0) for one in (own, logged)]
        if flags := [n for n in order if sources[n] in self._log.labels]:
            rows = [[names[n], *(f"{one[n]:.1%}" for one in shares)] for n in flags]
            yield long_table(rows, ["Share of steps", "Policy", "Log"])

    def _measurement_over_time(
        self,
        name: str,
        both: Sequence[tuple[Trajectories, str]],
        picks: tuple[int, int],
        inputs: Sequence[int],
    ) -> Content:
        columns, title = self._steps.columns_of(name), name
        if columns[0] in inputs:
            title, both = f"{name} (replayed)", both[:1]
        logged = self._log.states[:, columns]
        if labels := self._log.labels.get(name):
            sides = [_Side(x, x.measurements[..., columns].argmax(axis=-1), ink) for x, ink in both]
            palette = Palette.of(list(labels), logged.mean(axis=0))
            return _labels_over_time(title, sides, picks, palette)
        sides = [_Side(one, one.measurements[..., columns[0]], ink) for one, ink in both]
        ends = logged.min(), logged.max()
        return _amounts_over_time(title, sides, picks, ends, self._log.bounds(name))

    def responses(self) -> Iterator[Content]:
        """Show the actions against each observation."""
        found, actions = (
            Responses(self._steps, self._actuators, self._policy),
            self._actuators.names,
        )
        has_amounts = len(self._palettes) < len(actions)
        if all(part.options for part in self._steps.parts):
            yield tag("p", f"The policy takes the logged action in {found.agreement:.0%} of steps.")
        if found.has_images:
            yield tag("p", "Images and other large arrays have no one range to draw against.")
        pairs = found.strongest(self._room.responses)
        if not (responses := [found.response(*pair) for pair in pairs]):
            return
        has_alone = responses[0].alone is not None
        yield tag(
            "p",
            "The policy was shown the logged states, and its actions are set beside those that "
            "were taken there. ",
            "A strip shows how often each action is chosen. " if self._palettes else "",
            "A line is the median, and a band holds 90% of the actions. " if has_amounts else "",
            "Observations often move together, so the policy was also asked with each one changed "
            "alone, which makes states that the log may never have had. "
            if has_alone
            else "",
            "The charts show the strongest responses."
            if found.reach is not None and len(pairs) < found.reach.size
            else "",
        )
        alone = (DASHED, "policy, with this changed alone") if has_alone else None
        for action in sorted(self._palettes.keys() & {action for _, action in pairs}):
            yield _label_legend(actions[action], self._palettes[action])
        if has_amounts:
            yield legend((POLICY, "policy"), (LOG, "log"), alone)
        figures = []
        for (column, action), response in zip(pairs, responses, strict=True):
            name = found.columns[column].name
            chart = self._response_chart(response, action, found.columns[column])
            figures.append(figure(actions[action], f"against {name}", chart))
        yield tag("div.charts", figures)
        if has_alone:
            yield self._reach_table(found)

    def _response_chart(self, response: Response, action: int, across: ObservedColumn) -> bytes:
        logged, chosen, alone = response
        if action in self._palettes:
            strips = {"Policy": chosen, "Log": logged} | (
                {"Changed\nalone": alone} if alone else {}
            )
            return share_chart(strips, self._palettes[action], across.name, across.labels)
        lines = [Series(*logged, LOG), Series(*chosen, POLICY)]
        if alone:
            lines.append(Series(alone.points, alone.summaries[:, 1], DASHED))
        return line_chart(lines, across.name, labels=across.labels)

    def _reach_table(self, found: Responses) -> Content:
        assert found.reach is not None
        sizes = np.ptp(self._log.usage.values, axis=0)
        sizes = np.where(self._actuators.are_labelled, 1, sizes)
        relative, rows = found.reach / np.where(sizes > 0, sizes, 1), []
        for place in np.argsort(-relative.max(axis=1), kind="stable"):
            column, action = found.columns[place], int(relative[place].argmax())
            name, reach = self._actuators.names[action], found.reach[place, action]
            does = f"moves {name} by {three_digits(reach)[0]}"
            if action in self._palettes:
                does = f"changes {name} in {reach:.0%} of states"
            span = ranges((column.values.min(), column.values.max()))
            span = ["one label to another"] if column.labels else span
            rows.append([column.name, *span, does if reach else "changes nothing"])
        return long_table(rows, ["", "Changed alone, from", "What that does"])

    def actuators(self) -> Iterator[Content]:
        """Show the range that each action uses, and how much it moves from step to step."""
        own, logged, names = self._usage, self._log.usage, self._actuators.names
        has_moves = bool(len(own.moves) and len(logged.moves))
        where = "its simulated runs" if self._runs else "the logged states"
        yield tag(
            "p",
            f"The policy's figures are from {where}. ",
            "It would lead to other states, so its true moves may differ. "
            if has_moves and not self._runs
            else "",
            "The log's moves include any noise that was added for testing." if has_moves else "",
        )
        for column in self._palettes:
            yield self._choices_table(column, has_moves)
        amounts = [column for column in range(len(names)) if column not in self._palettes]
        tables = {column: self._amounts_table(column, has_moves) for column in amounts}
        if drawn := amounts[: self._room.actions]:
            yield legend((POLICY, "policy"), (LOG, "log"))
        for column in drawn:
            name = names[column]
            chart = histogram_chart(own.values[:, column], logged.values[:, column], name)
            figures = [figure(name, "share of steps at each value", chart)]
            if has_moves:
                moves = own.moves[:, column], logged.moves[:, column]
                chart = histogram_chart(*moves, "size of the move")
                figures.append(figure(name, "moves from step to step", chart))
            yield tag("div.charts", tables[column], figures)
        if rest := [tables[column] for column in amounts[len(drawn) :]]:
            yield tag("div.charts", rest)

    def _amounts_table(self, column: int, has_moves: bool) -> Markup:
        both = self._usage, self._log.usage
        own, logged = (one.values[:, column] for one in both)
        step = np.ptp(np.r_[own, logged]) / 100
        rows = [
            ["Range", *ranges(*((one.min(), one.max()) for one in (own, logged)))],
            ["90% of the time", *ranges(*(np.quantile(one, BAND[::2]) for one in (own, logged)))],
            ["Mean", *numbers_to(step, [own.mean(), logged.mean()])],
            ["Beyond the log", f"{self._actions_beyond[column]:.1%}", ""],
        ]
        if has_moves:
            moves = [one.moves[:, column] for one in both]
            rows += [
                ["Steps that move it", *(f"{one.switching[column]:.0%}" for one in both)],
                ["Mean move", *three_digits(*(one.mean() for one in moves))],
                ["Largest move", *three_digits(*(one.max() for one in moves))],
            ]
        return number_table(rows, [self._actuators.names[column], "Policy", "Log"])

    def _choices_table(self, column: int, has_moves: bool) -> Markup:
        both, palette = (self._usage, self._log.usage), self._palettes[column]
        summaries = (self._actuators.summary(column, one.values[:, column]) for one in both)
        shares = [palette.grouped(summary) for summary in summaries]
        rows: list[list[Content]] = [
            [key(colour, name), *(f"{one[place]:.1%}" for one in shares)]
            for place, (name, colour) in enumerate(zip(palette.names, palette.colours, strict=True))
        ]
        if has_moves:
            rows.append(
                ["Switches in 100 steps", *(f"{100 * x.switching[column]:.1f}" for x in both)]
            )
        return number_table(rows, [self._actuators.names[column], "Policy", "Log"])

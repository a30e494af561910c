"""The plots of a dataset's report: its outcomes, its actions, and a few of its episodes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rbtool.analysis.drawing import as_svg, page_style, short_names
from rbtool.analysis.episodes import walk
from rbtool.analysis.sample import as_vectors
from rbtool.analysis.summary import Summary, is_discrete
from rbtool.data.action_parts import labels_of
from rbtool.data.dataset import Dataset
from rbtool.data.spaces import leaf_spaces
from rbtool.data.statistics import histogram
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    dotted,
    fields_under,
    take_rows,
)

_MOST_PANELS = 8
_PANELS_ACROSS = 4
_MOST_BARS = 12
_MOST_DOTS = 3000
_MOST_STEPS, _MOST_STEPS_WITH_PICTURES = 400, 48
_FRAMES = 6
_SMALLEST_PICTURE_SIDE = 12
_ORANGE, _BLUE, _GREEN = "#d1603d", "#3b7dd8", "#2e9e6b"


class Plot(NamedTuple):
    title: str
    svg: bytes


class _ThinnedEpisode(NamedTuple):
    """Every `stride`-th step of an episode."""

    number: int
    stride: int
    steps: Steps


def draw_plots(dataset: Dataset, summary: Summary) -> list[Plot]:
    with page_style():
        plots = [*_plot_outcomes(summary), *_plot_actions(summary)]
        if len(summary.episodes.lengths):
            pictures = _picture_keys(summary)
            most_steps = _MOST_STEPS_WITH_PICTURES if pictures else _MOST_STEPS
            examples = _read_examples(dataset, summary, most_steps)
            plots += _plot_signals(summary, examples)
            plots += [_plot_frames(key, examples) for key in pictures[:2]]
    return plots


def _plot_outcomes(summary: Summary) -> Iterator[Plot]:
    episodes, rewards = summary.episodes, as_vectors(summary.sample.steps, REWARD)
    returns = episodes.returns[episodes.finished]
    outcomes = {
        "Return": returns,
        "Length": episodes.lengths[episodes.finished],
        _sampled("Reward", summary): np.zeros(0) if rewards is None else rewards.ravel(),
    }
    outcomes = {name: values for name, values in outcomes.items() if np.isfinite(values).any()}
    if not outcomes:
        return
    has_returns = "Return" in outcomes
    figure, panels = _new_figure(len(outcomes) + has_returns)
    for axes, (name, values) in zip(panels, outcomes.items(), strict=False):
        _draw_histogram(axes, name, values)
    if has_returns:
        shown, unit = np.arange(0, len(returns), len(returns) // 1000 + 1), _unit(returns)
        panels[-1].plot(shown, returns[shown] / unit, ".", markersize=3, color=_BLUE)
        panels[-1].set_title(_in_units("Return, episode by episode", unit))
        panels[-1].locator_params("x", integer=True, min_n_ticks=1)
    yield Plot("Returns, lengths and rewards", as_svg(figure))


def _plot_actions(summary: Summary) -> Iterator[Plot]:
    """Draw a histogram of each action, and a single action also against the first observations."""
    actions, space = as_vectors(summary.sample.steps, ACTION), summary.metadata.action_space
    if actions is None:
        return
    names = _column_names(summary, ACTION)[:_MOST_PANELS]
    state_names = _column_names(summary, OBSERVATION)[:3] if len(names) == 1 else []
    figure, panels = _new_figure(len(names) + len(state_names))
    leaves = {} if space is None else leaf_spaces(space)
    cells = [
        (key, cell, values.size)
        for key, rows in fields_under(summary.sample.steps, ACTION).items()
        if (values := as_vectors({ACTION: rows[:1]}, ACTION)) is not None
        for cell in range(values.size)
    ]
    for column, (name, (key, cell, size)) in enumerate(zip(names, cells, strict=False)):
        axes, leaf = panels[column], leaves.get(key)
        _draw_histogram(axes, _sampled(name, summary), actions[:, column])
        for bound in (np.ravel(getattr(leaf, side, ())) for side in ("low", "high")):
            if len(bound) == size and abs(bound[cell]) < 1e30:
                line = float(bound[cell]) / _unit(actions[:, column])
                axes.axvline(line, color="grey", linestyle="--")
        labels = labels_of(summary.metadata.action_labels, key)
        if labels and len(labels) <= _MOST_BARS and is_discrete(summary, ACTION + key):
            axes.set_xticks(np.arange(len(labels)) + getattr(leaf, "start", 0), short_names(labels))

    states = as_vectors(summary.sample.steps, OBSERVATION, slice(_MOST_DOTS))
    for column, name in enumerate(state_names):
        assert states is not None
        across, up = states[:, column], actions[:_MOST_DOTS, 0]
        points = across / _unit(across), up / _unit(up)
        panels[1 + column].plot(*points, ".", markersize=2, alpha=0.3, rasterized=True)
        titles = _in_units(names[0], _unit(up)), _in_units(name, _unit(across))
        panels[1 + column].set_title(" against ".join(titles))
    yield Plot("Action coverage", as_svg(figure))


def _read_examples(dataset: Dataset, summary: Summary, most_steps: int) -> list[_ThinnedEpisode]:
    """Read the episodes of lowest, median and highest return, among the finished ones if any."""
    episodes = summary.episodes
    candidates = np.flatnonzero(episodes.finished | ~episodes.finished.any())
    ranked = candidates[np.argsort(episodes.returns[candidates], kind="stable")].tolist()
    picked = (ranked[0], ranked[len(ranked) // 2], ranked[-1])
    strides = {number: math.ceil(episodes.lengths[number] / most_steps) for number in picked}
    parts: dict[int, list[Steps]] = {number: [] for number in strides}
    for chunk in walk(dataset):
        assert chunk.links is not None
        for number, stride in strides.items():
            is_shown = (chunk.links.episodes == number) & (chunk.links.positions % stride == 0)
            if is_shown.any():
                parts[number].append(take_rows(chunk.steps, is_shown))
    return [_ThinnedEpisode(one, strides[one], concatenate(parts[one])) for one in strides]


def _plot_signals(summary: Summary, examples: list[_ThinnedEpisode]) -> Iterator[Plot]:
    """Draw the reward, up to two actions and as many observations as fit, step by step."""
    names = {root: _column_names(summary, root) for root in (OBSERVATION, ACTION, REWARD)}
    names[ACTION], names[REWARD] = names[ACTION][:2], names[REWARD][:1]
    names[OBSERVATION] = names[OBSERVATION][: _MOST_PANELS - len(names[ACTION] + names[REWARD])]
    shown = [(root, column, name) for root in names for column, name in enumerate(names[root])]
    if not shown:
        return
    labels = []
    for example in examples:
        total = summary.episodes.returns[example.number]
        suffix = f", return {total:.4g}" if np.isfinite(total) else ""
        labels.append(f"Episode {example.number}{suffix}")

    figure, panels = _new_figure(len(shown))
    for axes, (root, column, name) in zip(panels, shown, strict=True):
        vectors = (as_vectors(example.steps, root) for example in examples)
        lines = [values[:, column] for values in vectors if values is not None]
        unit = max(map(_unit, lines))
        axes.set_title(_in_units(name, unit))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        for example, values, color in zip(examples, lines, (_ORANGE, _BLUE, _GREEN), strict=False):
            positions = example.stride * np.arange(len(values))
            marker = "." if len(values) == 1 else ""
            axes.plot(positions, values / unit, color=color, linewidth=1, marker=marker)
    figure.legend(panels[0].lines, labels, loc="outside lower center", ncols=3)
    yield Plot("The episodes of lowest, median and highest return, step by step", as_svg(figure))


def _plot_frames(key: Key, examples: list[_ThinnedEpisode]) -> Plot:
    figure = Figure(figsize=(11, 2 * len(examples)), layout="constrained")
    grid: Any = figure.subplots(len(examples), _FRAMES, squeeze=False)
    for row, (number, stride, steps) in zip(grid, examples, strict=True):
        picks = np.linspace(0, count_rows(steps) - 1, _FRAMES).round().astype(int)
        for axes, pick in zip(row, picks, strict=True):
            axes.imshow(_as_image(steps[key][pick]), cmap="gray", interpolation="nearest")
            prefix = f"Episode {number}, " if axes is row[0] else ""
            axes.set_title(f"{prefix}step {pick * stride}")
            axes.axis("off")
    return Plot(f"Frames of '{dotted(key)}'", as_svg(figure))


def _picture_keys(summary: Summary) -> list[Key]:
    return [
        OBSERVATION + key
        for key, field in summary.fields_under(OBSERVATION).items()
        if field.numeric and sum(side >= _SMALLEST_PICTURE_SIDE for side in field.shape) >= 2
    ]


def _as_image(frame: Array) -> Array:
    """Return the latest picture of a stack, with any colours along its last axis."""
    while frame.ndim > 3:
        frame = frame[-1]
    if frame.ndim == 3:
        frame = np.moveaxis(frame, np.argmin(frame.shape), -1)
        frame = frame if frame.shape[-1] == 3 else frame[..., -1]
    if frame.dtype == np.uint8:
        return frame
    values = np.nan_to_num(frame.astype(np.float64)) / 2  # Halving keeps the range finite.
    return (values - values.min()) / (np.ptp(values) or 1)


def _draw_histogram(axes: Any, title: str, values: Array) -> None:
    unit = _unit(values)
    values = values[np.isfinite(values)] / unit
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        value = float(distinct[0])
        room = max(1.0, abs(value))
        axes.bar(value, counts, room / 10, color=_BLUE)
        axes.update_datalim([(value - room, 0), (value + room, 0)])
        title = f"{title}: always {value * unit:.6g}"
        axes.xaxis.set_ticks([value], [f"{value * unit:.6g}"])
    else:
        title = _in_units(title, unit)
        if (distinct == np.floor(distinct)).all():
            axes.locator_params("x", integer=True)
        if 0 < len(distinct) <= _MOST_BARS and (np.diff(distinct) == 1).all():
            axes.bar(distinct, counts, 0.7, color=_BLUE)
        else:
            axes.stairs(*histogram(values, 30), fill=True, color=_BLUE)
    axes.locator_params("y", integer=True)
    axes.set_title(title)


def _column_names(summary: Summary, root: Key) -> list[str]:
    """Name the columns that `as_vectors` gives, by the data's own names if it has them."""
    names = []
    for key, rows in fields_under(summary.sample.steps, root).items():
        if (values := as_vectors({root: rows[:1]}, root)) is not None:
            name = "reward" if root == REWARD else dotted(key or root)
            names += [f"{name}[{n}]" for n in range(values.size)] if values.size > 1 else [name]
    metadata = summary.metadata
    recorded = {OBSERVATION: metadata.observation_names, ACTION: metadata.action_names}.get(root)
    return short_names(recorded if recorded and len(recorded) == len(names) else names)


def _sampled(title: str, summary: Summary) -> str:
    return f"{title}, sampled" if len(summary.sample.rows) < summary.steps else title


def _unit(values: Array) -> float:
    """Return 1, or a power of ten for values so large that Matplotlib's axes would overflow."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return 10.0 ** math.floor(math.log10(largest)) if float(largest) > 1e100 else 1.0


def _in_units(title: str, unit: float) -> str:
    return title if unit == 1 else f"{title} / {unit:.0e}"


def _new_figure(panels: int) -> tuple[Figure, list[Any]]:
    down = math.ceil(panels / _PANELS_ACROSS)
    figure = Figure(figsize=(11, 2.1 * down + 0.2), layout="constrained")
    return figure, [figure.add_subplot(down, _PANELS_ACROSS, n + 1) for n in range(panels)]

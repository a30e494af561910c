"""The pictures of a dataset's report."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from rbtool.analysis.checks.actions import is_discrete
from rbtool.analysis.episode_steps import ROW, thinned_episodes
from rbtool.analysis.summary import Summary
from rbtool.analysis.vectors import as_vectors
from rbtool.data.dataset import Dataset
from rbtool.data.statistics import histogram
from rbtool.data.steps import ACTION, OBSERVATION, REWARD, Array, Key, Steps, dotted, fields_under
from rbtool.wording import printable

MOST_PANELS = 8
_POINTS, _FRAMES = 400, 6
_COLOURS = ("#d1603d", "#3b7dd8", "#2e9e6b")
_STYLE: Any = {
    "text.parse_math": False,  # Names come from the file.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
}


class Plot(NamedTuple):
    title: str
    svg: bytes


def plots(dataset: Dataset, summary: Summary) -> list[Plot]:
    with rc_context(_STYLE), np.errstate(all="ignore"):
        return [*_outcomes(summary), *_actions(summary), *_trajectories(dataset, summary)]


def _outcomes(summary: Summary) -> Iterator[Plot]:
    episodes, rewards = summary.episodes, as_vectors(summary.sample.steps, REWARD)
    returns = episodes.returns[episodes.finished]
    found = {
        "Return": returns,
        "Length": episodes.lengths[episodes.finished],
        "Reward": np.zeros(0) if rewards is None else rewards.ravel(),
    }
    found = {name: values for name, values in found.items() if np.isfinite(values).any()}
    if found:
        figure, panels = _grid(len(found) + ("Return" in found))
        for axes, (name, values) in zip(panels, found.items(), strict=False):
            _histogram(axes, name, values)
        if "Return" in found:
            shown = np.arange(len(returns))[:: len(returns) // 1000 + 1]
            panels[-1].plot(shown, returns[shown], ".", markersize=3, color=_COLOURS[1])
            panels[-1].set_title("Return, episode by episode")
        yield _plot("Returns, lengths and rewards", figure)


def _actions(summary: Summary) -> Iterator[Plot]:
    actions, space = as_vectors(summary.sample.steps, ACTION), summary.metadata.action_space
    if actions is None:
        return
    names = _names(summary, ACTION)[:MOST_PANELS]
    states = as_vectors(summary.sample.steps, OBSERVATION)
    pairs = min(3, states.shape[1]) if states is not None and len(names) == 1 else 0
    figure, panels = _grid(len(names) + pairs)
    for number, (axes, name) in enumerate(zip(panels, names, strict=False)):
        _histogram(axes, name, actions[:, number])
        for bound in (np.ravel(getattr(space, side, ())) for side in ("low", "high")):
            if len(bound) == actions.shape[1] and abs(bound[number]) < 1e30:
                axes.axvline(bound[number], color="grey", linestyle="--")
    if (labels := summary.metadata.action_labels) and len(labels) <= 12 and is_discrete(summary):
        panels[0].set_xticks(np.arange(len(labels)) + getattr(space, "start", 0), _short(labels))
    for number, name in enumerate(_names(summary, OBSERVATION)[:pairs]):
        assert states is not None
        points = states[:3000, number], actions[:3000, 0]
        panels[1 + number].plot(*points, ".", markersize=2, alpha=0.3, rasterized=True)
        panels[1 + number].set_title(f"{names[0]} against {name}")
    yield _plot("Action coverage", figure)


def _trajectories(dataset: Dataset, summary: Summary) -> Iterator[Plot]:
    episodes = summary.episodes
    if not len(episodes.lengths):
        return
    candidates = np.flatnonzero(episodes.finished | ~episodes.finished.any())
    ranked = candidates[np.argsort(episodes.returns[candidates], kind="stable")].tolist()
    picked = list(dict.fromkeys(ranked[n] for n in (0, len(ranked) // 2, -1)))
    pictures = [
        key for key, field in summary.fields_under(OBSERVATION).items() if _is_picture(field)
    ]
    points = 48 if pictures else _POINTS
    found = thinned_episodes(dataset, picked, -(-episodes.lengths[picked] // points))
    labels = {
        number: f"Episode {number}"
        + (f", return {episodes.returns[number]:.4g}" * bool(np.isfinite(episodes.returns[number])))
        for number in picked
    }
    yield from _signals(summary, found, labels)
    for key in pictures[:2]:
        yield _frames(OBSERVATION + key, found)


def _signals(summary: Summary, found: dict[int, Steps], labels: dict[int, str]) -> Iterator[Plot]:
    shares = {OBSERVATION: MOST_PANELS - 3, ACTION: 2, REWARD: 1}
    names = {root: _names(summary, root) for root in shares}
    shares[OBSERVATION] += max(0, 3 - len(names[ACTION][:2]) - len(names[REWARD]))
    shown = [(root, *one) for root, most in shares.items() for one in enumerate(names[root][:most])]
    if not shown:
        return
    figure, panels = _grid(len(shown))
    for axes, (root, column, name) in zip(panels, shown, strict=True):
        axes.set_title(name)
        for colour, (number, steps) in zip(_COLOURS, found.items(), strict=False):
            if (values := as_vectors(steps, root)) is not None:
                axes.plot(steps[ROW], values[:, column], color=colour, label=labels[number], lw=1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    yield _plot("The episodes of lowest, median and highest return, step by step", figure)


def _frames(key: Key, found: dict[int, Steps]) -> Plot:
    figure = Figure(figsize=(11, 2 * len(found)), layout="constrained")
    grid: Any = figure.subplots(len(found), _FRAMES, squeeze=False)
    for row, (number, steps) in zip(grid, found.items(), strict=True):
        picks = np.linspace(0, len(steps[ROW]) - 1, _FRAMES).round().astype(int)
        for position, (axes, pick) in enumerate(zip(row, picks, strict=True)):
            axes.imshow(_as_image(steps[key][pick]), cmap="gray", interpolation="nearest")
            axes.set_title(f"Episode {number}, " * (position == 0) + f"step {steps[ROW][pick]}")
            axes.axis("off")
    return _plot(f"Frames of '{dotted(key)}'", figure)


def _is_picture(field: Any) -> bool:
    return field.numeric and len(field.shape) > 1 and sorted(field.shape)[-2] >= 12


def _as_image(frame: Array) -> Array:
    """The latest of a stack, with any colours last."""
    while frame.ndim > 3:
        frame = frame[-1]
    if frame.ndim == 3:
        frame = np.moveaxis(frame, np.argmin(frame.shape), -1)
        frame = frame if frame.shape[-1] == 3 else frame[..., -1]
    if frame.dtype == np.uint8:
        return frame
    values = np.nan_to_num(frame.astype(np.float64))
    return (values - values.min()) / (np.ptp(values) or 1)


def _names(summary: Summary, root: Key) -> list[str]:
    """Of the values that `as_vectors` gives."""
    names = []
    for key, rows in fields_under(summary.sample.steps, root).items():
        if (values := as_vectors({root: rows[:1]}, root)) is not None:
            name = "reward" if root == REWARD else dotted(key or root)
            names += [name + f"[{n}]" * (values.size > 1) for n in range(values.size)]
    given = getattr(summary.metadata, f"{root[0]}_names", None)
    return _short(given if given and len(given) == len(names) else names)


def _short(names: Sequence[str]) -> list[str]:
    return [printable(name)[:28] for name in names]


def _grid(count: int) -> tuple[Figure, list[Any]]:
    down = math.ceil(count / 4)
    figure = Figure(figsize=(11, 2.1 * down + 0.2), layout="constrained")
    return figure, [figure.add_subplot(down, 4, n + 1) for n in range(count)]


def _histogram(axes: Any, title: str, values: Array) -> None:
    counts, edges = histogram(values, 30)
    axes.stairs(counts, edges, fill=True, color=_COLOURS[1])
    axes.set_title(title)


def _plot(title: str, figure: Figure) -> Plot:
    content = io.BytesIO()
    figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
    return Plot(title, content.getvalue())

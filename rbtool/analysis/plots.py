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
        _of_sample("Reward", summary): np.zeros(0) if rewards is None else rewards.ravel(),
    }
    found = {name: values for name, values in found.items() if np.isfinite(values).any()}
    if found:
        figure, panels = _grid(len(found) + ("Return" in found))
        for axes, (name, values) in zip(panels, found.items(), strict=False):
            _histogram(axes, name, values)
        if "Return" in found:
            shown = np.arange(len(returns))[:: len(returns) // 1000 + 1]
            unit = _unit(returns)
            panels[-1].plot(shown, returns[shown] / unit, ".", markersize=3, color=_COLOURS[1])
            panels[-1].set_title(_in_units("Return, episode by episode", unit))
            panels[-1].locator_params("x", integer=True, min_n_ticks=1)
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
        _histogram(axes, _of_sample(name, summary), actions[:, number])
        for bound in (np.ravel(getattr(space, side, ())) for side in ("low", "high")):
            if len(bound) == actions.shape[1] and abs(bound[number]) < 1e30:
                line = float(bound[number]) / _unit(actions[:, number])
                axes.axvline(line, color="grey", linestyle="--")
    if (labels := summary.metadata.action_labels) and len(labels) <= 12 and is_discrete(summary):
        panels[0].set_xticks(np.arange(len(labels)) + getattr(space, "start", 0), _short(labels))
    for number, name in enumerate(_names(summary, OBSERVATION)[:pairs]):
        assert states is not None
        across, up = states[:3000, number], actions[:3000, 0]
        points = across / _unit(across), up / _unit(up)
        panels[1 + number].plot(*points, ".", markersize=2, alpha=0.3, rasterized=True)
        titles = _in_units(names[0], _unit(up)), _in_units(name, _unit(across))
        panels[1 + number].set_title(" against ".join(titles))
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
        each = {number: as_vectors(steps, root) for number, steps in found.items()}
        lines = {number: one[:, column] for number, one in each.items() if one is not None}
        unit = max(map(_unit, lines.values()))
        axes.set_title(_in_units(name, unit))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        for colour, (number, values) in zip(_COLOURS, lines.items(), strict=False):
            style = {"color": colour, "lw": 1, "marker": "." * (len(values) == 1)}
            axes.plot(found[number][ROW], values / unit, label=labels[number], **style)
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
    values = np.nan_to_num(frame.astype(np.float64)) / 2  # So that the range cannot overflow.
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


def _of_sample(title: str, summary: Summary) -> str:
    return f"{title}, sampled" if len(summary.sample.rows) < summary.steps else title


def _short(names: Sequence[str]) -> list[str]:
    return [printable(name)[:28] for name in names]


def _grid(count: int) -> tuple[Figure, list[Any]]:
    down = math.ceil(count / 4)
    figure = Figure(figsize=(11, 2.1 * down + 0.2), layout="constrained")
    return figure, [figure.add_subplot(down, 4, n + 1) for n in range(count)]


def _histogram(axes: Any, title: str, values: Array) -> None:
    unit = _unit(values)
    values = values[np.isfinite(values)] / unit
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        value = float(distinct[0])
        room = max(1.0, abs(value))
        axes.bar(value, counts, room / 10, color=_COLOURS[1])
        axes.update_datalim([(value - room, 0), (value + room, 0)])
        title = f"{title}: always {value * unit:.6g}"
        axes.xaxis.set_ticks([value], [f"{value * unit:.6g}"])
    else:
        title = _in_units(title, unit)
        if (distinct == np.floor(distinct)).all():
            axes.locator_params("x", integer=True)
        if len(distinct) and np.ptp(distinct) < 12 and (np.diff(distinct) == 1).all():
            axes.bar(distinct, counts, 0.7, color=_COLOURS[1])
        else:
            axes.stairs(*histogram(values, 30), fill=True, color=_COLOURS[1])
    axes.locator_params("y", integer=True)
    axes.set_title(title)


def _unit(values: Array) -> float:
    """Matplotlib's axes overflow near the largest floats, so those are drawn in a power of ten."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return 10.0 ** math.floor(math.log10(largest)) if float(largest) > 1e100 else 1.0


def _in_units(title: str, unit: float) -> str:
    return title if unit == 1 else f"{title} / {unit:.0e}"


def _plot(title: str, figure: Figure) -> Plot:
    content = io.BytesIO()
    figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
    return Plot(title, content.getvalue())

"""The page's charts. Each is one small picture, so that they can rearrange to fit a screen.

Titles and legends are left to the page, where they wrap. The policy's lines are always blue, and
the log's are always grey.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rbtool.analysis.drawing import as_svg, short_names
from rbtool.data.steps import Array
from rbtool.evaluation.page.actuators import MOST_LABELS, Curve
from rbtool.evaluation.phrases import numbers_to
from rbtool.logs.names import as_amounts

POLICY, LOG, SIMULATOR = "#1b63cf", "#848b98", "#0d8a62"
DASHED = "#c8501e"
"""The colour of a line to compare with, which is always dashed."""
LIMIT = "#b3261e"

_WIDTH, _HEIGHT, _BOTTOM, _TOP, _RIGHT, _LETTER = 3.6, 2.0, 0.42, 0.08, 0.16, 0.076
"""The sizes of a chart, of its margins and of a letter, in inches."""
_LETTERS_ACROSS, _MOST_WORDS_ACROSS = 34, 8
_BARS = 30
_ROUNDING = 1e-12
_BAND_OPACITY = 0.24
_CHOICES = ("#e6b422", "#7b52ab", "#2aa198", "#d1603d", "#8fbcec", "#4d6b2f", "#e58fb5", "#5a3d2b")
_OTHER_CHOICES = "#c9ccd2"


class Series(NamedTuple):
    """A line, with a band around it if `values` has the three columns of `BAND`."""

    points: Array
    values: Array
    colour: str
    terminates: bool = False
    """Whether its end gets a cross."""


class Palette(NamedTuple):
    """The colours of an action's labels. Rare ones may share the last."""

    names: list[str]
    colours: list[str]
    groups: Array
    """For each label, its place among those."""

    @classmethod
    def of(cls, labels: list[str], shares: Array) -> Self:
        count = len(labels)
        if count > MOST_LABELS:
            kept = np.sort(np.argsort(-shares, kind="stable")[: MOST_LABELS - 1])
            groups = np.full(count, len(kept))
            groups[kept] = range(len(kept))
            names = [*(labels[one] for one in kept), f"{count - len(kept)} others"]
            return cls(names, [*_CHOICES[: len(kept)], _OTHER_CHOICES], groups)
        colours = list(_CHOICES[:count])
        if count > 2 and (amounts := as_amounts(labels)):
            shades = colormaps["viridis_r"](np.linspace(0.03, 0.97, count))
            colours = [to_hex(shades[place]) for place in np.argsort(np.argsort(amounts))]
        return cls(labels, colours, np.arange(count))

    def grouped(self, shares: Array) -> Array:
        return shares @ np.eye(len(self.names))[self.groups]


def extent(*values: Array) -> tuple[float, float]:
    """Return the limits of an axis that holds all these values."""
    known = np.concatenate([one[np.isfinite(one)] for one in values])
    low, high = (float(known.min()), float(known.max())) if len(known) else (0.0, 0.0)
    margin = 0.04 * (high - low) if high - low > _ROUNDING * abs(high) else 0.1 * abs(high) or 1
    return low - margin, high + margin


def line_chart(
    lines: Sequence[Series],
    across: str,
    *,
    limits: tuple[float, float] | None = None,
    levels: Sequence[float] = (),
    bounds: Sequence[float] = (),
    unit: str = "",
    labels: Sequence[str] | None = None,
) -> bytes:
    """Draw lines over each other.

    Args:
        across: The name of the horizontal axis.
        levels: Heights to mark with dotted lines, if they are in view.
        bounds: The same for those of the schema's limits, which get solid lines.
        labels: The words for the horizontal positions, which then get dots and no lines.
    """
    limits = limits or extent(*(line.values for line in lines))
    ticks, numbers = _ticks(*limits)
    texts = [text + unit for text in numbers]
    figure, (axes,) = _frame([texts], across, *(line.points for line in lines), words=labels)
    axes.set_yticks(ticks, texts)
    axes.set_ylim(limits)
    axes.grid(axis="y", color="#eceef2")
    axes.set_axisbelow(True)
    for level in levels:
        axes.axhline(level, color="black", linestyle=":", linewidth=0.8)
    for bound in bounds:
        axes.axhline(bound, color=LIMIT, linewidth=1.0)
    for points, values, colour, terminates in lines:
        if labels:
            low, middle, high = values.T if values.ndim == 2 else [values] * 3
            beside = points + {LOG: -0.12, DASHED: 0.12}.get(colour, 0)
            axes.vlines(beside, low, high, color=colour, alpha=2 * _BAND_OPACITY, linewidth=4)
            axes.plot(beside, middle, "_" if colour == DASHED else "o", color=colour)
            continue
        style = {"color": colour, "linewidth": 1.0, "marker": "o" if len(points) == 1 else ""}
        if values.ndim == 2:
            low, values, high = values.T
            axes.fill_between(points, low, high, color=colour, alpha=_BAND_OPACITY, linewidth=0)
            style["linewidth"] = 1.5
        axes.plot(points, values, linestyle="--" if colour == DASHED else "-", **style)
        if terminates:
            axes.plot(points[-1], values[-1], "X", color=colour, markersize=8, clip_on=False)
    return as_svg(figure)


def share_chart(
    strips: Mapping[str, Curve], palette: Palette, across: str, labels: Sequence[str] | None = None
) -> bytes:
    """Draw the shares of an action's labels, stacked in a strip for each curve."""
    points = [curve.points for curve in strips.values()]
    figure, panels = _frame([name.split() for name in strips], across, *points, words=labels)
    all_edges = [_edges_around(one) for one in points]
    ends = min(one[0] for one in all_edges), max(one[-1] for one in all_edges)
    for axes, (name, curve), edges in zip(panels, strips.items(), all_edges, strict=True):
        tops = palette.grouped(curve.summaries).cumsum(axis=1)
        for top, colour in reversed(list(zip(tops.T, palette.colours, strict=True))):
            axes.stairs(top, edges, fill=True, color=colour, linewidth=0)
        axes.set_yticks([0.5], [name])
        axes.set(xlim=ends, ylim=(0, 1))
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
    return as_svg(figure)


def _edges_around(points: Array) -> Array:
    if len(points) == 1:
        return points + np.array([-0.5, 0.5])
    halves = np.diff(points) / 2
    return np.r_[points[0] - halves[0], points[:-1] + halves, points[-1] + halves[-1]]


def histogram_chart(own: Array, logged: Array, across: str) -> bytes:
    """Draw how often the policy and the log have each value."""
    low, high = min(own.min(), logged.min()), max(own.max(), logged.max())
    if high - low <= _ROUNDING * abs(high):
        low, high = extent(own)
    edges = np.linspace(low, high, _BARS + 1)
    shares = [100 * np.histogram(one, edges)[0] / len(one) for one in (logged, own)]
    top = 1.05 * max(one.max() for one in shares)
    ticks, texts = _ticks(0, top)
    figure, (axes,) = _frame([[f"{text}%" for text in texts]], across, edges)
    axes.set_yticks(ticks, [f"{text}%" for text in texts])
    axes.set_ylim(0, top)
    for share, colour in zip(shares, (LOG, POLICY), strict=True):
        axes.stairs(share, edges, fill=True, color=colour, alpha=_BAND_OPACITY)
        axes.stairs(share, edges, color=colour, linewidth=1.2)
    return as_svg(figure)


def _frame(
    texts: Sequence[Sequence[str]], across: str, *points: Array, words: Sequence[str] | None = None
) -> tuple[Figure, Sequence[Any]]:
    """Return panels over one horizontal axis, with room for the texts at the left of each."""
    letters = max([4, *(len(text) for own in texts for text in own)])
    left = min(0.16 + _LETTER * letters, _WIDTH / 2)
    margins = {
        "left": left / _WIDTH,
        "right": 1 - _RIGHT / _WIDTH,
        "bottom": _BOTTOM / _HEIGHT,
        "top": 1 - _TOP / _HEIGHT,
        "hspace": 0.12,
    }
    figure = Figure(figsize=(_WIDTH, _HEIGHT))
    panels = figure.subplots(len(texts), squeeze=False, gridspec_kw=margins)[:, 0]
    limits = extent(*points)
    are_whole = all((one == one.round()).all() for one in points)
    for parts in (6, 4, 3, 2, 1):
        ticks, labels = _ticks(*limits, parts, are_whole)
        if sum(len(label) + 2 for label in labels) <= _LETTERS_ACROSS:
            break
    if words:
        limits = min(one.min() for one in points) - 0.5, max(one.max() for one in points) + 0.5
        if limits[1] - limits[0] <= _MOST_WORDS_ACROSS:
            ticks = np.arange(limits[0] + 0.5, limits[1]).tolist()
        ticks = [tick for tick in ticks if limits[0] < tick < limits[1]]
        labels = short_names(
            [words[int(tick)] for tick in ticks], max(4, _LETTERS_ACROSS // max(1, len(ticks)))
        )
    for axes in panels:
        axes.set_xticks(*((ticks, labels) if axes is panels[-1] else [[]]))
        axes.set_xlim(limits)
        axes.tick_params(color=LOG)
        axes.spines[:].set_color(LOG)
    panels[-1].set_xlabel(short_names([across], _LETTERS_ACROSS)[0], labelpad=2)
    return figure, list(panels)


def _ticks(
    low: float, high: float, parts: int = 5, are_whole: bool = False
) -> tuple[list[float], list[str]]:
    """Return round values between the limits, each written in full and not as an offset."""
    unit = 1.0 if are_whole else 10.0 ** math.floor(math.log10(high - low))
    locator = MaxNLocator(parts, steps=[1, 2, 5, 10], integer=are_whole, min_n_ticks=1)
    found = unit * np.asarray(locator.tick_values(low / unit, high / unit))
    ticks = [float(tick) for tick in found if low <= tick <= high]
    return ticks, numbers_to(1.001 * (found[1] - found[0]), ticks)

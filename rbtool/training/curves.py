"""A run's learning curves as one picture."""

import io
import math
from pathlib import Path

from rbtool.data.files import replace_file
from rbtool.training.loggers import METRICS_FILE, read_metrics

CURVES_FILE = "curves.png"
_NOT_DRAWN = ("step", "frames", "eval_return_std", "eval_normalized_return")


def draw_curves(folder: Path, data_return: float | None) -> None:
    """A panel for each metric, the evaluations first."""
    from matplotlib.figure import Figure

    rows = read_metrics(folder / METRICS_FILE)
    names = [name for name in (rows[0] if rows else ()) if name not in _NOT_DRAWN]
    if not names:
        return
    names.sort(key=lambda name: name != "eval_return")
    across = min(3, len(names))
    down = math.ceil(len(names) / across)
    figure = Figure(figsize=(4.2 * across, 3 * down))
    figure.subplots_adjust(0.2 / across, 0.17 / down, 0.98, 1 - 0.11 / down, 0.28, 0.45)
    for position, name in enumerate(names, start=1):
        logged = [row for row in rows if row[name]]
        steps, values = ([float(row[column]) for row in logged] for column in ("step", name))
        axes = figure.add_subplot(down, across, position)
        axes.plot(steps, values, marker="." if len(steps) < 30 else "")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("updates")
        axes.locator_params(nbins=5)
        if name == "eval_return" and data_return is not None:
            axes.axhline(data_return, color="grey", linestyle="--", label="the data's mean")
            axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    replace_file(folder / CURVES_FILE, picture.getvalue())

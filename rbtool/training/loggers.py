"""Where a run's metrics go: a CSV table, TensorBoard or a user's logger, and a picture."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from rbtool.data.files import replace_file, require_inside
from rbtool.errors import InputError, missing_extra

METRICS_FILE = "metrics.csv"
CURVES_FILE = "curves.png"
TENSORBOARD_FOLDER = "tensorboard"
_NOT_DRAWN = ("step", "frames", "eval_return_std", "eval_normalized_return")


@runtime_checkable
class Logger(Protocol):
    """What training needs of a logger.

    Its class is built from its own options, and from `folder` and `start` if it takes those.
    `folder` is the run's. `start` is the first step that may be logged: above 0, the run is being
    resumed, and anything logged from that step on is void. A `close` method is called if it exists.
    """

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


class CsvLogger:
    """Writes a row for each logged step. A cell is empty where that step has no such metric."""

    def __init__(self, folder: Path, start: int = 0) -> None:
        self.path = folder / METRICS_FILE
        self._columns: list[str] = []
        if self.path.exists():
            self._rewrite([row for row in read_metrics(self.path) if int(row["step"]) < start])

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {"step": str(step)} | {name: _cell(value) for name, value in metrics.items()}
        if row.keys() <= set(self._columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        else:
            self._rewrite([*read_metrics(self.path), row])

    def _rewrite(self, rows: Sequence[Mapping[str, str]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        replace_file(self.path, text.getvalue().encode())


def read_metrics(path: Path) -> list[dict[str, str]]:
    """Return the rows that a `CsvLogger` wrote, without a last one that a kill cut short."""
    content = require_inside(path.parent, path).read_bytes() if path.is_file() else b""
    try:
        rows = list(csv.DictReader(io.StringIO(content[: content.rfind(b"\n") + 1].decode(), None)))
        for row in rows:
            _require_numbers(row)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(
            f"{path} is damaged: it is no table of numbers by step. Correct it, or delete it."
        ) from error
    return rows


def _require_numbers(row: Mapping[str, str]) -> None:
    int(row["step"])
    for cell in row.values():
        if cell != "":
            float(cell)


def _cell(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


class TensorBoardLogger:
    """Writes TensorBoard's events into a subfolder of the run."""

    def __init__(self, folder: Path, start: int = 0) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise missing_extra("logger=tensorboard", "tensorboard") from error
        self._writer = SummaryWriter(folder / TENSORBOARD_FOLDER, purge_step=start or None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def draw_curves(folder: Path, data_return: float | None) -> None:
    """Draw a run's metrics as one picture, with a panel for each and the return first."""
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

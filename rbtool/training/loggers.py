"""Where a run's metrics go."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from rbtool.data.files import replace_file, require_inside
from rbtool.errors import InputError, missing_extra

METRICS_FILE = "metrics.csv"
TENSORBOARD_FOLDER = "tensorboard"


@runtime_checkable
class Logger(Protocol):
    """A class that is built from its own options, and any of these that it takes.

    `folder` is the run's. `start` is the first step that may be logged: above 0, the run is being
    resumed, and anything logged from that step on is void. A `close` method is called if it exists.
    """

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


class CsvLogger:
    """One row for each logged step. A cell is empty where that step has no such metric."""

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
    """The rows of a `CsvLogger`, without one that a kill has cut short."""
    content = require_inside(path.parent, path).read_bytes() if path.is_file() else b""
    try:
        rows = list(csv.DictReader(io.StringIO(content[: content.rfind(b"\n") + 1].decode(), None)))
        for row in rows:
            int(row["step"]), [float(cell) for cell in row.values() if cell != ""]
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(
            f"{path} is damaged: it is no table of numbers by step. Correct it, or delete it."
        ) from error
    return rows


def _cell(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


class TensorBoardLogger:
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

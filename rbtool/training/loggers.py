"""Where a run's metrics go: a CSV table, TensorBoard, W&B or a user's logger, and a picture."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from rbtool.data.files import (
    REPLACEMENT_FOLDER,
    RUN_FILE,
    make_folder,
    replace_file,
    require_inside,
)
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.options import PathArgument, as_path

METRICS_FILE = "metrics.csv"
CURVES_FILE = "curves.png"
TENSORBOARD_FOLDER = "tensorboard"
WANDB_ID_FILE = "wandb-id.txt"
_NOT_DRAWN = ("step", "frames", "eval_return_std", "eval_normalized_return")


@runtime_checkable
class Logger(Protocol):
    """What training needs of a logger.

    Its class is built from its own options, and from `folder` and `start` if it takes those.
    `folder` is the run's. `start` is the first step that may be logged: above 0, the run is being
    resumed, and anything logged from that step on is void.

    Two more methods are called if they exist. `log_config(config)` gets the run's config as it is
    saved, before any metrics. `close()` is called at the end, unless the user made the logger.
    """

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


class CsvLogger:
    """Writes a row for each logged step. A cell is empty where that step has no such metric."""

    def __init__(self, folder: PathArgument, start: int = 0) -> None:
        self.path = as_path("folder", folder) / METRICS_FILE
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

    def __init__(self, folder: PathArgument, start: int = 0) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise missing_extra("logger=tensorboard", "tensorboard") from error
        events = as_path("folder", folder) / TENSORBOARD_FOLDER
        self._writer = SummaryWriter(events, purge_step=start or None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WandbLogger:
    """Logs to Weights & Biases, against the metric `step`. The options are those of `wandb.init`.

    The run's folder keeps the W&B run's id, so that a resumed run goes on as the same one.
    """

    def __init__(
        self,
        folder: PathArgument,
        start: int = 0,
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        try:
            import wandb
        except ImportError as error:
            raise missing_extra("logger=wandb", "wandb") from error
        self._folder, self._has_logged = as_path("folder", folder).absolute(), False
        earlier_id = self._saved_id() if start else None
        out = self._folder.parent if self._folder.name == REPLACEMENT_FOLDER else self._folder
        try:
            self._run = wandb.init(
                project=project,
                entity=entity,
                name=name or (f"{group}/{out.name}" if group == out.parent.name else out.name),
                group=group,
                tags=list(tags) or None,
                mode=mode,
                id=earlier_id,
                resume="allow" if earlier_id else None,
                reinit="create_new",  # A run that the caller has open is left alone.
                settings=wandb.Settings(console="off"),  # Output may quote a variable's value.
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"W&B did not start: {one_line(error).rstrip('.')}. Check the logger's keys and "
                "`wandb login`, or pass logger.mode=offline."
            ) from error
        # W&B's own step never goes back, so it would drop the rows that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(dict(config), allow_val_change=True)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._has_logged:
            make_folder(self._folder)
            replace_file(self._folder / WANDB_ID_FILE, self._run.id.encode())
            self._has_logged = True
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        record = self._folder / RUN_FILE
        has_failed = record.is_file() and json.loads(record.read_bytes())["status"] == "failed"
        self._run.finish(exit_code=int(has_failed))

    def _saved_id(self) -> str | None:
        file = require_inside(self._folder, self._folder / WANDB_ID_FILE)
        if not file.is_file():
            return None
        saved = file.read_text("ascii", "replace").strip()
        if not re.fullmatch(r"[\w-][\w.-]{0,127}", saved):
            raise InputError(f"{file} holds no W&B id. Delete it, to go on as a new W&B run.")
        return saved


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

"""Scenarios in which `rbtool convert` writes a target of each kind."""

from dataclasses import dataclass
from pathlib import Path

from rbtool.cli.main import run
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.jobs.convert import ConvertTarget
from scripts.fault_campaign.clock import ENV_ID, EPISODE_STEPS, check_rows
from scripts.fault_campaign.scenarios.base import Scenario, read_rows, require_strict, succeed

_OLD, _NEW = 10 * EPISODE_STEPS, 2 * 40 * EPISODE_STEPS


@dataclass
class Convert(Scenario):
    name: str
    target: Path
    to: str
    overwrite: bool = True
    source: str = "new"

    family = "convert"
    saves = (
        ConvertTarget._write_buffer,
        ConvertTarget._write_foreign,
        ConvertTarget.publish,
        FolderWriter.commit,
    )

    def prepare(self) -> None:
        # Two environments interleave their episodes, which convert must then put in order.
        collect = f"collect env.id={ENV_ID} collector.total_frames="
        succeed(f"{collect}{_NEW} env.num_envs=2 out=new")
        if self.source != "new":
            succeed(f"convert new {self.source}")
        if self.overwrite:
            succeed(f"{collect}{_OLD} seed=1 out=old")
            succeed(f"convert old {self.target} --to {self.to}")

    def act(self) -> int:
        return run(self._line(self.overwrite).split())

    def progress(self) -> int:
        return int(self._rows() == _NEW)

    def check(self, saves: int, is_finished: bool) -> None:
        rows = self._rows()
        assert rows == _NEW or (rows == _OLD * self.overwrite and not is_finished), f"{rows} rows"
        if rows:
            require_strict(self.target)

    def go_on(self) -> None:
        succeed(self._line(overwrite=bool(self._rows())))
        self.check(0, is_finished=True)

    def _rows(self) -> int:
        if not (self.target / MANIFEST_FILE if self.to == "rbtool" else self.target).exists():
            return 0
        return sum(map(len, check_rows(read_rows(self.target)).values()))

    def _line(self, overwrite: bool) -> str:
        return f"convert {self.source} {self.target} --to {self.to}" + " --overwrite" * overwrite


SCENARIOS = [
    Convert("convert-new", Path("out"), "rbtool", overwrite=False, source="new.parquet"),
    Convert("convert-overwrite", Path("out"), "rbtool"),
    Convert("convert-minari", Path("out-v0"), "minari"),
    Convert("convert-torchrl", Path("out"), "torchrl"),
    Convert("convert-d4rl", Path("out.hdf5"), "d4rl"),
    Convert("convert-parquet", Path("out.parquet"), "parquet"),
]

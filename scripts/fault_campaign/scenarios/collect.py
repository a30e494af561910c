"""Scenarios in which `rbtool collect` writes a new buffer, appends to one or replaces one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rbtool import ReplayBuffer
from rbtool.cli.main import run
from rbtool.config.earlier_runs import saved_config
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.files import CONFIG_FILE, REPLACEMENT_FOLDER
from scripts.fault_campaign.clock import ENV_ID, check_rows
from scripts.fault_campaign.scenarios.base import OUT, Scenario, read_rows, require_strict, succeed

_BEFORE, _FRAMES, _AFTER = 40, 200, 30


@dataclass
class Collect(Scenario):
    name: str
    options: str = ""
    onto: Literal["append"] | None = None
    max_size: int | None = None
    collector: str = "collector=single"

    family = "collect"
    saves = (FolderWriter.commit,)

    def __post_init__(self) -> None:
        self.is_slow = "single" not in self.collector
        self._earlier: dict[int, range] = {}

    def prepare(self) -> None:
        if self.onto:
            succeed(self._line(_BEFORE, "seed=1"))
            self._earlier = _spans()

    def act(self) -> int:
        onto = f"{self.onto}=true" if self.onto else ""
        return run(self._line(_FRAMES, f"seed=2 {self.collector} {onto}").split())

    def progress(self) -> int:
        return sum(span.stop for stream, span in _spans().items() if stream not in self._earlier)

    def check(self, saves: int, is_finished: bool) -> None:
        frames = self.progress()
        assert frames >= saves and (frames == _FRAMES or not is_finished), f"{frames} steps saved"
        self._require_rows(_BEFORE * bool(self.onto) + frames)

    def go_on(self) -> None:
        before = _spans()
        succeed(self._line(_AFTER, "seed=3 append=true"))
        after = _spans()
        assert [span for stream, span in after.items() if stream not in before] == [range(_AFTER)]
        assert all(after[stream].stop == before[stream].stop for stream in before.keys() & after)
        self._require_rows(sum(map(len, before.values())) + _AFTER)

    def _require_rows(self, written: int) -> None:
        spans, rows = _spans(), min(written, self.max_size or written)
        assert sum(map(len, spans.values())) == rows, f"{spans} is not {rows} rows"
        assert self.max_size or not any(span.start for span in spans.values())
        if rows:
            require_strict(OUT)
            assert len(ReplayBuffer.load(OUT).sample(8)) == 8

    def _line(self, frames: int, more: str) -> str:
        return (
            f"collect env.id={ENV_ID} out={OUT} commit_seconds=0 collector.frames_per_batch=50 "
            f"collector.total_frames={frames} storage.max_size={self.max_size or 'null'} "
            f"{self.options} {more}"
        )


class Overwrite(Collect):
    """The old rows stay, with their config, until the new ones are whole."""

    saves = (FolderWriter.commit, FolderWriter.promote)

    def prepare(self) -> None:
        succeed(self._line(_BEFORE, "seed=1"))
        self._earlier = _spans()

    def act(self) -> int:
        return run(self._line(_FRAMES, "seed=2 overwrite=true").split())

    def progress(self) -> int:
        return super().progress() or sum(map(len, _spans(OUT / REPLACEMENT_FOLDER).values()))

    def check(self, saves: int, is_finished: bool) -> None:
        is_replaced = _spans() != self._earlier
        assert is_replaced or not is_finished, "the old rows are still there"
        self._require_rows(_FRAMES if is_replaced else _BEFORE)
        if (OUT / CONFIG_FILE).exists():
            seed = saved_config(OUT)["seed"]
            assert seed == (2 if is_replaced else 1), "the config is that of other rows"
        else:
            assert self.progress() == _FRAMES and not is_finished, "the config is gone"

    def go_on(self) -> None:
        succeed(self._line(_AFTER, "seed=3 overwrite=true"))
        self._require_rows(_AFTER)


def _spans(folder: Path = OUT) -> dict[int, range]:
    return check_rows(read_rows(folder)) if (folder / MANIFEST_FILE).exists() else {}


_PIXELS = "+env.kwargs.pixels=true"
SCENARIOS = [
    Collect("collect-new"),
    Collect("collect-append", onto="append"),
    Overwrite("collect-overwrite"),
    Collect("collect-ring", "storage=memmap", onto="append", max_size=70),
    Collect("collect-prioritized", "sampler=prioritized", onto="append", max_size=120),
    Collect("collect-pixels", _PIXELS, onto="append"),
    Collect("collect-compressed", f"{_PIXELS} storage=compressed", onto="append", max_size=120),
    Collect("collect-workers", collector="collector=async collector.num_workers=2"),
]

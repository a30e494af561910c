"""A training run's folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from rbtool.agents.policy_file import FINAL_POLICY_FILE
from rbtool.data.files import CONFIG_FILE, PARTIAL_SUFFIX, replace_file
from rbtool.errors import InputError

RUN_FILE = "run.json"
METRICS_FILE = "metrics.csv"
FORMAT = "rbtool-run"
VERSION = 1
_FILES = (FINAL_POLICY_FILE, METRICS_FILE, CONFIG_FILE, RUN_FILE)


def holds_run(folder: Path) -> bool:
    try:
        record = json.loads((folder / RUN_FILE).read_bytes())
        is_run, is_newer = record["format"] == FORMAT, record["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError):
        return False
    if is_run and is_newer:
        raise InputError(
            f"{folder / RUN_FILE} has format version {record['version']}, and this rbtool reads up "
            f"to version {VERSION}. Upgrade rbtool."
        )
    return is_run


class RunFolder:
    """Where the run replaces an earlier policy, it works in a subfolder until it has its own."""

    def __init__(self, out: Path, facts: dict[str, Any]) -> None:
        self.out, self._facts = out, facts
        replacing = (out / FINAL_POLICY_FILE).exists()
        self.working = out / f"new{PARTIAL_SUFFIX}" if replacing else out
        self.discard()
        self.working.mkdir(exist_ok=True)
        self.record("running", 0)

    def record(
        self, status: Literal["running", "finished", "interrupted", "failed"], updates: int
    ) -> None:
        record = {"format": FORMAT, "version": VERSION, "status": status, "updates": updates}
        replace_file(self.working / RUN_FILE, json.dumps(record | self._facts, indent=1).encode())

    def promote(self) -> None:
        """Let this run's files take the place of the earlier run's."""
        if self.working != self.out:
            for name in _FILES:
                if (self.working / name).exists():
                    (self.working / name).replace(self.out / name)
                else:
                    (self.out / name).unlink(missing_ok=True)
            self.discard()

    def discard(self) -> None:
        """Delete what a run wrote in the working folder, and nothing else."""
        for name in _FILES:
            (self.working / name).unlink(missing_ok=True)
        if self.working != self.out:
            with suppress(OSError):
                self.working.rmdir()

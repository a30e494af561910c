"""What a scenario is, and the checks that they share."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import ClassVar

import numpy as np

from rbtool.cli.main import run
from rbtool.data.disk.manifest import read_manifest
from rbtool.data.steps import Steps
from rbtool.sources import open_source

OUT = Path("out")


class Scenario:
    """Work that saves, and what must hold however it ends. Paths are in the working folder."""

    name: str
    family: ClassVar[str]
    saves: ClassVar[tuple[Callable[..., object], ...]]
    """The methods inside which a fault counts as being in a save."""
    is_slow: bool = False
    """Whether the work starts workers, in which case it gets fewer faults."""

    def prepare(self) -> None:
        """Make what is there beforehand."""

    def act(self) -> int:
        """Do the work that meets the fault, and return its exit code."""
        raise NotImplementedError

    def remember(self) -> None:
        """Take note of what the work leaves when nothing goes wrong."""

    def progress(self) -> int:
        """Return how much of the work is on disk. It is read after each save, and may not fall."""
        raise NotImplementedError

    def check(self, saves: int, is_finished: bool) -> None:
        """Assert, without writing, that what is left after this many whole saves is sound."""
        raise NotImplementedError

    def go_on(self) -> None:
        """Append, resume or run again, as a user would, and assert that the result is right."""
        raise NotImplementedError


def succeed(line: str) -> None:
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        code = run(line.split())
    assert code == 0, f"`rbtool {line}` exited with {code}:\n{output.getvalue()}"


def read_rows(path: Path) -> Steps:
    chunks = list(open_source(path).chunks())
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}


def require_strict(path: Path) -> None:
    succeed(f"inspect-buffer {path} --strict")


def require_tidy() -> None:
    """Assert that nothing which the fault left behind has outlasted the next save."""
    left = [*Path().rglob("*.partial"), *Path().rglob(".rbtool.lock")]
    for file in Path().rglob("manifest.json"):
        manifest = read_manifest(file.parent)
        members = manifest.buffer.get("members", {}).get("folder")
        named = {members, *(saved.file for saved in manifest.files)}
        found = [*file.parent.glob("*.npy"), *file.parent.glob("members-*")]
        left += [path for path in found if path.name not in named]
        for saved in manifest.files:
            rows = len(np.load(file.parent / saved.file, mmap_mode="r"))
            assert rows == saved.rows, f"NumPy finds {rows} rows in {saved.file}, not {saved.rows}"
    assert not left, f"left behind: {', '.join(map(str, left))}"

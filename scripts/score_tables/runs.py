"""Commands whose results are kept, so that a table can be made in several sittings."""

import hashlib
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.benchmarks.measure import output_of
from scripts.benchmarks.peers import python_for


@dataclass(frozen=True)
class Runs:
    folder: Path

    def rbtool(self, line: str) -> Path:
        """The output of a `collect` or `train` command."""
        out, done = self._paths(line)
        if not done.exists():
            print(f"rbtool {line}", file=sys.stderr)
            self._run(*shlex.split(line), "overwrite=true", "--out", str(out))
            done.write_text(line)
        return out

    def evaluate(self, run: Path) -> dict[str, Any]:
        return json.loads(self.output("evaluate", run, "--json"))

    def output(self, *arguments: object) -> str:
        """What a command prints."""
        words = list(map(str, arguments))
        return self.kept(" ".join(words), self._run, *words)

    def d3rlpy(self, *arguments: object) -> float:
        command = [python_for("d3rlpy"), "-m", "scripts.score_tables.d3rlpy_run"]
        printed = self.kept(f"d3rlpy {arguments}", output_of, [*command, *map(str, arguments)])
        return float(printed.splitlines()[-1])

    def kept(self, name: str, work: Callable[..., object], *arguments: object) -> str:
        file = self._paths(name)[1]
        if not file.exists():
            print(name, file=sys.stderr)
            file.write_text(str(work(*arguments)))
        return file.read_text()

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file that is kept under its own name, for people to find."""
        path = self.folder / name
        if not path.exists():
            print(name, file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
        return path

    def _run(self, *arguments: str) -> str:
        return output_of([sys.executable, "-m", "rbtool", *arguments])

    def _paths(self, line: str) -> tuple[Path, Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = hashlib.sha256(line.encode()).hexdigest()[:12]
        return self.folder / name, self.folder / f"{name}.txt"

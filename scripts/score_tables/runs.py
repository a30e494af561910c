"""Commands whose results are kept, so that a table can be made in several sittings."""

import hashlib
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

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

    def evaluate(self, run: Path) -> dict:
        kept = self._paths(f"evaluate {run}")[1]
        if not kept.exists():
            kept.write_text(self._run("evaluate", str(run), "--json"))
        return json.loads(kept.read_text())

    def d3rlpy(self, *arguments: object) -> float:
        kept = self._paths(f"d3rlpy {arguments}")[1]
        if not kept.exists():
            print("d3rlpy", *arguments, file=sys.stderr)
            module = "scripts.score_tables.d3rlpy_run"
            kept.write_text(output_of([python_for("d3rlpy"), "-m", module, *map(str, arguments)]))
        return float(kept.read_text().splitlines()[-1])

    def _run(self, *arguments: str) -> str:
        return output_of([sys.executable, "-m", "rbtool", *arguments])

    def _paths(self, line: str) -> tuple[Path, Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = hashlib.sha256(line.encode()).hexdigest()[:12]
        return self.folder / name, self.folder / f"{name}.txt"

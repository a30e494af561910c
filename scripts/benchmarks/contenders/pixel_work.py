"""What every contender on pixels is given, and how it is measured."""

import json
import tempfile
from pathlib import Path

import numpy as np

from scripts.benchmarks.contenders.timing import calls_per_second

STEPS, STACK, WRITE = 20_000, 4, 500


def read_steps(folder):
    columns = json.loads((Path(folder) / "manifest.json").read_text())["columns"]
    return {tuple(c["key"]): np.load(Path(folder) / c["data"]["file"]) for c in columns}


def folder_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def report(buffer, held_bytes, can_save=True):
    figures = {"held": held_bytes / STEPS}
    for size in (32, 256):
        assert buffer.sample(size)["observation"].shape == (size, STACK, 84, 84)
        figures[str(size)] = 1e6 / calls_per_second(lambda size=size: buffer.sample(size))
    if can_save:
        with tempfile.TemporaryDirectory() as folder:
            buffer.dumps(folder)
            figures["saved"] = folder_bytes(folder) / STEPS
    print(json.dumps(figures))

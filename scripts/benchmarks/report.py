"""Markdown for the results."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    details = cpuinfo.read_text() if cpuinfo.is_file() else ""
    model = re.search(r"model name\s*: (.+)", details)
    name = model[1] if model else platform.machine()
    bfloat16 = " with bfloat16" if re.search(r"\b(avx512|amx)_bf16\b", details) else ""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{name}{bfloat16}, {cores} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )

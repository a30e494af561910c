"""The commands of docs/judging.md, as they are written there."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/judging.md").read_text(), re.S)


def output_of(line, cli):
    if line.startswith("rbtool "):
        return cli.ok(line.removeprefix("rbtool ")).out
    program = shlex.join([sys.executable, str(ROOT / "scripts/plant.py")])
    command = line.replace("python scripts/plant.py", program)
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_verdicts_agree_with_the_plant(cli):
    for package in ("pyarrow", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    Path("plant.yaml").write_text(blocks("yaml")[0])
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    printed = "".join(output_of(line, cli) for line in lines)

    assert re.findall(r"Verdict: the policy is (\w+)", printed) == ["better", "worse"]
    intervals = re.findall(r"Improvement +\S+ \((\S+) to (\S+)\)", printed)
    truths = re.findall(r", improvement (\S+)", printed)
    for interval, truth in zip(intervals, truths, strict=True):
        low, high = (float(end.replace(",", "")) for end in interval)
        assert low < float(truth) < high
    exec(blocks("python")[0], {})

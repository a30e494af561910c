import os
import shutil
import subprocess
import sys

import pytest

import rbtool
from tests.helpers import ROOT


def test_every_public_name_loads():
    assert sorted(rbtool.__all__) == sorted(rbtool._MODULES)
    for name in rbtool.__all__:
        assert getattr(rbtool, name).__name__ == name


@pytest.mark.slow
def test_the_wheel_is_complete_and_runs_from_another_folder(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for folder in ("rbtool", "conf"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def files(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}

    expected = files(source / "rbtool") | {f"conf/{name}" for name in files(source / "conf")}
    assert files(site / "rbtool") == expected

    work.mkdir()
    for line in ("collect out=d", "train data=d train.steps=5 out=r", "evaluate r"):
        command = [sys.executable, site / "bin" / "rbtool", *line.split()]
        subprocess.run(command, check=True, cwd=work, env={**os.environ, "PYTHONPATH": str(site)})

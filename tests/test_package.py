import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import rbtool
from tests.helpers import ROOT, run_python


def test_every_public_name_loads():
    assert sorted(rbtool.__all__) == sorted(rbtool._MODULES)
    for name in rbtool.__all__:
        assert getattr(rbtool, name).__name__ == name


def test_no_two_classes_share_a_name():
    sources = [file.read_text() for file in (ROOT / "rbtool").rglob("*.py")]
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


WITHOUT_UNIX = """
import importlib, mmap, os, pkgutil, signal, sys

def import_all():
    for module in pkgutil.walk_packages(importlib.import_module("rbtool").__path__, "rbtool."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name in UNIX_MODULES:
                raise

UNIX_MODULES = "fcntl grp pty pwd resource termios tty".split()
import_all()  # Other packages may go on using what this system has.
for name in [name for name in sys.modules if name.startswith("rbtool")]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys(UNIX_MODULES))
for module, starts in {
    os: ("fork", "register_at_fork", "killpg", "pread", "pwrite", "posix_", "sched_"),
    signal: ("SIGHUP", "SIGKILL", "SIGUSR", "SIGALRM", "SIGPIPE", "SIGCHLD", "pthread_"),
    mmap: ("MADV_", "MAP_", "PROT_"),
}.items():
    for name in [name for name in vars(module) if name.startswith(starts)]:
        delattr(module, name)
import_all()

from rbtool.cli.main import run
os.chdir(sys.argv[1])
for line in ("collect out=d", "inspect-buffer d", "train data=d train.steps=5 out=r", "evaluate r"):
    assert run(line.split()) == 0, line
"""


@pytest.mark.slow
def test_the_first_job_needs_nothing_that_only_unix_has(tmp_path):
    assert "Policy's return" in run_python(WITHOUT_UNIX, tmp_path)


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

"""The help, and what a terminal of 80 columns shows."""

import os
import re
import subprocess
import sys

import pytest

from rbtool import progress
from rbtool.cli.output import print_facts
from rbtool.config.groups import group_options
from tests.helpers import run_python


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")


def widest(text):
    return max(map(len, text.splitlines()))


@pytest.mark.parametrize(
    "command", ["", "collect", "inspect-buffer", "convert", "train", "evaluate", "export"]
)
def test_help_fits(cli, terminal, command):
    assert widest(cli.ok(f"{command} --help").out) <= 80


@pytest.mark.parametrize("command", ["collect", "train"])
def test_help_lists_the_groups_with_their_defaults(cli, command):
    text = cli.ok(f"{command} --help").out
    assert "Examples:" in text
    for group, options in group_options(command).items():
        assert f"{group:<10} {options[0]}" in text


def test_help_and_inspect_import_no_slow_libraries(cli):
    cli.ok("collect collector.total_frames=10 out=d")
    code = (
        "import sys; from rbtool.cli.main import run\n"
        "assert run(['--help']) == 0 and 'pydantic' not in sys.modules\n"
        "assert run(['train', '--help']) == 0\n"
        "for_help = {'torch', 'hydra', 'omegaconf', 'numpy'} & set(sys.modules)\n"
        "assert run(['inspect-buffer', 'd']) == 0\n"
        "print('loaded:', for_help, {'torch', 'hydra'} & set(sys.modules))"
    )
    assert run_python(code).endswith("loaded: set() set()\n")


def test_facts_wrap_but_commands_stay_whole(terminal, capsys):
    command = f"rbtool train --resume {'long' * 20}"
    print_facts("Title", {"List": ", ".join(["word"] * 20), "Go": command})
    _, first, second, last = capsys.readouterr().out.splitlines()
    assert len(first) <= 80
    assert second.startswith("        word")
    assert last.endswith(command)


def test_an_episode_fits(cli, terminal, monkeypatch):
    cli.ok("collect collector.total_frames=100 out=d")
    shown = cli.ok("inspect-buffer d --episode 0").out
    assert widest(shown) <= 80
    assert "left out" in shown
    monkeypatch.setenv("COLUMNS", "120")
    assert "left out" not in cli.ok("inspect-buffer d --episode 0").out


def test_the_bar_is_one_line_with_room_for_an_echoed_interrupt(terminal, capsys):
    with progress.Progress("Training", 10_000, "updates") as bar:
        bar.update(5_000, "TD loss 0.02834  Q 4.971  return 108.8")
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", capsys.readouterr().err)
    assert re.search(r"5,000/10,000 updates.*return 108.8", shown)
    assert widest(shown) < 78


def test_a_dumb_terminal_gets_lines(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(progress, "_SECONDS_PER_LINE", 0)
    with progress.Progress("Collecting", 10, "steps") as bar:
        bar.update(5)
    assert capsys.readouterr().err == "Collecting 5/10 steps\n"


def test_a_name_that_the_output_cannot_encode_is_escaped(cli):
    cli.ok("collect collector.total_frames=10 out=données")
    command = [sys.executable, "-c", "from rbtool.cli.main import main; main()"]
    shown = subprocess.check_output(
        [*command, "inspect-buffer", "données"], env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert shown.startswith(rb"donn\xe9es")

"""A sweep of `agent=auto`."""

import json
from pathlib import Path

import pytest

from tests.jobs.test_auto import LEARNER, here, log, plan, selection  # noqa: F401


@pytest.mark.slow
@pytest.mark.usefixtures("here", "hasty_judging")
def test_the_table_and_the_record_name_each_winner(cli):
    printed = cli.ok(f"train -m seed=0,1 {plan(learner=LEARNER)} {log()} out=s").out
    header, *rows = (line.split() for line in printed.partition("Sweep of")[2].splitlines()[1:4])
    assert [selection(f"s/{job}")["winner"] for job in "01"] == ["learner"] * 2
    assert [row[header.index("Kept")] for row in rows] == ["learner"] * 2
    jobs = json.loads(Path("s/sweep.json").read_text())["jobs"]
    assert [job["winner"] for job in jobs] == ["learner"] * 2

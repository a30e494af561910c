"""`evaluate --figures`: the curves, the tables in each format, and the folder that they go to."""

import csv
import io
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from pytest import approx

import rbtool
from rbtool.evaluation.figures import learning_curves, write_figures
from rbtool.evaluation.tables import as_csv, as_latex, as_markdown
from tests.evaluation.scored_runs import compared, seeds
from tests.jobs.support import SMALL, collected

FILES = {"curves.pdf", "curves.png", "tables.csv", "tables.md", "tables.tex"}
ODD_NAME = r"=1+1 | <b>*a*</b> [x](y) `z` $\frac{$ 5% a_b&c --"


def logged(returns, frames_per_step=None):
    """Return rows of metrics, given the return at each step. The first row has no evaluation."""
    rows = [{"step": "1", "eval_return": ""}]
    for step, value in returns.items():
        frames = {"frames": str(step * frames_per_step)} if frames_per_step else {}
        rows.append({"step": str(step), "eval_return": str(value), **frames})
    return rows


def test_runs_that_were_evaluated_at_different_steps_are_interpolated():
    metrics = [logged({10: 1, 30: 3, 50: 5}), logged({20: 4, 40: 8, 45: "nan"})]
    comparison, _ = compared(seeds("X", [0, 0], metrics=metrics, reference_scores=[0, 10]))
    (panel,) = learning_curves(comparison)
    assert np.array(panel.curves["X"]) == approx(
        np.array([[20, 30, 40], [30, 45, 60], [20, 30, 40], [40, 60, 80]])
    )


def test_a_panel_goes_by_frames_only_if_all_its_runs_collected(caplog):
    online, offline = [logged({1: 0, 2: 1}, frames_per_step=4)], [logged({1: 0, 2: 1})]
    comparison, _ = compared(
        seeds("X", [0], "A-v0", metrics=online),
        seeds("X", [0], "B-v0", metrics=online),
        seeds("Y", [0], "B-v0", metrics=offline),
        seeds("Y", [0], "C-v0"),
    )
    panels = learning_curves(comparison)
    assert [(one.axis, one.curves["X"].steps.tolist()) for one in panels] == [
        ("frames", [4, 8]),
        ("step", [1, 2]),
    ]
    assert "no learning curve of Y/C-v0/0" in caplog.text


def test_runs_whose_evaluations_do_not_overlap_get_no_curve(caplog):
    comparison, _ = compared(seeds("X", [0, 0], metrics=[logged({10: 1}), logged({20: 1})]))
    assert learning_curves(comparison) == []
    assert "do not overlap" in caplog.text


@pytest.fixture
def odd_names():
    metrics = [logged({1: 0, 2: 1}), logged({1: 1, 2: 2})]
    return compared(
        seeds(ODD_NAME, [-1, -3], ODD_NAME, metrics=metrics),
        seeds("two\nlines", [2, 4], ODD_NAME, metrics=[logged({2: 1}), logged({2: 3})]),
    )


def test_names_stay_text_in_a_spreadsheet(odd_names):
    rows = list(csv.DictReader(io.StringIO(as_csv(odd_names[1]))))
    assert (rows[0]["agent"], rows[0]["task"]) == (f"'{ODD_NAME}", f"'{ODD_NAME}")
    assert [float(rows[0][name]) for name in ("value", "low", "high")] == [-2, -3, -1]
    assert (rows[-1]["agent"], rows[-1]["over"]) == (r"two\nlines", f"'{ODD_NAME}")


def test_names_stay_text_in_markdown(odd_names):
    tokens = MarkdownIt().enable("table").parse(as_markdown(odd_names[1]))
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    cells = [part.content for part in parts]
    assert cells[1:6] == ["Agent", ODD_NAME, ODD_NAME, "-2.00 [-3.00, -1.00]", r"two\nlines"]


def test_names_stay_text_in_latex(odd_names):
    name = (
        r"=1+1 \textbar{} \textless{}b\textgreater{}{*}a{*}\textless{}/b\textgreater{} {[}x{]}(y) "
        r"\textasciigrave{}z\textasciigrave{} \$\textbackslash{}frac\{\$ 5\% a\_b\&c -{}-"
    )
    latex = as_latex(odd_names[1])
    assert name + r" & $-$2.00 {\scriptsize [$-$3.00, $-$1.00]} \\" in latex
    assert r"with 95\% bootstrap" in latex


@pytest.mark.slow
def test_the_files_are_the_same_each_time_and_leave_no_stale_curves(odd_names, tmp_path):
    """As mathtext, the odd name would fail to parse."""
    write_figures(tmp_path, *odd_names)
    first = {name: (tmp_path / name).read_bytes() for name in FILES}
    write_figures(tmp_path, *odd_names)
    assert first == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert b"/Type3" not in first["curves.pdf"]
    colours = Image.open(tmp_path / "curves.png").convert("RGB").getcolors(1 << 20)
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} <= {colour for _, colour in colours}

    write_figures(tmp_path, *compared(seeds("X", [1])))
    assert {path.stem for path in tmp_path.iterdir()} == {"tables"}


@pytest.mark.slow
def test_a_sweep_with_a_failed_job_gets_its_figures(cli, no_curves):
    collected("collector.total_frames=90")
    options = f"data=d {SMALL} train.steps=2"
    assert cli.run(f"train -m agent=cql agent.gamma=0.5,0.9,2 seed=0,1 {options} out=s").code == 1
    cli.ok(f"train agent.gamma=0.9 seed=2 {options} train.eval_every=2 train.log_every=1 out=more")
    report = cli.json("evaluate s more --episodes 3 --figures paper")
    assert {path.name for path in Path("paper").iterdir()} == FILES
    assert [(one["agent"], one["task"], one["n"]) for one in report["groups"]] == [
        ("CQL gamma=0.5", "CartPole-v1", 2),
        ("CQL gamma=0.9", "CartPole-v1", 3),
    ]
    means = [np.mean(run["returns"]) for run in report["runs"]]
    assert [len(run["returns"]) for run in report["runs"]] == [3] * 5
    assert report["agents"][1]["iqm"]["value"] == approx(np.mean(means[2:]))
    with Path("paper/tables.csv").open() as file:
        assert float(next(csv.DictReader(file))["value"]) == report["groups"][0]["iqm"]["value"]
    assert rbtool.evaluate("s", "more", episodes=3) == report
    printed = cli.ok("evaluate s --episodes 1")
    assert "Probability that a run" in printed.out
    assert "s/4 failed" in printed.err

    elsewhere = cli.ok("evaluate more --episodes 1 --env CartPole-v0 --figures paper")
    assert "no learning curve of any run" in elsewhere.err


def test_a_bad_folder_is_refused_before_any_episode(cli, no_curves, monkeypatch):
    collected("collector.total_frames=90")
    cli.ok(f"train agent=bc data=d {SMALL} train.steps=1 train.eval_every=0 out=r")
    monkeypatch.setattr("rbtool.jobs.evaluate.run_episodes", None)
    Path("link").symlink_to("d")
    for inside in ("r", "d/paper", "link"):
        assert "overlap" in cli.refused(f"evaluate r --figures {inside}")
    Path("file").write_text("mine")
    assert "Cannot write" in cli.refused("evaluate r --figures file")
    for name in FILES:
        Path("paper").mkdir()
        Path("paper", name).write_text("mine")
        assert f"{name} exists" in cli.refused("evaluate r --figures paper")
        assert Path("paper", name).read_text() == "mine"
        shutil.rmtree("paper")
    with pytest.raises(rbtool.InputError, match="figures"):
        rbtool.evaluate("r", figures=True)


class Coin(gymnasium.Env):
    """Tells of success only when there is one, which is when action 1 meets an even seed."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.is_even = seed % 2 == 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"is_success": True} if action == 1 and self.is_even else {}
        return np.zeros(1, np.float32), float(bool(info)), True, False, info


def test_a_run_that_never_succeeds_counts_in_the_success_rates(cli, no_curves, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Coin-v0", Coin)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for action in (0, 1):
        data = {
            "observations": np.zeros((8, 1), np.float32),
            "actions": np.full(8, action),
            "rewards": np.arange(8.0),
            "terminals": np.ones(8, bool),
        }
        options = f"agent=bc env.id=Coin-v0 {SMALL} agent.actor_lr=0.3 agent.average_steps=1"
        rbtool.train(options.split(), {"train.steps": 9}, data=data, out=f"r{action}")
    report = cli.json("evaluate r0 r1 --episodes 4")
    assert [run["returns"] for run in report["runs"]] == [[0, 0, 0, 0], [1, 0, 1, 0]]
    assert [group["success_rate"]["mean"] for group in report["groups"]] == [0, 0.5]
    assert "Success rate     50.0%" in cli.ok("evaluate r1 --episodes 4").out
    assert "Mean success rate" in cli.ok("evaluate r0 r1 --episodes 4").out

import base64
import errno
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, NEXT_OBSERVATION, OBSERVATION, REWARD
from tests.analysis.support import interleaved, save, walks
from tests.helpers import QUICK_TRAINING

HOSTILE = "<script>\x1b[2J$\\x$"


def pictures(page):
    found = re.findall(r'alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {title: base64.b64decode(svg).decode() for title, svg in found}


@pytest.mark.parametrize(
    "options",
    [
        "env=cartpole env.num_envs=3",
        "env=pendulum storage.max_size=900",
        "env.id=Counter-v0 env.num_envs=2",
        "env.id=FrozenLake-v1",
        pytest.param("env.id=Blackjack-v1", marks=pytest.mark.slow),
        pytest.param(
            "env.id=MountainCar-v0 collector.reset_at_each_iter=true", marks=pytest.mark.slow
        ),
    ],
)
def test_collected_data_raises_no_warning(cli, options):
    cli.ok(f"collect {options} collector.total_frames=1000 out=d")
    cli.ok(f"collect {options} collector.total_frames=333 out=d append=true")
    cli.ok("convert d e")
    for path in "de":
        problems = cli.json(f"inspect-buffer {path}")["problems"]
        assert [one for one in problems if one["severity"] != "info"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "collector"),
    [
        ("cartpole", "single"),
        ("pendulum", "single"),
        pytest.param("pendulum", "async", marks=pytest.mark.campaign),
    ],
)
def test_a_policy_with_noise_raises_no_warning(cli, env, collector):
    cli.ok(f"collect env={env} collector.total_frames=300 out=d")
    cli.ok(f"train agent=bc data=d {QUICK_TRAINING} out=r")
    policy = "policy=checkpoint policy.path=r policy.noise=0.1 env.num_envs=2"
    cli.ok(f"collect env={env} collector={collector} {policy} collector.total_frames=2000 out=e")
    cli.ok("inspect-buffer e --strict")


def test_the_screen_has_the_origin_the_parts_and_histograms(cli):
    cli.ok(
        "collect sampler=prioritized storage.max_size=600 collector.total_frames=500 seed=3 out=d"
    )
    screen = cli.ok("inspect-buffer d").out
    assert "rbtool collect, RandomPolicy, seed 3" in screen
    assert re.search(r"Sampler +PrioritizedSampler\(.*alpha=", screen)
    assert re.search(r"Priorities +mean 1, std 0", screen)
    assert re.search(r"Lengths +\d+ +\|.*█.*\|", screen)


def test_an_episode_is_picked_out_of_interleaved_rows(cli):
    save("d", interleaved(walks()))
    episode = cli.json("inspect-buffer d --episode 1")
    assert episode["rows"][:2] == [1, 7]
    np.testing.assert_array_equal(episode["fields"]["observation"], walks()[OBSERVATION][50:111])
    lines = cli.ok("inspect-buffer d --episode 1").out.splitlines()
    assert (len(lines), lines[-1].split()[-1]) == (63, "terminated")
    assert "from 0 to 5" in cli.refused("inspect-buffer d --episode 6")


def test_text_from_a_file_stays_text(cli):
    steps = walks()
    steps[ACTION] = (steps[ACTION][:, 0] > 0).astype(int)
    steps[HOSTILE,] = np.full(len(steps[ACTION]), HOSTILE, object)
    names = [HOSTILE, "温度", "c"]
    save("d", steps, Metadata(None, spaces.Discrete(3), None, [{HOSTILE: 1}], names, None, names))
    shown = (
        cli.ok("inspect-buffer d --html r.html").out + cli.ok("inspect-buffer d --episode 0").out
    )
    assert "<script>\\x1b[2J" in shown
    assert "\x1b" not in shown
    page = Path("r.html").read_text()
    assert "&lt;script&gt;" in page
    assert len(pictures(page)) == 3
    assert not any("<script" in text for text in (page, *pictures(page).values()))
    assert "http" not in page.replace("http-equiv", "").split("<img")[0]


def test_the_page_shows_frames_and_replaces_only_its_own_kind(cli):
    steps = walks([30, 20])
    steps[OBSERVATION] = steps[NEXT_OBSERVATION] = np.zeros((50, 32, 32, 3), np.uint8)
    save("d", steps, Metadata())
    Path("mine.html").write_text("keep")
    assert "not a report" in cli.refused("inspect-buffer d --html mine.html")
    Path("r.html").write_text('<meta name="generator" content="rbtool">')
    cli.ok("inspect-buffer d --html r.html")
    assert "<image" in pictures(Path("r.html").read_text())["Frames of &#x27;observation&#x27;"]


def test_train_runs_the_checks_first_and_keeps_its_schema(cli):
    pytest.importorskip("pyarrow")
    rows = [f"{n / 10},{n % 7},{'hot' if n % 3 else 'cold'},{n % 10 == 9}" for n in range(50)]
    Path("log.csv").write_text("\n".join(["temp,flow,mode,done", *rows]))
    Path("s.yaml").write_text("{observation: [temp, flow], action: [mode], reward: -temp}")
    line = f"train --data log.csv --schema s.yaml {QUICK_TRAINING} out=r"
    assert "time_limit: 10" in cli.ok(line).err
    Path("s.yaml").unlink()
    cli.ok("train --resume r train.steps=5")
    metadata = rbtool.load_policy("r").metadata
    assert (metadata["observation_names"], metadata["action_labels"]) == (
        ["temp", "flow"],
        ["cold", "hot"],
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [
        [-1.79e308, 1.79e308, 1],
        *(
            pytest.param(one, marks=pytest.mark.slow)
            for one in ([1.7e308], [1e308, np.inf], [5e-324, 0])
        ),
    ],
)
def test_the_page_takes_any_float(cli, values):
    steps = walks([60, 1, 1, 60])
    for key in (OBSERVATION, NEXT_OBSERVATION, ACTION, REWARD):
        steps[key] = np.resize(np.float64(values), steps[key].shape)
    save("d", steps, Metadata())
    assert "Warning" not in cli.ok("inspect-buffer d --html r.html").err
    assert len(pictures(Path("r.html").read_text())) == 3


def test_one_step_is_worded_and_drawn_as_one(cli):
    save("d", walks([1]))
    assert "with 1 transition\n" in cli.ok("inspect-buffer d --html r.html").out
    assert ": 1 step\n" in cli.ok("inspect-buffer d --episode 0").out
    assert (
        "Length: always 1" in pictures(Path("r.html").read_text())["Returns, lengths and rewards"]
    )


@pytest.mark.parametrize("files", ["a.csv", "a.csv b.csv"])
def test_a_log_with_no_known_action_gets_a_draft_schema(cli, files):
    pytest.importorskip("pyarrow")
    for name in files.split():
        Path(name).write_text("temp,valve,reward\n70,0.5,1\n71,0.25,2\n")
    assert "Name the action" in cli.refused(f"inspect-buffer {files}")
    outcome = cli.run(f"inspect-buffer {files} --write-schema s.yaml")
    assert (outcome.code, outcome.err.count("Wrote a draft to s.yaml")) == (2, 1)
    with pytest.raises(rbtool.InputError, match=r"like the action.*Wrote a draft to t\.yaml"):
        rbtool.inspect_buffer(files.split(), write_schema="t.yaml")
    filled = Path("t.yaml").read_text().replace("\naction:\n", "\naction: valve\n")
    Path("s.yaml").write_text(filled)
    assert "already exists" in cli.refused("inspect-buffer a.csv --write-schema s.yaml")
    assert cli.json(f"inspect-buffer {files} --schema s.yaml")["action_names"] == ["valve"]


def test_a_run_is_not_taken_for_a_folder_of_logs(cli):
    cli.ok(f"train mode=online env=cartpole collector.init_random_frames=20 {QUICK_TRAINING} out=a")
    assert f"collected are in {Path('a/replay')}" in cli.refused("inspect-buffer a")
    cli.ok(f"train data=a/replay {QUICK_TRAINING} out=b")
    assert "b is a training run, not data. Give the data" in cli.refused("train data=b")
    assert "holds training runs, not data" in cli.refused("inspect-buffer .")
    cli.ok("collect collector.total_frames=10 out=data/one")
    assert f"Name one, such as {Path('data/one')}" in cli.refused("inspect-buffer data")


def test_what_is_no_policy_is_named_for_what_it_is(cli):
    cli.ok("collect collector.total_frames=50 out=d")
    cli.ok(f"train data=d {QUICK_TRAINING} out=runs/cql")
    assert "That folder is a buffer" in cli.refused("evaluate d")
    assert f"Did you mean '{Path('runs/cql')}'" in cli.refused("evaluate runs/cq")
    assert "is a checkpoint, not a" in cli.refused("evaluate runs/cql/checkpoint.safetensors")
    for file in Path("runs/cql").glob("*.safetensors"):
        file.unlink()
    assert "--resume" in cli.refused("evaluate runs/cql")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(errno.EACCES, 2), (errno.ENOSPC, 1)])
def test_an_output_that_cannot_be_written_is_named(cli, monkeypatch, number, code):
    def fail(*_):
        raise OSError(number, "Refused")

    cli.ok("collect collector.total_frames=50 out=d")
    cli.ok(f"train data=d {QUICK_TRAINING} out=r")
    monkeypatch.setattr("rbtool.data.files.replace_file", fail)
    for line in ("inspect-buffer d --html out.html", "export r out.pt2"):
        outcome = cli.run(line)
        assert outcome.code == code
        assert f"Cannot write {line.split()[-1]}: Refused." in outcome.err

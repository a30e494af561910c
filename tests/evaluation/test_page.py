"""The page of `evaluate --html`: its evidence as numbers, its content, and its file."""

import base64
import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.evaluation.judge.judge import Judge
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.page.actuators import Actuators, Usage, share_beyond
from rbtool.evaluation.page.charts import LIMIT
from rbtool.evaluation.page.responses import Responses
from rbtool.evaluation.page.trajectories import ForecastTrial, Trajectories, typical_and_worst
from rbtool.evaluation.phrases import describe_interval
from rbtool.logs.schema import Schema
from rbtool.models.policy_file import save_policy
from rbtool.sources import open_source
from tests.agents.support import UNIT, make_task
from tests.evaluation.support import GAMMA, always, as_steps, drift_log, linear_policy
from tests.helpers import TAXI, run_python
from tests.jobs.support import SMALL

pytestmark = [
    pytest.mark.usefixtures("hasty_judging"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
slow = pytest.mark.slow

HOSTILE = "<script>$\\x$"


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.split("<body>")[1])).split())


def charts(page):
    found = re.findall(r'alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {html.unescape(title): base64.b64decode(svg).decode() for title, svg in found}


def page_of(folder, *policies, **options):
    report = rbtool.evaluate(*policies, html=folder / "page.html", **options)
    return report, (folder / "page.html").read_text(encoding="utf-8")


def any_policy(path, observations, actions=UNIT, stats=None, **facts):
    policy = rbtool.Policy.for_task(make_task(observations, actions, stats=stats), [8])
    save_policy(policy, path, {"gamma": GAMMA, **facts})
    return path


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def judged_steps(log, policy):
    return JudgedSteps([open_source(log)], policy.signature, gamma=GAMMA)


def simulating(log, policy):
    """Return the estimator with the simulator, the steps and their actuators."""
    steps = judged_steps(log, policy)
    options = {"trace": None, "is_collected": False, "on_progress": lambda *_: None}
    judge = Judge(steps, [policy], schema=Schema(), method="model", **options)
    return judge.model, steps, Actuators.of(steps)


# The evidence


def test_simulated_runs_begin_as_the_logged_ones_and_follow_the_policy(tmp_path):
    policy, log = rbtool.load_policy(linear_policy(tmp_path / "p", [-1.0], [0.0])), drift_log()
    given = simulating(log, policy)
    logged, own = Trajectories.logged(*given), Trajectories.simulated(*given, policy)
    assert (own.measurements[0] == logged.measurements[0]).all()
    assert own.actions == approx(np.tanh(-own.measurements), abs=1e-5)
    assert own.measurements[-1].std() < 0.1 < logged.measurements[-1].std()

    first = np.flatnonzero(log["observation"][:, 0] == logged.measurements[0, 0, 0])[0]
    assert logged.actions[:, 0] == approx(log["action"][first : first + 15], abs=1e-6)
    typical, worst = typical_and_worst(own, logged, GAMMA)
    returns = GAMMA ** np.arange(15) @ own.rewards
    assert returns[worst] == returns.min()
    assert returns[typical] == approx(np.median(returns), abs=0.05)

    simulated, unchanged = ForecastTrial.of(*given[:2]).errors()
    assert (simulated[1:] < unchanged[1:] / 3).all()


def test_an_action_far_beyond_the_log_is_shown_in_full(tmp_path):
    policy = rbtool.load_policy(linear_policy(tmp_path / "p", [0.0], [1.0]))
    log = drift_log(lambda x, random: random.uniform(-0.01, 0.01, x.shape))
    given = _, steps, actuators = simulating(log, policy)
    simulated = Trajectories.simulated(*given, policy).usage()
    for usage in (simulated, Usage.along_log(steps, actuators, policy)):
        assert usage.values == approx(np.tanh(1), abs=1e-5)
        assert share_beyond(usage.values, Usage.of_log(steps, actuators).values) == 1


def test_moves_are_not_counted_from_one_episode_into_the_next(tmp_path):
    log, policy = drift_log(length=5), rbtool.load_policy(always(tmp_path / "p", 1))
    log["action"] = np.resize([0, 0, 1, 1, 1], 500)
    steps = judged_steps(log, policy)
    actuators = Actuators.of(steps)
    logged = Usage.of_log(steps, actuators)
    assert (logged.switching, Usage.along_log(steps, actuators, policy).switching) == (0.25, 0)
    assert actuators.summary(0, logged.values[:, 0]) == approx([0.4, 0.6])


def test_a_run_that_is_cut_off_does_not_count_as_surviving():
    is_running = np.array([[1, 1, 1, 1], [0, 0, 1, 1]], bool)
    terminates = np.array([[1, 0, 0, 0], [0, 0, 1, 0]], bool)
    runs = Trajectories(*np.zeros((3, 2, 4)), is_running, terminates)
    assert runs.terminated_share() == approx([0.25, 0.625])


def test_a_response_tells_a_cause_from_what_only_moves_with_it():
    policy = rbtool.Policy.blank(make_task(box(2)), [1])
    hidden = torch.tensor([[0.0, 1.0]]), torch.tensor([20.0])
    policy.load_layers([hidden, (-torch.ones(1, 1), torch.tensor([20.0]))])
    log = drift_log()
    for part in (log, log["next"]):
        part["observation"] = part["observation"].repeat(2, axis=1)
    steps = judged_steps(log, policy)
    responses = Responses(steps, Actuators.of(steps), policy)
    assert responses.strongest(1) == [(1, 0)]
    ignored, read = (responses.response(column, 0) for column in (0, 1))
    for curve in (ignored.chosen, read.chosen, read.alone):
        assert curve.summaries[:, 1] == approx(np.tanh(-curve.points), abs=0.03)
    assert np.ptp(ignored.alone.summaries[:, 1]) == responses.reach[0, 0] == 0
    assert ignored.logged.summaries[len(ignored.logged.points) // 2] == approx(
        [-0.9, 0, 0.9], abs=0.2
    )


@pytest.mark.parametrize(
    ("ends", "text"),
    [
        ((1234.56, 1200, 1260), "1,235 (1,200 to 1,260)"),
        ((-1e-4, -0.2, 0.2), "0.00 (-0.20 to 0.20)"),
        ((2.5e-30, 2e-30, 3e-30), "2.5e-30 (2.0e-30 to 3.0e-30)"),
        ((10, 10 - 1e-14, 10), "10.0000000000 (10.0000000000 to 10.0000000000)"),
        ((2.5e30, 2e30, 3e30), "2.5e30 (2.0e30 to 3.0e30)"),
    ],
)
def test_an_interval_has_the_digits_that_its_width_allows(ends, text):
    assert describe_interval(dict(zip(("value", "low", "high"), ends, strict=True))) == text


# The page


def test_the_page_has_the_verdict_and_its_evidence_in_order(tmp_path):
    policy, log = linear_policy(tmp_path / "p", [-1.0], [0.0]), drift_log()
    report, page = page_of(tmp_path, policy, data=log, method="model")
    assert report == rbtool.evaluate(policy, data=log, method="model")
    estimate, text = report["estimate"], words(page)
    parts = [
        estimate["sentence"],
        *estimate["warnings"],
        f"Policy's value {describe_interval(estimate)}",
        f"Log's value {describe_interval(estimate['data_value'])}",
        f"Improvement {describe_interval(estimate['improvement'])}",
        "Runs that terminate 0.0% 0.0%",
        "More action raises observation.",
        "observation · all runs",
        "action · the policy's worst run",
        "action · against observation",
        "Mean move",
        "observation · mean error",
        "Against a second method",
        "Gamma is 0.8",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert not re.search(r"<script|<link|url\(|https?:", page)


def test_without_a_simulator_the_page_says_what_is_missing(tmp_path):
    policy = linear_policy(tmp_path / "p", [-9.0], [0.0])
    log = drift_log(lambda x, random: random.uniform(-0.02, 0.02, x.shape), episodes=10)
    report, page = page_of(tmp_path, policy, data=log)
    text = words(page)
    assert "has no simulator. None could be learned, since there are only 200 transitions" in text
    assert "the policy's risk is unknown" in text
    assert "The policy goes beyond the logged range of action" in text
    assert re.search(r"moves action [\d.]+ times as far", text)
    assert text.index(report["estimate"]["warnings"][0]) < text.index("Policy's value")
    assert "action, against observation" in charts(page)
    assert "all runs" not in text


def test_a_ranking_comes_first_and_only_its_head_gets_charts(tmp_path):
    random = np.random.default_rng(0)
    context, arm = (
        random.integers(3, size=(300, 1)).astype(np.float32),
        random.integers(2, size=300),
    )
    ends = np.ones((300, 1), bool)
    log = as_steps(context, arm, context + arm[:, None], context, ends, ~ends)
    files = [always(tmp_path / f"p{number}", int(number == 3)) for number in range(6)]
    _, page = page_of(tmp_path, files, data=log)
    text = words(page)
    assert text.index("1 p3 better") < text.index("2 p0 worse") < text.index("Rank 1: p3")
    assert "Rank 6: p5" in text and "there are no runs to simulate" in text
    assert page.count("<img") == 4


@slow
def test_names_and_labels_stay_text(tmp_path):
    pandas = pytest.importorskip("pandas")
    log, labels = drift_log(), sorted([HOSTILE, "温度", "off"])
    push = log["action"][:, 0]
    table = {
        HOSTILE: log["observation"][:, 0],
        "<b>mode": np.array(labels)[np.digitize(push, [-0.3, 0.3])],
        "reward": log["next"]["reward"][:, 0],
        "terminated": log["next"]["truncated"][:, 0],
    }
    schema = {"observation": [HOSTILE], "action": "<b>mode", "reward": "reward"}
    names = {"observation_names": [HOSTILE], "action_names": ["<b>mode"], "action_labels": labels}
    policy = any_policy(tmp_path / "<i>p", box(1), spaces.Discrete(3), **names)
    _, page = page_of(tmp_path, policy, data=pandas.DataFrame(table), schema=schema, method="model")
    drawn = charts(page)
    assert html.escape(HOSTILE) in drawn[f"<b>mode, against {HOSTILE}"]
    assert "terminated, share of runs so far" in drawn
    assert all(label in words(page) for label in [*labels, "<i>p", "Switches in 100 steps"])
    assert not any(re.search("<script|<b>mode|<i>p", text) for text in (page, *drawn.values()))


@slow
@pytest.mark.parametrize(
    ("labels", "shown"),
    [([str(10 * n) for n in range(12)], "0 to 110"), (list("abcdefghijkl"), "5 others")],
)
def test_many_choices_are_shown_as_amounts_or_the_rare_ones_together(labels, shown, tmp_path):
    pandas, log = pytest.importorskip("pandas"), drift_log()
    table = {
        "level": log["observation"][:, 0],
        "valve": np.array(labels)[(6 * log["action"][:, 0] + 6).astype(int)],
        "truncated": log["next"]["truncated"][:, 0],
    }
    schema = {"observation": ["level"], "action": {"valve": {"labels": labels}}, "reward": "-level"}
    names = {"observation_names": ["level"], "action_names": ["valve"], "action_labels": labels}
    policy = any_policy(tmp_path / "p", box(1), spaces.Discrete(12), **names)
    _, page = page_of(tmp_path, policy, data=pandas.DataFrame(table), schema=schema, method="model")
    assert shown in words(page).split("How far it moves")[1]
    assert "<code>-level</code>" in page


def spread_out(log, widen):
    for part in (log, log["next"]):
        part["observation"] = widen(part["observation"])
    return log


@slow
def test_sixty_columns_get_a_few_charts_and_a_row_each(tmp_path):
    random = np.random.default_rng(0)
    weights = random.normal(size=60).astype(np.float32)
    log = spread_out(drift_log(episodes=40), lambda x: x * weights)
    log["action"] = np.hstack([log["action"], random.uniform(-1, 1, (800, 11))]).astype(np.float32)
    policy = any_policy(tmp_path / "p", box(60), spaces.Box(-1, 1, (12,)))
    _, page = page_of(tmp_path, policy, data=log, method="model")
    assert all(page.count(f"<td>observation[{column}]</td>") >= 2 for column in range(60))
    assert all(f"<th>action[{column}]</th>" in page for column in range(12))
    assert page.count("<img") < 60 and len(page) < 3e6
    assert " nan " not in words(page)


@slow
@pytest.mark.parametrize(
    ("unit", "offset", "shown"), [(1e15, 0, "e15"), (1e-15, 0, "e-15"), (1, 1e5, "100,001.")]
)
def test_any_units_are_written_out(unit, offset, shown, tmp_path):
    log = spread_out(drift_log(), lambda x: x * unit + offset)
    log["action"], log["next"]["reward"] = log["action"] * unit, log["next"]["reward"] * unit
    stats = {(): (np.full(1, offset), np.full(1, unit))}
    policy = any_policy(tmp_path / "p", box(1), spaces.Box(-unit, unit, (1,)), stats)
    _, page = page_of(tmp_path, policy, data=log, method="model")
    assert shown in words(page).split("Policy beyond it")[1][:80]
    assert not re.search(r"\d{10}|\bnan\b|\binf\b", words(page).replace(str(tmp_path), ""))


@slow
def test_a_stack_of_dict_observations_is_simulated_beside_a_plain_policy(tmp_path):
    log = spread_out(drift_log(), lambda x: {"level": x, "twice": np.hstack([x, -x])})
    plain = spaces.Dict(level=box(1), twice=box(2))
    stacked = spaces.Dict(level=box(3, 1), twice=box(3, 2))
    files = any_policy(tmp_path / "a", stacked, frame_stack=3), any_policy(tmp_path / "b", plain)
    _, page = page_of(tmp_path, *files, data=log, method="model")
    assert page.count('alt="action, against observation.twice[1]"') == 2
    assert page.count('alt="action, all runs"') == 2


@slow
@pytest.mark.parametrize("has_level", [False, True])
def test_images_are_left_out_of_the_responses(has_level, tmp_path):
    def observe(x):
        pixels = (128 + 30 * x[:, :, None, None] * np.ones((12, 12, 3))).astype(np.uint8)
        return {"camera": pixels, "level": x} if has_level else pixels

    camera = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    space = spaces.Dict(camera=camera, level=box(1)) if has_level else camera
    log = spread_out(drift_log(episodes=10), observe)
    _, page = page_of(tmp_path, any_policy(tmp_path / "p", space), data=log)
    assert "Images and other large arrays" in words(page)
    assert [title for title in charts(page) if "against" in title] == [
        "action, against observation.level"
    ] * has_level


@slow
@pytest.mark.parametrize(
    "collecting", ["env.id=Blackjack-v1", f"env.id={TAXI} collector.info_keys=[action_mask]"]
)
def test_numbered_states_and_masks_get_a_page(collecting, cli):
    cli.ok(f"collect {collecting} collector.total_frames=600 out=d")
    cli.ok(f"train data=d agent=bc {SMALL} train.steps=2 out=r")
    assert "Wrote new/r.html" in cli.ok("evaluate r --data d --html new/r.html").err
    page = Path("new/r.html").read_text(encoding="utf-8")
    assert "was trained on these steps" in words(page)
    assert any(title.startswith("action, against observation") for title in charts(page))


# Its file


def test_a_bad_file_is_refused_before_the_data_is_read(cli):
    linear_policy(Path("p"), [-1.0], [0.0])
    Path("mine.html").write_text("keep")
    Path("folder").mkdir()
    for options, cause in {
        "--html page.html": "--html is for judging on data",
        "--data nowhere --html mine.html": "not a report",
        "--data nowhere --html folder": "not a report",
        "--data nowhere --html mine.html/page.html": "Cannot write",
        f"--data nowhere --html {'x' * 300}.html": "Cannot write",
    }.items():
        assert cause in cli.refused(f"evaluate p {options}")
    assert Path("mine.html").read_text() == "keep"


def test_an_earlier_page_is_replaced(tmp_path):
    (tmp_path / "page.html").write_text('<meta name="generator" content="rbtool">')
    policy = linear_policy(tmp_path / "p", [-1.0], [0.0])
    assert "Verdict on p" in page_of(tmp_path, policy, data=drift_log(episodes=5))[1]


@slow
def test_matplotlib_is_imported_only_for_a_page():
    code = "import sys, rbtool.jobs.evaluate, rbtool.jobs.inspect_buffer; print(*sys.modules)"
    assert "matplotlib" not in run_python(code).split()


@slow
def test_categories_are_drawn_by_their_labels_and_limits_as_lines(tmp_path):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"ts": pd.date_range("2025-01-01", periods=800, freq="h")})
    log["fan"], log["heat"] = random.choice(["idle", "run"], 800), random.uniform(0, 10, 800)
    log["temp"] = 70 + log.heat.shift(fill_value=0) + random.normal(0, 0.3, 800)
    log["door"] = np.where(random.random(800) < 0.25, "open", "shut")
    schema = {"observation": ["temp", "door"], "action": ["fan", "heat"], "clock": "hour"}
    schema |= {"reward": "next.temp", "limits": ["next.temp <= 78", "abs(heat) < 9"]}
    keys = "agent=bc", "agent.hidden_sizes=[8]", "train.steps=2"
    run = rbtool.train(*keys, data=log, schema=schema, out=tmp_path / "run")
    _, page = page_of(tmp_path, run, data=log, gamma=GAMMA)

    runs = {title.split(",")[0]: svg for title, svg in charts(page).items() if "all runs" in title}
    runs = {name.removesuffix(" (replayed)"): svg for name, svg in runs.items()}
    assert set(runs) == {"temp", "door", "fan", "heat", "reward"}
    assert [name for name, svg in runs.items() if LIMIT in svg] == ["temp"]
    assert [title for title in charts(page) if "mean error" in title] == ["temp, mean error"]
    logged = re.search(r"door = open [\d.]+% ([\d.]+)%", words(page))
    assert float(logged[1]) == approx(100 * (log.door == "open").mean(), abs=3)

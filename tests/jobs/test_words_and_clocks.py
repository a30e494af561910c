"""Categories and clocks through training, acting, the judge and export."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import torch

import rbtool
from rbtool import InputError
from rbtool.logs.schema import load_schema
from rbtool.models.bootstrap import Folds
from rbtool.models.identification import learn_simulator
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.simulated_limits import SimulatedLimits
from rbtool.sources import open_source
from tests.jobs.test_auto import here, plan  # noqa: F401

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curves")]

# The middle word in alphabetical order has the highest need, so a code is no quantity.
NEEDS = {"clean": -0.6, "idle": 0.6, "run": 0.0}
SCHEMA = {
    "observation": ["temp", "mode"],
    "action": {"heat": {"low": -2, "high": 2}},
    "reward": "-abs(next.temp) - (mode == 'clean') * heat",
    "clock": "hour",
    "time": {"column": "ts", "zone": "Europe/Berlin"},
}
NOW = {"ts": "2025-01-20 06:00", "temp": 0.1, "mode": "idle"}
TINY = ["agent.hidden_sizes=[16]", "train.batch_size=32", "train.steps=3"]


def plant(rows=900, modes=tuple(NEEDS), seed=0):
    """The controller meets each mode's need, and heats more in the morning."""
    random, times = np.random.default_rng(seed), pd.date_range("2025-01-01", periods=rows, freq="h")
    mode = random.choice(modes, rows // 3).repeat(3)
    need = np.array([NEEDS.get(word, 0) for word in mode])
    heat = (
        need + 0.4 * np.sin(2 * np.pi * times.hour.to_numpy() / 24) + 0.1 * random.normal(size=rows)
    )
    temp = np.zeros(rows)
    for row in range(rows - 1):
        temp[row + 1] = 0.5 * temp[row] + heat[row] - need[row] + 0.05 * random.normal()
    return pd.DataFrame({"ts": times, "temp": temp, "mode": mode, "heat": heat})


def train(out, *overrides, data=None, schema=SCHEMA):
    return rbtool.train(*overrides, data=plant() if data is None else data, schema=schema, out=out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    schema = SCHEMA | {"categories": {"mode": [*NEEDS, "trip"]}}
    options = "agent=bc", "agent.hidden_sizes=[64]", "train.steps=1000"
    return train(tmp_path_factory.mktemp("words") / "run", *options, schema=schema).out


def test_a_policy_takes_words_and_times(run):
    policy = rbtool.load_policy(run)
    frame = pd.DataFrame({"mode": ["Clean", "idle", "run"], "temp": 0.1, "ts": NOW["ts"]})
    assert policy(frame)[:, 0] == pytest.approx([-0.2, 1.0, 0.4], abs=0.15)
    action = policy(np.array([0.1, 1, 1, 0]))
    same = [
        NOW,
        pd.Series(NOW),
        NOW | {"ts": pd.Timestamp(NOW["ts"])},
        NOW | {"ts": np.datetime64("2025-01-20T06:00")},
        NOW | {"ts": datetime(2025, 7, 20, 4, tzinfo=UTC)},
        NOW | {"ts": datetime(2025, 1, 20, 5, tzinfo=UTC).timestamp()},
        {"temp": 0.1, "mode": 1, "hour_sin": 1, "hour_cos": 0},
    ]
    for observation in same:
        assert policy(observation) == pytest.approx(action, abs=1e-5), observation
    frame = frame.assign(ts=pd.to_datetime(frame.ts), mode=frame["mode"].astype("category"))
    assert policy(frame)[1] == pytest.approx(action, abs=1e-5)
    with pytest.raises(InputError, match="lacks ts, from which the policy computes hour_sin"):
        policy({"temp": 0.1, "mode": "idle"})


@pytest.mark.parametrize("word", ["defrost", "trip"])
def test_a_word_that_training_never_saw_is_refused(run, word):
    policy, strange = rbtool.load_policy(run), NOW | {"mode": word}
    for act in (policy, controller := policy.start()):
        with pytest.raises(InputError, match=f"'{word}' in 'mode', which the policy never saw"):
            act(strange)
    assert not controller.familiar
    controller(NOW | {"mode": None})
    assert not controller.familiar
    assert policy.familiar([NOW, strange, NOW | {"ts": None}]).tolist() == [True, False, False]
    with pytest.raises(InputError, match="'trip' in 'mode'"):
        policy(np.array([0.1, 3, 1, 0]))


def test_an_export_takes_the_codes(tmp_path):
    schema = SCHEMA | {"categories": {"mode": [*NEEDS, "trip"]}}
    policy = train(tmp_path / "run", "agent=bc", "agent.history=2", *TINY, schema=schema).policy
    rbtool.export(tmp_path / "run", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["observation_labels"] == {"mode": [*NEEDS, "trip"]}
    assert metadata["unseen_labels"] == {"mode": ["trip"]}
    assert metadata["clock"]["formulas"]["hour_cos"] == "cos(2 pi (seconds since midnight) / 86400)"
    rows = np.float32([[0.1, code, 1, 0] for code in (1, 3, 0.5, np.nan)])
    memory = np.zeros([4, *metadata["inputs"]["memory"]["shape"]], np.float32)
    actions, familiar, _ = session.run(None, {"observation": rows, "memory": memory})
    assert familiar.tolist() == [True, False, False, False]
    assert actions[0] == pytest.approx(policy.start()(NOW), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    ["cql", "iql", "td3_bc", "rebrac", "calql", "iql buffer.frame_stack=2", "cql agent.history=3"],
)
def test_agents_read_a_flag_for_each_word(tmp_path, options):
    policy = rbtool.load_policy(train(tmp_path / "run", *f"agent={options}".split(), *TINY).out)
    assert policy.encoder.size == {"2": 2 * 6, "3": 3 * (6 + 1)}.get(options[-1], 6)
    act = policy.start()
    assert np.isfinite(act(NOW)).all() and act.familiar


def test_other_logs_are_aligned_by_word(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in ("first", "second")]
    plant(90, ["run", "idle"]).to_csv(paths[0], index=False)
    plant(90, ["run", "clean"]).to_csv(paths[1], index=False)
    first = train(tmp_path / "run", "agent=bc", *TINY, data=paths)
    assert first.policy.metadata["observation_labels"] == {"mode": ["idle", "run", "clean"]}
    resumed = rbtool.train("train.steps=5", resume=first.out)
    assert resumed.updates == 5

    later = train(tmp_path / "later", f"init_from={first.out}", "train.steps=2", data=paths[1])
    assert later.policy.metadata["observation_labels"] == {"mode": ["idle", "run", "clean"]}
    assert later.policy.familiar(NOW | {"temp": 0.0})
    with pytest.raises(InputError, match=r"'defrost' in 'mode', which the agent of .* never saw"):
        train(tmp_path / "new", f"init_from={first.out}", data=plant(90, ["defrost"]))


def test_the_simulator_keeps_to_logged_words_and_replays_the_clock(run):
    log = open_source(plant(), SCHEMA | {"categories": {"mode": [*NEEDS, "trip"]}})
    steps = LoggedSteps([log], rbtool.load_policy(run).signature, gamma=0.9)
    flags = [f"mode = {word}" for word in (*NEEDS, "trip")]
    assert steps.measurement_names == ["temp", *flags, "hour_sin", "hour_cos"]
    generator = torch.Generator().manual_seed(0)
    folds = Folds.draw(torch.arange(len(steps.sequence)) // 30, 2, generator)
    schema = load_schema(SCHEMA | {"effects": {"heat": {"mode = run": "up"}}})
    simulator = learn_simulator(steps, schema, folds, generator, 60, lambda done, total: None)
    assert simulator.structure.inputs == (5, 6)
    assert simulator.steps.formula is not None
    limits = SimulatedLimits(['mode != "idle"'], steps)
    is_broken = limits.in_log(margins=torch.ones(7))[:, 0].numpy()
    assert is_broken.tolist() == (plant()["mode"] == "idle")[steps.sequence].tolist()
    simulated = simulator.forecast(10).simulated
    assert (
        simulated[..., 1:5].flatten(0, 1).unique(dim=0).tolist() == torch.eye(4)[[2, 1, 0]].tolist()
    )
    assert (simulated[0, :, 1:5] != simulated[-1, :, 1:5]).any()


def test_the_judge_reads_another_log_by_word(run, tmp_path, monkeypatch):
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.STAGES", (200, 200, 400))
    other, page = plant(600, ["run", "idle"], seed=1), tmp_path / "page.html"
    schema = SCHEMA | {"categories": {"mode": ["run", "idle"]}, "inputs": "mode"}
    report = rbtool.evaluate(run, data=other, schema=schema, gamma=0.8, html=page)["estimate"]
    assert report["simulator"]["inputs"][::5] == ["mode = clean", "hour_cos"]
    assert report["effects"] == {"heat": {"temp": "up"}}
    # The clone acts as the logged controller did, which it would not if the words were mixed up.
    assert report["improvement"]["value"] == pytest.approx(0, abs=0.2)
    assert "one label to another" in page.read_text("utf-8")
    with pytest.raises(InputError, match="'defrost' in 'mode', which the policy never saw"):
        rbtool.evaluate(run, data=plant(90, ["run", "defrost"]), schema=SCHEMA)


def test_numbered_states_are_a_table(tmp_path):
    random, rows = np.random.default_rng(0), 3000
    state, action = random.integers(100, size=rows) * 7, random.integers(2, size=rows)
    log = pd.DataFrame({"state": state, "action": action, "reward": 1.0 * (action == state % 2)})
    log["episode"], log["terminated"] = np.arange(rows) // 3, np.arange(rows) % 3 == 2
    options = "agent=cql", "agent.hidden_sizes=[32]", "train.steps=400", "agent.critic_lr=0.01"
    result = train(tmp_path / "run", *options, data=log, schema={"categories": "state"})
    chosen = result.policy(log[["state"]])
    assert (chosen == state % 2).mean() > 0.95
    assert result.policy(np.array([14.0])) == result.policy({"state": 14}) == 0
    estimate = rbtool.evaluate(result.out, data=log)["estimate"]
    assert estimate["method"] == "dr"
    with pytest.raises(InputError, match="'15' in 'state'"):
        result.policy({"state": 15})


def test_the_model_based_agent_learns_what_each_word_needs(tmp_path):
    options = "agent.simulator_updates=500 agent.run_steps=8 agent.gamma=0.8 train.steps=30"
    schema = SCHEMA | {"reward": "-abs(next.temp)"}
    overrides = f"agent=model_based agent.hidden_sizes=[32,32] {options}".split()
    policy = train(tmp_path / "run", *overrides, schema=schema).policy
    frame = pd.DataFrame({"mode": list(NEEDS), "temp": 0.0, "ts": "2025-01-20 12:00"})
    assert policy(frame)[:, 0] == pytest.approx(list(NEEDS.values()), abs=0.2)


def test_auto_chooses_by_word(cli, here):  # noqa: F811
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"obs": random.choice(list(NEEDS), 600), "action": random.integers(2, size=600)}
    )
    log["reward"], log["terminated"] = 1.0 * (log.action == (log.obs == "idle")), True
    log.to_csv("log.csv", index=False)
    learner = {"agent": "dqn", "updates": 100, "hidden_sizes": [8], "critic_lr": 0.05}
    cli.ok(f"train {plan(learner=learner)} data=log.csv out=run")
    assert rbtool.load_policy("run")({"obs": list(NEEDS)}).tolist() == [0, 1, 0]


def test_an_action_that_a_refusal_withheld_is_not_taken_as_applied(tmp_path):
    schema = SCHEMA | {"action": {"heat": {"low": -2, "high": 2, "max_change": 0.01}}}
    act = train(tmp_path / "run", "agent=bc", *TINY, schema=schema).policy.start(action=[2.0])
    first = act(NOW)
    with pytest.raises(InputError, match="never saw"):
        act(NOW | {"mode": "defrost"})
    assert first - act(NOW) == pytest.approx(0.01, abs=1e-4)

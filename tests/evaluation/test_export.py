import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool.agents.policy_file import save_policy
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import OBSERVATION, dotted
from tests.agents.support import FOUR, make_task
from tests.agents.test_contract import AGENTS, PIXELS, full_batch
from tests.jobs.support import SMALL

VECTOR = spaces.Box(-5, 5, (3,), np.float64)
WIDE = spaces.Box(np.array([60.1, -1]), np.array([90.3, 0]), dtype=np.float64)
MIXED = spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), VECTOR])


def draw(space, rows):
    space.seed(0)
    return batched([space.sample() for _ in range(rows)])


def batched(samples):
    if isinstance(first := samples[0], dict):
        return {key: batched([one[key] for one in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(batched, zip(*samples, strict=True)))
    array = np.stack(samples)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def session_of(file):
    return pytest.importorskip("onnxruntime").InferenceSession(file)


def exported(policy, folder, name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxscript")
    save_policy(policy, folder / "policy", {})
    return rbtool.load_policy(folder / "policy"), rbtool.export(folder / "policy", folder / name)


def assert_onnx_agrees(policy, folder):
    policy, report = exported(policy, folder, "p.onnx")
    session, space = session_of(report["path"]), policy.observation_space
    for rows in (1, 2, 33):
        observation = draw(space, rows)
        feed = {dotted(OBSERVATION + k): leaf_value(observation, k) for k in leaf_spaces(space)}
        mask = np.eye(4, dtype=bool)[np.arange(rows) % 4] if policy.takes_mask else None
        (action,) = session.run(["action"], feed | ({} if mask is None else {"action_mask": mask}))
        np.testing.assert_allclose(action, policy(observation, mask), rtol=1e-5, atol=1e-5)
        assert action.dtype == report["outputs"]["action"]["dtype"] != "float64"
    return report


@pytest.mark.slow
@pytest.mark.parametrize(("name", "actions"), AGENTS)
def test_every_agent_runs_in_onnxruntime(name, actions, tmp_path):
    task = make_task(VECTOR, actions if actions is FOUR else WIDE)
    agent = getattr(rbtool, name)(task, hidden_sizes=[8])
    agent.update(full_batch(task))
    assert_onnx_agrees(agent.policy, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "inputs"),
    [
        (make_task(PIXELS, WIDE), ["observation.image", "observation.speed"]),
        (make_task(MIXED, spaces.Discrete(5, start=-2)), [f"observation.{n}" for n in range(3)]),
        (make_task(VECTOR, FOUR, takes_mask=True), ["observation", "action_mask"]),
    ],
)
def test_each_part_of_an_observation_is_an_input(task, inputs, tmp_path):
    report = assert_onnx_agrees(rbtool.Policy.for_task(task, [8]), tmp_path)
    assert list(report["inputs"]) == inputs


@pytest.mark.parametrize("space", [VECTOR, PIXELS])
def test_a_torch_program_takes_any_batch(space, tmp_path):
    policy, report = exported(
        rbtool.Policy.for_task(make_task(space, WIDE), [8]), tmp_path, "p.pt2"
    )
    extras = {"rbtool.json": ""}
    program = torch.export.load(report["path"], extra_files=extras).module()
    assert json.loads(extras["rbtool.json"])["action_low"] == [60.1, -1]
    for rows in (1, 7):
        observation = draw(space, rows)
        action = program(torch.utils._pytree.tree_map(torch.from_numpy, observation))
        np.testing.assert_allclose(action, policy(observation), rtol=1e-5, atol=1e-5)


def test_rounding_to_float32_stays_inside_the_bounds(tmp_path):
    policy = rbtool.Policy.for_task(make_task(VECTOR, WIDE), [8])
    program = torch.export.load(exported(policy, tmp_path, "p.pt2")[1]["path"]).module()
    actions = program(1e6 * torch.from_numpy(draw(VECTOR, 50))).double().numpy()
    assert all(WIDE.contains(action) for action in actions)
    assert actions[:, 0].min() == pytest.approx(60.1) or actions[:, 0].max() == pytest.approx(90.3)


@pytest.mark.slow
def test_columns_and_labels_travel_with_the_policy(cli):
    pytest.importorskip("onnxscript")
    rows = [f"{n % 7},{n % 5},{('idle', 'high')[n % 2]},1" for n in range(40)]
    Path("log.csv").write_text("\n".join(["temp,flow,action,reward", *rows]))
    cli.ok("train data=log.csv agent=bc agent.hidden_sizes=[8] train.steps=2 out=r")
    assert "high" in cli.ok("export r p.onnx").out
    metadata = session_of("p.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["observation_names"]) == ["temp", "flow"]
    assert json.loads(metadata["action_labels"]) == ["high", "idle"]


def test_an_input_that_float32_would_blur_is_reported(tmp_path, caplog):
    policy = rbtool.Policy.for_task(make_task(VECTOR, WIDE), [8])
    policy.encoder.mean[0] = 1e9
    exported(policy, tmp_path, "p.pt2")
    assert "survive float32" in caplog.text


def test_a_file_is_replaced_only_when_asked(cli):
    cli.ok("collect collector.total_frames=50 out=d")
    cli.ok(f"train data=d {SMALL} train.steps=2 out=r")
    Path("p.pt2").write_text("mine")
    assert "--overwrite" in cli.refused("export r p.pt2")
    assert ".onnx" in cli.refused("export r p.bin")
    assert cli.json("export r p.pt2 --overwrite --checkpoint best")["checkpoint"] == "best"
    assert torch.export.load("p.pt2").module()(torch.zeros(3, 4)).shape == (3,)

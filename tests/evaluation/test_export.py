import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import OBSERVATION, dotted
from rbtool.evaluation import export
from rbtool.models.policy_file import save_policy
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


@pytest.mark.campaign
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
    assert "DOUBLE" not in tensor_types("p.onnx")


def run_export(report, observation):
    if report["format"] == "onnx":
        return session_of(report["path"]).run(["action"], {"observation": observation})[0]
    return torch.export.load(report["path"]).module()(torch.from_numpy(observation)).numpy()


def tensor_types(file):
    onnx = pytest.importorskip("onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {one.type.tensor_type.elem_type for one in values}
    types |= {one.data_type for one in graph.initializer}
    return set(map(onnx.TensorProto.DataType.Name, types))


def policy_around(offset, space, actions):
    policy = rbtool.Policy.for_task(make_task(space, actions), [8])
    policy.encoder.mean.fill_(offset)
    policy.encoder.scale.fill_(3)
    return policy


@pytest.mark.parametrize("name", ["p.pt2", pytest.param("p.onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_observations_with_a_large_offset_keep_their_actions(name, dtype, tmp_path):
    space = spaces.Box(0, 2e9, (3,), dtype)
    policy, report = exported(policy_around(1e9 + 0.5, space, FOUR), tmp_path, name)
    observation = np.random.default_rng(0).normal(1e9, 10, (500, 3)).astype(dtype)
    assert report["inputs"]["observation"]["dtype"] == dtype
    assert len(set(policy(observation))) > 1
    np.testing.assert_array_equal(run_export(report, observation), policy(observation))


def test_actions_with_a_large_offset_stay_apart(tmp_path):
    actions = spaces.Box(1e9, 1e9 + 2, (1,), np.float64)
    policy, report = exported(policy_around(0, VECTOR, actions), tmp_path, "p.pt2")
    observation = draw(VECTOR, 20)
    assert report["outputs"]["action"]["dtype"] == "float64"
    np.testing.assert_allclose(run_export(report, observation), policy(observation), 0, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (MIXED, WIDE),
        (spaces.Box(0, 2000, (3,), np.int64), spaces.Box(0, 9, (2,), np.int64)),
        (spaces.Box(0, 2000, (3,), np.float16), spaces.Box(0, 9, (2,), np.float16)),
    ],
)
def test_an_ordinary_onnx_file_has_no_float64(space, actions, tmp_path):
    report = exported(policy_around(1000.1, space, actions), tmp_path, "p.onnx")[1]
    assert "FLOAT" in (types := tensor_types(report["path"]))
    assert "DOUBLE" not in types


@pytest.mark.parametrize(
    ("name", "actions"),
    [("p.pt2", FOUR), ("p.pt2", WIDE), pytest.param("p.onnx", WIDE, marks=pytest.mark.slow)],
)
def test_an_export_that_acts_otherwise_is_not_written(name, actions, tmp_path, monkeypatch):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxscript")
    save_policy(policy_around(0, VECTOR, actions), tmp_path / "policy", {})
    monkeypatch.setattr(export, "leaf_value", lambda values, key: -values)
    (tmp_path / name).write_text("the earlier export")
    with pytest.raises(rbtool.JobError, match="other actions"):
        rbtool.export(tmp_path / "policy", tmp_path / name, overwrite=True)
    assert (tmp_path / name).read_text() == "the earlier export"


def test_a_file_is_replaced_only_when_asked(cli):
    cli.ok("collect collector.total_frames=50 out=d")
    cli.ok(f"train data=d {SMALL} train.steps=2 out=r")
    Path("p.pt2").write_text("mine")
    assert "--overwrite" in cli.refused("export r p.pt2")
    assert ".onnx" in cli.refused("export r p.bin")
    assert cli.json("export r p.pt2 --overwrite --checkpoint best")["checkpoint"] == "best"
    assert torch.export.load("p.pt2").module()(torch.zeros(3, 4)).shape == (3,)


# Memory, max_change and familiar

FORMATS = ["p.pt2", pytest.param("p.onnx", marks=pytest.mark.slow)]
HEAT = spaces.Box(0, 100, (1,))
RANGES = {"logged_ranges": {"observation": {"low": [-5.0] * 3, "high": [5.0] * 3}}}


def program_of(policy, folder, name, facts=RANGES, **options):
    """Export a policy. Return it as loaded, the report, and a function of the program's inputs."""
    save_policy(policy, folder / "policy", facts)
    report = rbtool.export(folder / "policy", folder / name, **options)
    if name.endswith(".onnx"):
        session = session_of(report["path"])

        def run(*inputs):
            return session.run(None, dict(zip(report["inputs"], inputs, strict=True)))
    else:
        program = torch.export.load(report["path"]).module()

        def run(*inputs):
            return [output.numpy() for output in program(*map(torch.from_numpy, inputs))]

    return rbtool.load_policy(folder / "policy"), report, run


@pytest.mark.parametrize(
    ("name", "actions", "history", "max_change"),
    [
        ("p.pt2", FOUR, 1, None),
        ("p.pt2", WIDE, 3, [0.3, None]),
        ("p.pt2", spaces.Box(1e9, 1e9 + 2, (1,), np.float64), None, [0.01]),
        pytest.param("p.onnx", FOUR, 1, None, marks=pytest.mark.slow),
        pytest.param("p.onnx", WIDE, 3, [0.3, None], marks=pytest.mark.slow),
    ],
)
def test_a_memory_acts_as_start_does_whatever_the_sensors_give(
    name, actions, history, max_change, tmp_path
):
    policy = rbtool.Policy.for_task(make_task(VECTOR, actions, max_change=max_change), [8], history)
    policy, report, run = program_of(policy, tmp_path, name)
    assert list(report["outputs"]) == ["action", "familiar", "next_memory"]
    described, place = report["inputs"]["memory"], report["memory_layout"]["action"]
    memory, act = np.zeros((5, *described["shape"]), described["dtype"]), policy.start()
    readings, applied = draw(VECTOR, 40).reshape(8, 5, 3), None
    readings[2, 1:, 0] = np.nan, np.inf, 3e38, -9999
    for step, observation in enumerate(readings):
        action, familiar, memory = run(observation, memory)
        np.testing.assert_allclose(action, act(observation, applied=applied), rtol=0, atol=1e-3)
        assert familiar.tolist() == act.familiar.tolist()
        assert familiar.tolist() == [True] + [not 2 <= step < 2 + (history or 1)] * 4
        assert np.isfinite(memory).all()
        if step % 2:
            actions.seed(step)
            action = np.stack([actions.sample() for _ in range(5)])
            memory[:, place["start"] : place["stop"]] = action.reshape(5, -1)
        applied = action
    if name.endswith(".onnx"):
        assert "DOUBLE" not in tensor_types(report["path"])


@pytest.mark.parametrize("name", FORMATS)
def test_no_rounding_takes_a_program_past_max_change(name, tmp_path):
    policy = rbtool.Policy.for_task(make_task(VECTOR, HEAT, max_change=[0.1]), [8])
    _, report, run = program_of(policy, tmp_path, name)
    assert report["memory_layout"] == {
        "action": {"start": 0, "stop": 1},
        "has_action": {"start": 1, "stop": 2},
    }
    last = np.random.default_rng(0).uniform(0, 100, 2000)
    memory = np.stack([last, np.ones(2000)], axis=1).astype(np.float32)
    moves = run(draw(VECTOR, 2000), memory)[0][:, 0].astype(np.float64) - last
    assert -0.1 <= moves.min() < -0.0999 < 0.0999 < moves.max() <= 0.1

    action, familiar, memory = run(draw(VECTOR, 1), np.float32([[np.nan, 1]]))
    assert HEAT.contains(action[0])
    assert (familiar.tolist(), memory.tolist()) == ([False], [[action.item(), 1]])


@pytest.mark.parametrize("name", FORMATS)
def test_a_dead_sensor_gets_a_middling_action_and_a_flag(name, tmp_path):
    policy = rbtool.Policy.for_task(make_task(VECTOR, HEAT), [8])
    policy, report, run = program_of(policy, tmp_path, name, {"sample_period": 60}, familiar=True)
    assert report["sample_period"] == 60
    action, familiar = run(np.float32([[0, 1, 2], [np.nan, 1, 2], [np.inf, 1, 2], [-3e38, 1, 2]]))
    assert familiar.tolist() == [True, False, False, False]
    np.testing.assert_allclose(action, np.full((4, 1), policy([0, 1, 2])), atol=1e-4)


def test_stacks_a_limit_and_a_mask_each_keep_their_place(tmp_path):
    task = make_task(spaces.Box(-5, 5, (2, 3)), HEAT, max_change=[1])
    facts = RANGES | {"frame_stack": 2}
    _, report, run = program_of(rbtool.Policy.for_task(task, [8]), tmp_path, "a.pt2", facts)
    assert [one["shape"] for one in report["inputs"].values()] == [[2, 3], [2]]
    stacks = np.float32([[[0, 0, 0], [1, 1, 1]], [[9, 0, 0], [1, 1, 1]]])
    action, familiar, _ = run(stacks, np.float32([[0, 1], [0, 1]]))
    assert (action.ravel().tolist(), familiar.tolist()) == (pytest.approx([1, 1], 1e-5), [1, 0])

    policy = rbtool.Policy.for_task(make_task(VECTOR, FOUR, takes_mask=True), [8], history=2)
    _, report, run = program_of(policy, tmp_path, "b.pt2")
    memory = np.zeros((4, *report["inputs"]["memory"]["shape"]), np.float32)
    assert run(draw(VECTOR, 4), np.eye(4, dtype=bool), memory)[0].tolist() == [0, 1, 2, 3]

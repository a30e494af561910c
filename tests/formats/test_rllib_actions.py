"""RLlib records a policy's output in [-1, 1], and the environment gets that scaled and clipped."""

import json

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool import InputError
from rbtool.jobs.convert import convert
from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.jobs.sources import open_source
from tests.formats.support import first_values, read_all

BOUNDS = {"action": {"low": 0, "high": 10}}


def write(folder, actions):
    """One episode with the observations of Pendulum."""
    count = len(actions)
    seen = np.random.default_rng(0).uniform(-1, 1, (count + 1, 3)).tolist()
    batch = {
        "type": "SampleBatch",
        "eps_id": [7] * count,
        "obs": seen[:-1],
        "new_obs": seen[1:],
        "actions": [one if isinstance(one, dict) else [one] for one in actions],
        "rewards": list(range(count)),
        "terminateds": [False] * count,
        "truncateds": [False] * (count - 1) + [True],
    }
    path = folder / "output.json"
    path.write_text(json.dumps(batch))
    return path


def loaded(path, schema=None):
    return rbtool.load_dataset(path, schema)[:]["action"].flatten().tolist()


def test_a_schemas_bounds_give_the_environments_units(tmp_path):
    path = write(tmp_path, [-1.0, 0.0, 0.5])
    assert loaded(path, BOUNDS) == [0, 5, 7.5]
    convert(path, tmp_path / "saved", schema=BOUNDS)
    assert loaded(tmp_path / "saved") == loaded(tmp_path / "saved", BOUNDS) == [0, 5, 7.5]
    steps = read_all(open_source(path, BOUNDS | {"reward": "action[0]"}))
    assert first_values(steps, "next", "reward") == [0, 5, 7.5]


def test_without_bounds_the_data_is_inspected_but_not_used(tmp_path):
    path = write(tmp_path, [-1.0, 0.0, 0.5])
    problems = {one["kind"]: one["severity"] for one in inspect_buffer(path)["problems"]}
    assert problems["unknown_action_units"] == "error"
    for use in (
        lambda: rbtool.load_dataset(path),
        lambda: convert(path, tmp_path / "saved"),
        lambda: rbtool.train(data=path, agent="bc", out=tmp_path / "run"),
    ):
        with pytest.raises(InputError, match="does not record their bounds"):
            use()
    assert not (tmp_path / "saved").exists()
    assert loaded(path, {"normalized_actions": False}) == [-1, 0, 0.5]


def test_values_beyond_one_need_the_user_to_say_what_they_are(tmp_path):
    path = write(tmp_path, [0.0, 0.5, 1.5])
    with pytest.raises(InputError, match=r"reach 1\.5.*normalized_actions: true"):
        loaded(path, BOUNDS)
    assert loaded(path, BOUNDS | {"normalized_actions": True}) == [5, 7.5, 10]
    assert loaded(path, BOUNDS | {"normalized_actions": False}) == [0, 0.5, 1.5]
    # With these bounds, both readings agree.
    assert loaded(path, {"action": {"low": -1, "high": 1}}) == [0, 0.5, 1]


def test_only_bounded_parts_of_an_action_are_scaled(tmp_path):
    data = open_source(write(tmp_path, [{"gear": 2, "push": [0.5], "turn": [3.0]}]))
    parts = {"push": spaces.Box(0, 4), "turn": spaces.Box(-np.inf, np.inf)}
    data.use_action_space(spaces.Dict(parts | {"gear": spaces.Discrete(3)}))
    steps = read_all(data)
    data.require_true_steps()
    assert [steps["action", name].item() for name in ("gear", "push", "turn")] == [2, 3, 3]


def test_other_data_refuses_the_key(tmp_path):
    convert(write(tmp_path, [0.0, 0.5]), tmp_path / "saved", schema=BOUNDS)
    with pytest.raises(InputError, match="`normalized_actions` is for RLlib"):
        loaded(tmp_path / "saved", {"normalized_actions": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    "source_of_bounds",
    [
        {"env": "pendulum"},
        {"env": "pendulum", "schema": "missing: split"},
        {"schema": "action: {low: -2, high: 2}"},
    ],
)
def test_a_cloned_policy_acts_in_the_environments_units(tmp_path, source_of_bounds):
    options = dict(source_of_bounds)
    if "schema" in options:
        (tmp_path / "schema.yaml").write_text(options["schema"])
        options["schema"] = tmp_path / "schema.yaml"
    path = write(tmp_path, [0.75] * 200)
    run = rbtool.train(
        data=path,
        agent="bc",
        out=tmp_path / "run",
        train={"steps": 300, "eval_every": 0, "eval_episodes": 1},
        **options,
    )
    assert run.policy(np.zeros(3, np.float32)).item() == pytest.approx(1.5, abs=0.1)

"""What any release saved opens whole, for good. To pass, migrate: never write a sample anew."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import rbtool
from rbtool.buffers.registry import built_in_parts
from rbtool.config.earlier_runs import saved_config
from rbtool.training.checkpoint import Checkpoint
from tests.helpers import assert_same
from tests.promises import later_samples, samples
from tests.promises.samples import CAPACITY, WRITTEN


@pytest.fixture(params=sorted(path.name for path in samples.SAMPLES.iterdir()), autouse=True)
def release(request, tmp_path, monkeypatch):
    """The working folder is a copy of what that release wrote."""
    monkeypatch.chdir(shutil.copytree(samples.SAMPLES / request.param, tmp_path / "copy"))


def by_number(buffer):
    rows = torch.stack(list(buffer.storage[:]))
    return rows[rows["n"].argsort()]


def test_this_version_has_samples():
    assert (samples.SAMPLES / rbtool.__version__).is_dir(), "Run python -m tests.promises.samples"


def recorded(name):
    return json.loads(Path(samples.OUTPUTS_FILE).read_text())[name]


def test_every_built_in_part_is_in_a_sample():
    manifests = (json.loads(file.read_bytes()) for file in samples.SAMPLES.rglob("manifest.json"))
    parts = (part for one in manifests for part in one["buffer"].get("parts", {}).values())
    built_in = {name for role in ("storage", "writer", "sampler") for name in built_in_parts(role)}
    assert {*built_in, "SamplerEnsemble", "Transforms"} <= {part["type"] for part in parts}


@pytest.mark.parametrize("name", samples.buffers())
def test_a_buffer_has_its_rows_and_parts_and_takes_more(name):
    if name == "zstd":
        pytest.importorskip("zstandard")
    path, parts = f"buffers/{name}", samples.buffers()[name]()
    buffer = rbtool.ReplayBuffer.load(path)
    assert_same(by_number(buffer), samples.steps()[-CAPACITY:])
    for role in {"storage", "writer", "sampler"} & set(parts):
        assert isinstance(parts[role], type(getattr(buffer, role)))
    assert buffer.sample().numel() == 4

    newest = samples.steps()[-1]
    newest["n"] = torch.tensor(WRITTEN)
    buffer.add(newest)
    buffer.dumps(path)
    numbers = by_number(rbtool.ReplayBuffer.load(path))["n"]
    assert numbers.tolist() == list(range(WRITTEN + 1))[-CAPACITY:]


def test_priorities_and_options_are_kept():
    batch = rbtool.ReplayBuffer.load("buffers/plain").sample(64)
    weights = samples.PRIORITIES[batch["index"]] ** (-0.5 * 0.25)
    torch.testing.assert_close(batch["priority_weight"], weights)
    assert torch.equal(batch["n"] % CAPACITY, batch["index"])
    assert set(batch["next", "reward"].flatten().tolist()) == {1, 1.5}


def test_a_pass_goes_on_where_it_was():
    pytest.importorskip("zstandard")
    assert [len(batch) for batch in rbtool.ReplayBuffer.load("buffers/zstd")] == [CAPACITY - 4]


def test_python_objects_are_kept():
    buffer = rbtool.ReplayBuffer.load("buffers/items")
    assert repr([buffer[0], buffer[1]]) == repr(samples.items())


def test_the_state_of_a_users_own_code_is_kept():
    code = samples.own_code()
    buffer = rbtool.ReplayBuffer.load(
        "buffers/own", **code, types=[samples.Pair], allow_pickle=True
    )
    assert buffer[1]["pair"].right == Fraction(1, 3)
    assert buffer.sampler.priorities.tolist() == [1, 2]
    buffer.add({"x": torch.tensor([2.0]), "pair": samples.Pair(0, 0)})
    assert buffer[2]["x"].item() == pytest.approx(0, abs=1e-3)  # The mean of all three.


def test_a_policy_with_every_kind_of_input_acts_as_it_did():
    policy, (observation, mask) = (
        rbtool.load_policy("mixed.safetensors"),
        samples.mixed_observations(),
    )
    np.testing.assert_allclose(policy.outputs(observation), recorded("mixed")["scores"], rtol=1e-4)
    assert policy(observation, mask).tolist() == recorded("mixed")["actions"]


def test_an_ensemble_has_its_members_and_weights():
    ensemble = rbtool.ReplayBufferEnsemble.load("buffers/ensemble")
    assert [*ensemble[0][:]["n"], *ensemble[1][:]["n"]] == list(range(WRITTEN))
    assert ensemble.sampler.p[0] == 3 * ensemble.sampler.p[1]


def test_collected_data_is_sound_and_takes_more():
    rbtool.collect("collector.total_frames=8", env="pendulum", out="data/pendulum", append=True)
    report = rbtool.inspect_buffer("data/pendulum", strict=True)
    assert (report["steps"], report["episodes"]) == (40, 4)
    assert [one for one in report["problems"] if one["severity"] == "error"] == []


def parts_like(old, new):
    """A later format may hold more than the old one, and must hold all of that."""
    return {k: parts_like(old[k], new[k]) for k in old} if isinstance(old, dict) else new


# The run's own q_weight or actor_penalty takes the place of these.
REPLACED = {("reach", "td3_bc"), ("reach", "rebrac")}


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_acts_as_it_did_and_resumes(name):
    run = Path("runs", name)
    policy = rbtool.load_policy(run)
    actions = policy(samples.observations(policy))
    np.testing.assert_allclose(actions, recorded(name)["actions"], atol=1e-5)
    assert rbtool.load_policy(run, "best").metadata["checkpoint"] == "best"

    # With no update to make, resuming restores the agent and saves it again.
    saved = Checkpoint.load(run).state["agent"]
    torch.testing.assert_close(
        samples.network_outputs(run), recorded(name)["networks"], rtol=0, atol=1e-5
    )
    again = Checkpoint.load(run).state["agent"]
    torch.testing.assert_close(parts_like(saved, again), saved, rtol=0, atol=0)

    settings = saved_config(run)["agent"]
    assert rbtool.train("train.steps=8", resume=run).updates == 8
    assert parts_like(settings, saved_config(run)["agent"]) == settings
    for key in saved_config(run)["agent"].keys() - settings.keys():  # Newer options stay off.
        assert saved_config(run)["agent"][key] in (None, 1, "likelihood") or (key, name) in REPLACED


class OwnCQL(rbtool.CQL):
    def __init__(self, task, extra=1.0, **options):
        super().__init__(task, **options)


def test_a_run_of_a_subclass_takes_up_no_newer_defaults():
    run = Path("runs", next(name for name in samples.RUNS if name.startswith("cql")))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("rbtool.CQL", f"{__name__}.OwnCQL"))
    expected = {"reach": 1, "average_steps": 1} | saved_config(run)["agent"]
    rbtool.train("train.steps=8", resume=run, trust=True)
    assert parts_like(expected, saved_config(run)["agent"]) == expected
    assert expected["_target_"] == f"{__name__}.OwnCQL"


def later(path):
    if not Path(path).exists():
        pytest.skip("That release had nothing of this kind.")
    return Path(path)


@pytest.mark.parametrize("name", [*later_samples.RUNS, "auto"])
def test_a_later_kind_of_run_acts_as_it_did(name):
    actions = later_samples.episode(later(f"runs/{name}"))
    np.testing.assert_allclose(actions, recorded(name)["episode"], atol=1e-5)


@pytest.mark.parametrize("name", later_samples.RUNS)
def test_a_later_kind_of_run_keeps_its_state_and_resumes(name):
    run = later(f"runs/{name}")
    if "schema" in later_samples.RUNS[name]:
        pytest.importorskip("pyarrow")
    saved = Checkpoint.load(run).state["agent"]
    objects = {key: one for key, one in later_samples.RUNS[name].items() if callable(one)}
    rbtool.train(objects, resume=run)
    again = Checkpoint.load(run).state["agent"]
    np.testing.assert_equal(as_arrays(parts_like(saved, again)), as_arrays(saved))
    assert rbtool.train("train.steps=8", objects, resume=run).updates == 8


def as_arrays(state):
    if isinstance(state, dict):
        return {name: as_arrays(part) for name, part in state.items()}
    return state.numpy() if isinstance(state, torch.Tensor) else state


def test_a_choice_of_auto_is_kept():
    pytest.importorskip("pyarrow")
    run = later("runs/auto")
    winner = json.loads((run / "selection.json").read_text())["winner"]
    assert rbtool.train(resume=run).selection["winner"] == winner


def test_a_buffer_relabels_its_share_of_goals_in_hindsight():
    buffer = rbtool.ReplayBuffer.load(later("buffers/goals"), hindsight=later_samples.Walk())
    assert buffer.sample(64)["observation", "desired_goal"].unique().tolist() == [1, 2]

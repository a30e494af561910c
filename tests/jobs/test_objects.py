"""Classes, factories and instances as arguments of `train`, `collect` and `evaluate`."""

import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from torch import nn

import rbtool
from rbtool import InputError
from tests.jobs.support import SMALL, MeanGap, collected, weights

QUICK = [*SMALL.split(), "train.steps=2"]
ONLINE = [
    *SMALL.split(),
    "mode=online",
    {"collector": {"total_frames": 40, "init_random_frames": 20, "frames_per_batch": 4}},
]
SECRET = "hunter2-token"


class Corridor(gymnasium.Env):
    """Counts its steps, and pays 1 for each."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=7):
        self.length, self.steps, self.is_closed = length, 0, False

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return np.float32([0]), {}

    def step(self, action):
        self.at, self.steps = self.at + 1, self.steps + 1
        return np.float32([self.at]), 1.0, self.at >= self.length, False, {}

    def close(self):
        self.is_closed = True

    def __repr__(self):
        return SECRET


@pytest.fixture
def data(cli):
    collected("env=cartpole collector.total_frames=90")
    return "d"


def config_of(job):
    return yaml.safe_load(Path(job, "config.yaml").read_text())


def local_agent():
    class Scaled(rbtool.CQL):
        def __init__(self, task, factor: float = 1.0, token: str = SECRET, **options):
            super().__init__(task, **options)
            self.factor = factor

        def update(self, batch):
            return super().update(batch) | {"factor": torch.tensor(self.factor)}

    return Scaled


def test_a_local_class_takes_options_beside_it(data):
    agent = local_agent()
    runs = [
        rbtool.train(QUICK, "agent.factor=3", agent=agent, data=data),
        rbtool.train(QUICK, agent={"_target_": agent, "factor": 3}, data=data),
        rbtool.train(QUICK, agent=partial(agent, factor=3), data=data),
    ]
    for run in runs:
        assert (run.agent, run.metrics["factor"]) == ("Scaled", 3)
        saved = config_of(run)["agent"]
        assert (saved["_target_"], saved["factor"]) == ("<given>.Scaled", 3)
        assert "token" not in saved
    with pytest.raises(InputError, match=r"Did you mean 'agent\.factor'"):
        rbtool.train("agent.factr=3", agent=agent, data=data)


def test_a_built_in_class_is_its_option(data):
    by_class = rbtool.train(QUICK, agent=rbtool.IQL, data=data, env="none")
    by_name = rbtool.train(QUICK, agent="iql", data=data, env="none")
    assert config_of(by_class)["agent"] == config_of(by_name)["agent"]
    assert torch.equal(weights(by_class), weights(by_name))


def test_resuming_asks_for_the_objects_and_takes_them(cli, data):
    objects = {"agent": local_agent(), "env": lambda: gymnasium.make("CartPole-v1")}
    whole = rbtool.train(QUICK, "train.steps=4", "agent.factor=3", data=data, **objects)
    run = rbtool.train(QUICK, "agent.factor=3", data=data, out="r", **objects)
    for trust in (False, True):
        with pytest.raises(InputError, match=r"lambda, Scaled .* env=\.\.\., agent=\.\.\."):
            rbtool.train(resume=run, trust=trust)
    with pytest.raises(InputError, match=r"cannot change agent\._target_"):
        rbtool.train(resume=run, **objects | {"agent": MeanGap})
    again = rbtool.train("train.steps=4", resume=run, **objects)
    assert torch.equal(weights(again), weights(whole)) and again.metrics["factor"] == 3

    with pytest.raises(InputError, match=r"r had Scaled from Python"):
        rbtool.train(init_from=run, trust=True)
    later = rbtool.train("train.steps=1", init_from=run, **objects)
    assert later.metrics["factor"] == 3 and later.final_return


def test_the_command_line_takes_an_object_by_its_name(cli, data):
    agent = type("MeanGap", (MeanGap,), {})
    rbtool.train(QUICK, agent=agent, env=gymnasium.make("CartPole-v1"), data=data, out="r")
    with pytest.raises(InputError, match=r"env\.id=ID agent\._target_=MODULE\.CLASS"):
        rbtool.train(resume="r")
    target = "tests.jobs.support.MeanGap"
    cli.ok(f"train --resume r train.steps=3 env.id=CartPole-v1 agent._target_={target}")
    assert config_of("r")["agent"]["_target_"] == target


def test_an_importable_class_is_recorded_by_its_path(data):
    run = rbtool.train(QUICK, agent=MeanGap, data=data, env="none")
    assert config_of(run)["agent"]["_target_"] == "tests.jobs.support.MeanGap"
    with pytest.raises(InputError, match="If you trust it"):
        rbtool.train(resume=run)
    assert rbtool.train("train.steps=3", resume=run, agent=MeanGap).updates == 3
    assert rbtool.train("train.steps=4", resume=run, trust=True).updates == 4


def test_a_function_may_make_an_agent_with_the_usual_needs(data):
    run = rbtool.train("train.steps=1", agent=lambda task: rbtool.BC(task), data=data, env="none")
    assert run.updates == 1
    needy = type("Needy", (rbtool.CQL,), {"needs": ("reward", "return_to_go")})
    with pytest.raises(InputError, match=r"Needy shows its `needs` .* pass that class"):
        rbtool.train(agent=lambda task: needy(task), data=data)


def test_an_option_may_be_an_object(data):
    class Hooked(rbtool.BC):
        def __init__(self, task, hook, **options):
            super().__init__(task, **options)
            hook(task.seed)

    seeds, sizes = [], []
    objects = {
        "agent": {"_target_": Hooked, "hook": seeds.append},
        "buffer.transforms": [lambda batch: sizes.append(len(batch)) or batch],
    }
    run = rbtool.train(QUICK, objects, data=data, seed=5, env="none")
    assert seeds == [5] and set(sizes) == {16}
    with pytest.raises(InputError, match=r"\{'buffer\.transforms': \.\.\.\}"):
        rbtool.train(resume=run)
    assert rbtool.train("train.steps=3", objects, resume=run).updates == 3


def pooled(runs):
    """Return the runs in each of the groups that `evaluate` finds, by their positions."""
    paths = [str(run.out) for run in runs]
    groups = rbtool.evaluate(runs, episodes=1)["groups"]
    assert len({group["agent"] for group in groups}) == len(groups)
    return [list(map(paths.index, group["runs"])) for group in groups]


def scaling(factor):
    return lambda batch: batch.set(("next", "reward"), factor * batch["next", "reward"])


def test_objects_of_one_name_stay_apart_and_their_seeds_pool(data):
    def train(seed, factor):
        keys = {"buffer.transforms": [scaling(factor)]}
        return rbtool.train(QUICK, keys, agent="bc", data=data, seed=seed)

    runs = [train(seed, factor) for seed, factor in enumerate([1, 2, 1, 2])]
    assert pooled(runs) == [[0, 2], [1, 3]]
    keys = {"buffer.transforms": []}
    later = [rbtool.train(QUICK, keys, init_from=run, seed=n) for n, run in enumerate(runs[:3])]
    assert pooled(later) == [[0, 2], [1]]
    rbtool.train({"buffer.transforms": [scaling(1)]}, resume=runs[0])
    assert pooled(runs) == [[0, 2], [1, 3]]


def test_buffers_with_other_transforms_stay_apart(data):
    def train(seed, factor):
        buffer = rbtool.ReplayBuffer(
            storage=rbtool.LazyTensorStorage(90), transform=scaling(factor)
        )
        buffer.extend(rbtool.load_dataset(data)[:])
        return rbtool.train(QUICK, agent="bc", data=buffer, env="cartpole", seed=seed)

    assert pooled([train(seed, factor) for seed, factor in enumerate([1, 2, 1])]) == [[0, 2], [1]]


@pytest.mark.slow
def test_encoders_of_one_class_stay_apart_and_their_seeds_pool(data):
    def train(seed, activation):
        keys = {"agent.encoder": nn.Sequential(nn.LazyLinear(4), activation())}
        return rbtool.train(QUICK, keys, agent="bc", data=data, seed=seed)

    runs = [train(seed, one) for seed, one in enumerate([nn.Tanh, nn.ReLU, nn.Tanh])]
    assert pooled(runs) == [[0, 2], [1]]


def test_a_factory_takes_kwargs_and_wrappers_and_its_environments_are_closed(cli):
    made = []

    def make(length):
        made.append(Corridor(length))
        return made[-1]

    limit = {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 4}
    run = rbtool.train(ONLINE, {"env.kwargs.length": 9, "env.wrappers": [limit]}, env=make)
    assert run.final_return == 4 and run.env == "<given>.make (length=9, TimeLimit)"
    assert len(made) == 2 and all(env.is_closed and env.length == 9 for env in made)
    with pytest.raises(InputError, match="missing a required argument: 'length'"):
        rbtool.train(ONLINE, env=make)
    with pytest.raises(InputError, match="same environment each time"):
        rbtool.train(ONLINE, env=lambda: made[0])


def test_an_instance_is_stepped_by_the_collector_alone_and_stays_open(cli):
    env = Corridor()
    run = rbtool.train(ONLINE, "train.eval_every=1", env=env, agent="dqn")
    assert (env.steps, env.is_closed, run.final_return) == (40, False, 7)
    steps = rbtool.load_dataset(run.out / "replay")[:]
    assert steps["next", "observation"].flatten().tolist() == [n % 7 + 1 for n in range(40)]
    assert not any(SECRET.encode() in file.read_bytes() for file in run.out.rglob("*.*"))

    env.lock = threading.Lock()
    with pytest.raises(InputError, match=r"train\.eval_every=0.* cannot be copied"):
        rbtool.train(ONLINE, env=env)
    assert rbtool.train(ONLINE, "train.eval_every=0", env=env).frames == 40


def test_data_from_an_object_asks_for_it(cli, caplog):
    env = Corridor(5)
    data = rbtool.collect({"collector.total_frames": 40, "env.num_envs": 2}, env=env)
    assert (data.returns["mean"], env.steps, env.is_closed) == (5, 20, False)
    run = rbtool.train(QUICK, data=data, trust=True)
    assert run.final_return is None and "Corridor(), from Python" in caplog.text
    run = rbtool.train(QUICK, data=data, env=env)
    assert run.final_return == 5 and not env.is_closed
    with pytest.raises(InputError, match="Pass it again in Python as env="):
        rbtool.train(mode="finetune", init_from=run)


def test_evaluate_asks_for_the_environment_and_takes_it(cli):
    run = rbtool.train(ONLINE, "env.kwargs.length=3", env=Corridor, agent="dqn")
    for trust in (False, True):
        with pytest.raises(InputError, match="Corridor, from Python"):
            rbtool.evaluate(run, trust=trust)
    env = Corridor(5)
    reports = [
        rbtool.evaluate(run, env=one, episodes=2) for one in (Corridor, env, lambda: Corridor(4))
    ]
    assert [report["return"]["mean"] for report in reports] == [3, 5, 4]
    assert (env.steps, env.is_closed) == (10, False)
    with pytest.raises(InputError, match="render_mode='rgb_array'"):
        rbtool.evaluate(run, env=env, video="a.gif")


def test_collect_takes_a_policy(data):
    frames = {"collector.total_frames": 30}

    def actions(*overrides, **keys):
        result = rbtool.collect(frames, *overrides, **keys)
        return rbtool.load_dataset(result)[:]["action"].tolist()

    assert actions(policy=lambda observation: 1) == [1] * 30
    assert set(actions("policy.noise=0.9", policy=lambda observation: 1)) == {0, 1}
    run = rbtool.train(QUICK, data=data)
    from_file = actions("policy=checkpoint", {"policy.path": run})
    assert actions(policy=run.policy, env="auto") == actions(policy=run) == from_file
    with pytest.raises(InputError, match="does not fit"):
        actions(policy=run.policy, env=Corridor)


def test_each_buffer_gets_its_own_copy_of_a_sampler(data):
    used = []

    class First(rbtool.Sampler):
        def sample(self, storage, batch_size):
            self.begin(storage, batch_size)
            used.append((self, storage))
            return torch.zeros(batch_size, dtype=torch.int64), {}

    sampler = First()
    run = rbtool.train(QUICK, data=[data, data], sampler=sampler, env="none")
    assert len({id(one) for one, _ in used}) == len({id(one) for _, one in used}) == 2
    assert sampler.storage is None
    assert rbtool.train("train.steps=3", resume=run, sampler=sampler).updates == 3
    run = rbtool.train(ONLINE, sampler=First, env=Corridor, agent="dqn")
    more = {"collector.total_frames": 48}
    assert rbtool.train(more, resume=run, sampler=First, env=Corridor).frames == 48


@pytest.mark.parametrize(
    ("sampler", "keys"),
    [
        (rbtool.PrioritizedSampler(alpha=0.3), "sampler=prioritized sampler.alpha=0.3"),
        (rbtool.SliceSampler(slice_len=4), "sampler=slice sampler.slice_len=4"),
    ],
)
def test_a_built_in_sampler_is_recorded_by_its_options(data, sampler, keys):
    run = rbtool.train(QUICK, data=data, sampler=sampler, env="none")
    assert torch.equal(weights(run), weights(rbtool.train(QUICK, keys.split(), data=data)))
    assert rbtool.train("train.steps=3", resume=run).updates == 3
    assert rbtool.train("train.steps=4", resume=run, sampler=sampler).updates == 4


@pytest.mark.slow
def test_workers_get_local_objects(cli):
    keys = {"collector.total_frames": 24, "collector.frames_per_batch": 12, "collector": "sync"}
    data = rbtool.collect(keys, env=lambda: Corridor(3), policy=lambda observation: 1)
    assert data.returns["mean"] == 3 and rbtool.load_dataset(data)[:]["action"].all()


@pytest.mark.slow
def test_auto_takes_a_local_candidate_and_keeps_the_environment_here(cli):
    data = rbtool.collect({"collector.total_frames": 300}, env=Corridor)
    env, agent = Corridor(), local_agent()
    env.lock = threading.Lock()
    listed = yaml.safe_load((Path(rbtool.conf.__file__).parent / "agent/auto.yaml").read_text())
    keys = {f"agent.candidates.{name}": None for name in listed["candidates"] if name != "clone"}
    keys |= {"agent.history": None, "agent.candidates.clone.updates": 4}
    keys["+agent.candidates.mine"] = {"agent": agent, "updates": 4, "hidden_sizes": [8]}
    configs = []
    logger = SimpleNamespace(log=lambda *row: None, log_config=configs.append, lock=env.lock)
    run = rbtool.train(keys, agent="auto", data=data, env=env, logger=logger)
    assert configs == [config_of(run)]
    mine = run.selection["candidates"][-1]
    assert (mine["agent"], run.final_return) == ("Scaled", 7) and mine["updates"]
    again = {"agent.candidates.mine.agent": agent}
    assert rbtool.train(again, resume=run, env=env, logger="csv").final_return == 7

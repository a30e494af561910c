"""The commands as Python functions."""

import logging
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import rbtool
from tests.jobs.support import SMALL, weights

QUICK = [*SMALL.split(), "train.steps=2"]


@pytest.fixture
def data(cli):
    return rbtool.collect("env=cartpole", {"collector.total_frames": 90}, out=Path("a b,c=d"))


def test_they_do_what_the_commands_do(cli, data):
    run = rbtool.train(QUICK, data=data, seed=3, agent={"gamma": 0.5})
    cli.ok(f"train --data '{data.out}' {' '.join(QUICK)} seed=3 agent.gamma=0.5 out=r")
    assert torch.equal(weights(run), weights("r"))
    assert (run.updates, run.final_return) == (2, run.metrics["eval_return"])
    assert rbtool.evaluate("r", episodes=2) == cli.json("evaluate r --episodes 2")
    assert rbtool.inspect_buffer(data)["return"] == data.returns
    assert rbtool.train("train.steps=3", resume=run).updates == 3
    with pytest.raises(rbtool.InputError, match=r"Did you mean 'train\.steps'"):
        rbtool.train("train.step=3", data=data)


@pytest.mark.parametrize("kind", ["buffer", "list storage", "tensordict", "arrays"])
def test_data_in_memory(data, kind):
    source = rbtool.load_dataset(data)
    rows = source[:]
    if kind == "list storage":
        source = rbtool.ReplayBuffer()
        source.extend(rows)
    elif kind == "tensordict":
        source = rows
    elif kind == "arrays":
        source = {key: value.numpy() for key, value in rows.flatten_keys(".").items()}
    assert rbtool.inspect_buffer(source)["return"] == data.returns
    run = rbtool.train(QUICK, data=source, env="cartpole")
    assert torch.equal(weights(run), weights(rbtool.train(QUICK, data=data)))
    with pytest.raises(rbtool.InputError, match="in memory"):
        rbtool.train(resume=run)
    assert rbtool.train("train.steps=3", resume=run, data=source).updates == 3


def test_bc_takes_data_with_no_rewards(cli):
    steps = {"observation": np.float32([[0], [1]] * 8), "action": np.array([1, 0] * 8)}
    run = rbtool.train(QUICK, "train.steps=80", "agent.actor_lr=0.02", agent="bc", data=steps)
    assert run.policy([[0], [1]]).tolist() == [1, 0]
    with pytest.raises(rbtool.InputError, match="agent=bc"):
        rbtool.train(data=steps)
    with pytest.raises(rbtool.InputError, match="'action' has 3 rows, and 'observation' has 16"):
        rbtool.train(data=steps | {"action": np.zeros(3)})


def test_inside_another_hydra_app_with_its_own_yaml(cli, data):
    Path("mine/agent").mkdir(parents=True)
    Path("mine/agent/tiny.yaml").write_text("_target_: rbtool.BC\nhidden_sizes: [3]\n")
    Path("mine/theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(Path("mine").absolute()), version_base="1.2"):
        theirs, state = GlobalHydra.instance().hydra, torch.get_rng_state()
        run = rbtool.train("train.steps=1", agent="tiny", env="none", data=data, config_dir="mine")
        assert run.policy.hidden_sizes == (3,)
        assert GlobalHydra.instance().hydra is theirs and hydra.compose("theirs").answer == 42
        assert hydra.version.getbase() == hydra.version._get_version("1.2")
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rbtool.train(resum="r"), "no argument 'resum'. Did you mean 'resume'"),
        (lambda: rbtool.train(agnt="bc"), "Did you mean 'agent'"),
        (lambda: rbtool.train(resume=3), "resume must be a path"),
        (lambda: rbtool.train(trust="no"), "trust must be true or false"),
        (lambda: rbtool.train({3: 4}), "key must be text"),
        (lambda: rbtool.train(rbtool.CQL), "by its keyword"),
        (lambda: rbtool.train(agent=torch.nn.Linear(1, 1)), "a name or a class, not a Linear"),
        (lambda: rbtool.train(sampler=3), "sampler must be a name, a class or a sampler"),
        (lambda: rbtool.train(logger=object()), r"log\(step, metrics\)"),
        (lambda: rbtool.train(seed=object()), "seed takes only plain values"),
        (lambda: rbtool.collect(storage=rbtool.ListStorage()), "a name or a class"),
        (lambda: rbtool.collect(env=3), "env must be a name, one Gymnasium environment"),
        (lambda: rbtool.collect(env=lambda: 3), "must make one Gymnasium environment"),
        (lambda: rbtool.collect(confg_dir="c"), "Did you mean 'config_dir'"),
        (lambda: rbtool.train(policy=3), "train makes its own policy"),
        (lambda: rbtool.train(logger=logging.getLogger("mine")), "not a logging.Logger"),
        (lambda: rbtool.collect(policy=3), "policy must be a run, or a function"),
        (lambda: rbtool.evaluate([None]), "and got NoneType. .* rbtool.save_policy"),
        (lambda: rbtool.ReplayBuffer(collate_fn=3), "collate_fn must be a function, not 3"),
        (lambda: rbtool.ReplayBuffer().dumps(None), "path must be a path"),
        (lambda: rbtool.ReplayBuffer.load(3), "path must be a path"),
        (lambda: rbtool.ReplayBuffer().load_state_dict(None), "state_dict must be what"),
        (lambda: rbtool.LazyTensorStorage(device=None), "Unknown device"),
        (lambda: rbtool.LazyMemmapStorage(scratch_dir=3), "scratch_dir must be a path"),
        (lambda: rbtool.CsvLogger(None), "folder must be a path"),
        (
            lambda: rbtool.Collector("CartPole-v1", frames_per_batch=1, create_env_kwargs=3),
            "create_env_kwargs must be a dict",
        ),
        (lambda: rbtool.load_agent(None), "run must be a path"),
        (lambda: rbtool.load_agent("r", device="cpu"), "load_agent has no argument 'device'"),
        (lambda: rbtool.convert("d"), "missing a required argument: 'target'"),
        (lambda: rbtool.convert("d", "e", overwite=True), "Did you mean 'overwrite'"),
        (lambda: rbtool.convert("d", "e", drop=3), "drop must be text or a list"),
        (lambda: rbtool.inspect_buffer("d", html=3), "html must be a path"),
        (lambda: rbtool.load_dataset("d", None, True), "too many positional arguments"),
    ],
)
def test_bad_arguments_are_explained(cli, call, message):
    with pytest.raises(rbtool.InputError, match=message):
        call()
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "call", "flags", "arguments"),
    [
        (
            "convert d e --validation v --split-by time --seed 1",
            lambda: rbtool.convert("d", "e", validation="v", split_by="time", seed=1),
            "--split-by time draws nothing at random. Remove --seed.",
            "split_by='time' draws nothing at random. Remove seed.",
        ),
        (
            "convert d e --min-length 0",
            lambda: rbtool.convert("d", "e", min_length=0),
            "--min-length must be",
            "min_length must be",
        ),
        (
            "evaluate r --gamma 0.5",
            lambda: rbtool.evaluate("r", gamma=0.5),
            "--gamma is for judging on data. Pass --data PATH,",
            "gamma is for judging on data. Pass data=PATH,",
        ),
        (
            "export r taken.pt2",
            lambda: rbtool.export("r", "taken.pt2"),
            "or pass --overwrite.",
            "or pass overwrite=True.",
        ),
        (
            "train data=d out=r",
            lambda: rbtool.train(data="d", out="r"),
            "overwrite=true, or go on with --resume r",
            "overwrite=True, or go on with resume='r'",
        ),
    ],
)
def test_an_error_names_flags_or_arguments_as_its_caller_would(
    cli, no_curves, line, call, flags, arguments
):
    cli.ok("collect env=cartpole collector.total_frames=100 out=d")
    cli.ok("train agent=bc data=d train.steps=1 train.eval_every=0 out=r")
    Path("taken.pt2").touch()
    assert flags in cli.run(line).err
    with pytest.raises(rbtool.InputError) as caught:
        call()
    assert arguments in str(caught.value) and "--" not in str(caught.value)


def test_text_may_be_a_gymnasium_id_or_the_path_of_a_policy(cli):
    data = rbtool.collect("collector.total_frames=50", env="Acrobot-v1", out="d")
    rbtool.train(QUICK, "train.eval_every=0", agent="bc", data=data, env="Acrobot-v1", out="r")
    again = rbtool.collect("collector.total_frames=50", env="Acrobot-v1", policy="r")
    rows = rbtool.load_dataset(again)[:]
    assert rows["observation"].shape == (50, 6)
    assert torch.equal(rows["action"], rbtool.load_policy("r")(rows["observation"]))


def test_an_option_in_the_config_dir_comes_before_an_id_or_a_path(cli, data):
    def collected(**keys):
        return rbtool.collect("collector.total_frames=9", config_dir="mine", **keys)

    Path("mine/env").mkdir(parents=True)
    Path("mine/env/Plant-v1.yaml").write_text("id: Acrobot-v1\n")
    assert collected(env="Plant-v1").env == "Acrobot-v1"
    assert collected(env="Pendulum-v1").env == "Pendulum-v1"
    rbtool.train(QUICK, data=data, out="r")
    by_text, by_path = (rbtool.load_dataset(collected(policy=one)) for one in ("r", Path("r")))
    assert torch.equal(by_text[:]["action"], by_path[:]["action"])


def test_a_logger_takes_its_folder_as_text(tmp_path):
    rbtool.CsvLogger(str(tmp_path)).log(1, {"loss": 0.5})
    assert (tmp_path / "metrics.csv").read_text().split() == ["step,loss", "1,0.5"]


@pytest.mark.slow
def test_torchrls_own_objects_are_refused_by_name(data):
    theirs, envs = pytest.importorskip("torchrl.data"), pytest.importorskip("torchrl.envs")
    with pytest.raises(rbtool.InputError, match="The sampler RandomSampler is TorchRL's"):
        rbtool.train(QUICK, data=data, sampler=theirs.RandomSampler)
    with pytest.raises(rbtool.InputError, match="The storage ListStorage is TorchRL's"):
        rbtool.ReplayBuffer(storage=theirs.ListStorage(3))
    for env in (envs.PendulumEnv(), envs.PendulumEnv):
        with pytest.raises(rbtool.InputError, match="env is TorchRL's PendulumEnv"):
            rbtool.collect(env=env)


def test_a_run_of_a_local_class_and_its_parent_folder_are_explained(data):
    class Local(rbtool.BC):
        pass

    rbtool.train(QUICK, agent=Local, data=data, env="none", out="all/first")
    for trust in (False, True):
        with pytest.raises(rbtool.InputError, match=r"with Local\. Pass it as `agent`\.$"):
            rbtool.load_agent("all/first", trust=trust)
    with pytest.raises(rbtool.InputError, match=r"Name those that it holds: all/first\.$"):
        rbtool.evaluate("all")


@pytest.mark.parametrize(
    ("keyword", "fix"), [("agnet", "Did you mean 'agent'"), ("encoder", "Pass {'GROUP.encoder'")]
)
def test_an_object_under_an_unknown_keyword_is_refused_by_that_keyword(keyword, fix):
    with pytest.raises(rbtool.InputError, match=f"train has no argument '{keyword}'. {fix}"):
        rbtool.train(**{keyword: rbtool.BC})

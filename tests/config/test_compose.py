"""Composing a config, and the one line that bad input gets."""

from pathlib import Path

import pytest
import torch
import yaml

from rbtool import ReplayBuffer
from rbtool.config.groups import group_options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("collect collector.total_frame=5", "Did you mean 'collector.total_frames'?"),
        ("collect total_frames=5", "Did you mean 'collector.total_frames'?"),
        ("collect +sampler.alpha=1", "sampler.alpha is not a known key"),
        ("collect +sed=1", "Did you mean 'seed'?"),
        ("collect storge=memmap", "Did you mean 'storage'?"),
        ("collect env=cartpol", "Did you mean 'cartpole'?"),
        ("collect env.id=CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("collect env.id=CartPole-v9", "v1"),
        ("collect env.id=nowhere:Env-v0", "nowhere"),
        ("collect env.kwargs.mass=1", "mass"),
        ("collect env=none", "needs an environment"),
        (
            "collect collector.total_frames=many",
            "total_frames must be a whole number of at least 1, not 'many'",
        ),
        ("collect collector.frames_per_batch=0", "collector.frames_per_batch must be"),
        ("collect collector.total_frames=1e18", "bytes"),
        ("collect storage.max_size=0", "storage.max_size must be"),
        ("collect overwrite=yes", "overwrite must be true or false"),
        ("collect +resuming=true", "resuming is not a known key"),
        ("collect +device.polcy=cpu", "device.polcy is not a known key. Did you mean 'policy'?"),
        ("collect \"out=''\"", "out must be a path"),
        ("train --resume run hydra.mode=MULTIRUN", "takes one run"),
        ("collect seed=-1", "seed must be"),
        ("collect seed=0,1", "Add -m"),
        ("collect seed=${nothing}", "nothing"),
        ("collect append=true", "out=FOLDER"),
        ("collect device.env=cuda", "device.env=cpu"),
        ("collect device.storage=meta", "device.storage cannot be meta"),
        ("train data=d device.policy=meta", "device.policy cannot be meta"),
        ("collect device.policy=gpu", "Unknown device 'gpu'"),
        ("collect sampler._target_=no.Such", "cannot be imported"),
        ("collect cartpole", "KEY=VALUE"),
        ("collect 'out=a=b'", "--out"),
        ("collect --config-dir nowhere", "nowhere"),
        ("collect --config-name nothing", "nothing"),
        ("collect --frames 5", "--frames"),
        ("collect --frames 5", ". See --help."),
        ("collect --overwrite", "Write overwrite=true."),
        ("collect env=Acrobot-v1", "env.id=Acrobot-v1"),
        ("collect device=gpu", "Did you mean 'cuda'?"),
        ("collect policy=runs/cql", "policy=checkpoint policy.path=runs/cql"),
        ("collect policy=checkpoint", "policy.path is required"),
        ("collect policy=checkpoint policy.path=~/no-such-run", "There is no policy at /"),
        ("collect collector.total_frames=10,000", "Write collector.total_frames=10000."),
        ("train resume=run", "Write --resume RUN."),
        ("train agent.learning_rate=0.1", "agent.critic_lr, agent.actor_lr"),
        ("evaluate run episodes=3", "Write --episodes 3"),
        ("evaluate run --checkpoint last", "'--checkpoint': 'last' is not one of"),
        ("convert d to=minari", "Write --to minari"),
        ("train", "rbtool collect"),
        ("train policy=random", "no config group 'policy'"),
        ("train data=d agent.hidden_sizes=[a]", "agent.hidden_sizes must be a list of widths"),
        ("train data=d train.precision=half", "must be auto, float32 or bfloat16"),
        ("train data=nothing.h5", "nothing.h5 does not exist"),
        ("inspect-buffer .", "not data that rbtool reads"),
        ("evaluate nothing", "no policy"),
        ("colect", "collect"),
    ],
)
def test_bad_input_gets_one_line(cli, line, message):
    assert message in cli.refused(line)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("line", ["collect", "train data=d"])
def test_cuda_without_a_gpu(cli, line):
    assert "device=cpu" in cli.refused(f"{line} device=cuda")


def test_each_option_composes(cli):
    groups = group_options("collect") | group_options("train")
    for turn in range(max(map(len, groups.values()))):
        chosen = {group: options[turn] for group, options in groups.items() if turn < len(options)}
        chosen.pop("preset", None)  # A preset does not suit every agent.
        for command in ("collect", "train"):
            own = [group for group in group_options(command) if group in chosen]
            line = " ".join(f"{group}={chosen[group]}" for group in own)
            config = yaml.safe_load(cli.ok(f"{command} {line} --cfg job").out)
            assert set(own) <= set(config)
    for preset in groups["preset"]:
        cli.ok(f"train preset={preset} --cfg job")


def test_cfg_shows_hydras_own_settings_too(cli):
    assert set(yaml.safe_load(cli.ok("collect --cfg hydra").out)) == {"hydra"}
    assert set(yaml.safe_load(cli.ok("collect --cfg all").out)) > {"hydra", "seed"}


def test_hydras_settings_in_a_file_hold(cli):
    Path("mine").mkdir()
    content = {
        "defaults": ["collect", "_self_"],
        "collector": {"total_frames": "${oc.decode:${oc.env:N}}"},
    }
    content["hydra"] = {"job": {"env_set": {"N": "7"}}}
    Path("mine/job.yaml").write_text(yaml.safe_dump(content))
    line = "collect --config-dir mine --config-name job"
    assert "7 steps" in cli.ok(f"{line} 'out=${{hydra:runtime.cwd}}/d'").out
    assert len(ReplayBuffer.load("d")) == 7
    content["hydra"]["mode"] = "MULTIRUN"
    Path("mine/job.yaml").write_text(yaml.safe_dump(content))
    assert "Pass -m" in cli.refused(line)
    assert "Sweep of 1 job, 0 failed" in cli.ok(f"{line} -m out=s").out


def test_a_number_or_a_tilde_is_taken_for_a_path(cli, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    cli.ok("collect collector.total_frames=5 seed=2024 'out=${seed}'")
    cli.ok("collect collector.total_frames=5 out=~/d")
    assert len(ReplayBuffer.load("2024")) == len(ReplayBuffer.load("home/d")) == 5


def test_own_classes_and_yaml_plug_in(cli):
    Path("own_parts.py").write_text(
        "import rbtool\n"
        "class Constant:\n"
        "    def __init__(self, action_space, offset: int):\n"
        "        self.action = action_space.start + offset\n"
        "    def __call__(self, observation):\n"
        "        return self.action\n"
        "class Small(rbtool.LazyTensorStorage):\n"
        "    def __init__(self, *, rows: int, **options):\n"
        "        super().__init__(**options | {'max_size': rows})\n"
    )
    Path("mine/policy").mkdir(parents=True)
    Path("mine/policy/constant.yaml").write_text("_target_: own_parts.Constant\noffset: 0\n")
    line = "collect --config-dir mine policy=constant storage._target_=own_parts.Small out=d"
    cli.ok(f"{line} +storage.rows=7 policy.offset=1 collector.total_frames=20")
    buffer = ReplayBuffer()
    buffer.loads("d")
    assert buffer["action"].tolist() == [1] * 7
    assert "storage.rows is required" in cli.refused(line)
    assert "policy.offset must be a whole" in cli.refused(f"{line} +storage.rows=7 policy.offset=x")


def test_own_yaml_is_never_passed_over_for_a_built_in_one(cli):
    Path("mine/agent").mkdir(parents=True)
    Path("mine/agent/cql.yaml").write_text("_target_: rbtool.CQL\ngamma: 0.5\n")
    assert "name of its own" in cli.refused("train data=d --config-dir mine")

from pathlib import Path

import pytest
import torch
import yaml

from rbtool import ReplayBuffer
from rbtool.config.groups import group_options
from tests.helpers import run_python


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
        ("collect seed=-1", "seed must be"),
        ("collect seed=0,1", "Add -m"),
        ("collect seed=${nothing}", "nothing"),
        ("collect append=true", "out=FOLDER"),
        ("collect device.env=cuda", "device.env=cpu"),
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
        ("train data=d agent.hidden_sizes=[a]", "agent.hidden_sizes.0 must be a whole number"),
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


@pytest.mark.parametrize("command", ["collect", "train"])
def test_help_lists_the_groups_and_each_option_composes(cli, command):
    text = cli.ok(f"{command} --help").out
    assert "Examples:" in text
    for group, options in group_options(command).items():
        assert f"{group:<10} {options[0]}" in text
        for option in options:
            config = yaml.safe_load(cli.ok(f"{command} {group}={option} --cfg job").out)
            assert group in config or group == "preset"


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


def test_help_and_inspect_do_not_import_torch(cli):
    cli.ok("collect collector.total_frames=10 out=d")
    code = (
        "import sys; from rbtool.cli.main import run\n"
        "assert run(['--help']) == run(['train', '--help']) == run(['inspect-buffer', 'd']) == 0\n"
        "print('loaded:', {'torch', 'hydra'} & set(sys.modules))"
    )
    assert run_python(code).endswith("loaded: set()\n")


def test_own_yaml_is_never_passed_over_for_a_built_in_one(cli):
    Path("mine/agent").mkdir(parents=True)
    Path("mine/agent/cql.yaml").write_text("_target_: rbtool.CQL\ngamma: 0.5\n")
    assert "name of its own" in cli.refused("train data=d --config-dir mine")

"""A class of the user's gets only what the user set, and runs only when the user asks."""

import sys
from pathlib import Path

import gymnasium
import pytest
import yaml

import rbtool
from tests.helpers import QUICK_TRAINING, Counter
from tests.jobs.support import Stateless

QUICK = "data=d env=none train.steps=2 train.batch_size=16"
AGENT = f"agent._target_={__name__}"
seen = {}


class Own(Stateless):
    def __init__(self, task, gamma: float = 0.5, hidden_sizes=(4,), rate: float = None):  # noqa: RUF013
        super().__init__(task)
        seen.update(gamma=gamma, hidden_sizes=hidden_sizes, rate=rate)


class Bare(rbtool.IQL):
    pass


class Cautious(rbtool.CQL):
    def __init__(self, task, conservative_weight: float = 7.0, **options):
        super().__init__(task, conservative_weight=conservative_weight, **options)


class Myopic(rbtool.CQL):
    def __init__(self, task, **options):
        super().__init__(task, gamma=0.5, **options)
        seen.update(settings=self.settings)


class Steep(rbtool.PrioritizedSampler):
    def __init__(self, alpha: float = 0.9):
        super().__init__(alpha=alpha)


class Small(rbtool.LazyTensorStorage):
    def __init__(self, max_size: int = 30):
        super().__init__(max_size)


class Brief(rbtool.Collector):
    def __init__(self, *arguments, total_frames: int = 40, **options):
        super().__init__(*arguments, total_frames=total_frames, **options)


@pytest.fixture
def data(cli):
    seen.clear()
    cli.ok("collect env=pendulum collector.total_frames=100 out=d")


def config_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_a_class_keeps_its_defaults_and_the_run_records_them(cli, data):
    cli.ok(f"train {QUICK} {AGENT}.Own out=r")
    assert seen == {"gamma": 0.5, "hidden_sizes": (4,), "rate": None}
    recorded = {"_target_": f"{__name__}.Own", "gamma": 0.5, "hidden_sizes": [4], "rate": None}
    assert config_of("r")["agent"] == recorded
    cli.ok("train --config-dir r --config-name config out=again")
    assert seen == {"gamma": 0.5, "hidden_sizes": (4,), "rate": None}
    assert "polyak_rate" not in cli.ok(f"train {AGENT}.Own --cfg job").out


@pytest.mark.parametrize("plus", ["", "+"])
@pytest.mark.slow
def test_an_argument_is_set_with_or_without_a_plus(cli, data, plus):
    cli.ok(f"train {QUICK} {AGENT}.Own {plus}agent.gamma=0.99 {plus}agent.rate=2 out=r")
    assert (seen["gamma"], seen["rate"]) == (0.99, 2)
    line = f"train {QUICK} {AGENT}.Own {plus}agent.polyak_rate=0.005"
    assert "agent.polyak_rate is not a known key" in cli.refused(line)
    cli.ok(f"train {QUICK} agent=iql {plus}agent.gamma=0.5 out=built-in")
    assert config_of("built-in")["agent"]["gamma"] == 0.5


class Named(Stateless):
    def __init__(self, task, name: str, folder: Path, size: int | str, anything: object = None):
        super().__init__(task)
        seen.update(name=name, folder=folder, size=size, anything=anything)


def test_an_argument_takes_the_type_of_its_annotation(cli, data):
    line = f"train {QUICK} {AGENT}.Named agent.name=2024 \"agent.folder='~/x'\" agent.size=1e3"
    cli.ok(f"{line} agent.anything=[1,a]")
    assert seen == {"name": "2024", "folder": Path.home() / "x", "size": 1000, "anything": [1, "a"]}
    assert "agent.name must be text, not True" in cli.refused(f"{line} agent.name=true")


def test_a_file_of_the_users_counts_as_set(cli, data):
    Path("mine").mkdir()
    content = {"defaults": ["train", "_self_"], "agent": {"_target_": f"{__name__}.Own"}}
    content["agent"]["gamma"] = 0.99
    Path("mine/job.yaml").write_text(yaml.safe_dump(content))
    cli.ok(f"train --config-dir mine --config-name job {QUICK} agent.rate=3 out=r")
    assert seen == {"gamma": 0.99, "hidden_sizes": (4,), "rate": 3}


@pytest.mark.slow
def test_each_class_of_a_sweep_gets_its_own_defaults(cli, data):
    cli.ok(f"train -m {QUICK} {AGENT}.Bare,rbtool.IQL agent.hidden_sizes=[8] out=s")
    bare, built_in = (config_of(f"s/{job}")["agent"] for job in "01")
    assert bare | {"_target_": "rbtool.IQL"} == built_in
    assert bare["expectile"] == 0.7


def test_a_preset_gives_a_subclass_the_recipe_of_its_base(cli):
    agent = yaml.safe_load(cli.ok(f"train {AGENT}.Bare preset=d4rl_locomotion --cfg job").out)
    assert set(agent["agent"]) >= {"_target_", "actor_decay_steps"}
    assert "conservative_weight" not in agent["agent"]
    line = f"train {AGENT}.Bare agent=cql preset=d4rl_locomotion"
    assert "Pass agent=iql" in cli.refused(line)
    assert "sets nothing" in cli.refused(f"train {AGENT}.Own preset=narrow_data")


def test_a_subclass_that_forwards_options_resumes_with_its_settings(cli, data):
    cli.ok(f"train {QUICK} {AGENT}.Myopic agent.hidden_sizes=[8] buffer.n_step=2 out=r")
    assert rbtool.load_policy("r").metadata["gamma"] == 0.5
    trained = seen.pop("settings")
    cli.ok("train --resume r --trust train.steps=3")
    assert seen.pop("settings") == trained
    message = cli.refused(f"train {QUICK} {AGENT}.Myopic agent.gamma=0.9")
    assert "'gamma'" in message and "sets an option itself" in message


@pytest.mark.slow
def test_init_from_leaves_a_new_class_its_own_defaults(cli, data):
    cli.ok(f"train {QUICK} agent.hidden_sizes=[8] agent.temperature=2 out=a")
    cli.ok(f"train init_from=a {AGENT}.Cautious train.steps=1 env=none out=b")
    agent = config_of("b")["agent"]
    assert (agent["conservative_weight"], agent["temperature"]) == (7, 2)
    cli.ok("train --resume b --trust agent.conservative_weight=3 train.steps=2")
    assert "--trust" in cli.refused("train init_from=b")
    cli.ok("train init_from=b --trust train.steps=1 env=none out=c")
    assert config_of("c")["agent"] == agent | {"conservative_weight": 3}


def test_other_groups_keep_their_defaults_too(cli):
    classes = {"sampler": "Steep", "storage": "Small", "collector": "Brief"}
    targets = [f"{group}._target_={__name__}.{name}" for group, name in classes.items()]
    result = rbtool.collect("sampler=prioritized", targets, out="d")
    assert (result.frames, result.rows) == (40, 30)
    assert config_of("d")["sampler"] == {"_target_": f"{__name__}.Steep", "alpha": 0.9}


@pytest.mark.slow
def test_a_config_saved_with_another_classes_keys_still_runs(cli, data):
    cli.ok(f"train {QUICK} {AGENT}.Bare agent.hidden_sizes=[8] out=r")
    config = config_of("r")
    config["agent"] |= {"temperature": 1.0, "conservative_weight": None}
    Path("r/config.yaml").write_text(yaml.safe_dump(config))
    assert "is not a known key" in cli.refused("train --config-dir r --config-name config out=s")
    cli.ok("train --resume r --trust train.steps=3")


MARKING = {"_target_": "marking.Part"}


@pytest.mark.parametrize(
    "changes",
    [
        *({group: MARKING} for group in ("agent", "sampler", "storage", "writer", "logger")),
        {"collector": {"postproc": MARKING}},
        {
            "buffer": {
                "transforms": [{"_target_": "rbtool.transforms.Compose", "_args_": [MARKING]}]
            }
        },
        {"buffer": {"transforms": ["${oc.create:{_target_:marking.Part}}"]}},
        {"buffer": {"transforms": [{"_target_": "rbtool.load_dataset"}]}},
        {"env": {"id": "marking:Env-v0"}},
        {"env": {"wrappers": [MARKING]}},
        {"hydra": {"searchpath": ["pkg://marking"]}},
        {"defaults": ["other"]},
        {"allow_pickle": True},
        {"collector": {"remote_configs": {"runtime_env": {"py_executable": "marking"}}}},
        "# @package hydra\n",
        Path("hydra"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_resuming_runs_no_code_unasked(cli, changes):
    Path("r").mkdir()
    Path("marking.py").write_text("raise SystemExit('imported')")
    config = yaml.safe_load(cli.ok("train --cfg job").out)
    if isinstance(changes, dict):
        for key, value in changes.items():
            config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    elif isinstance(changes, Path):
        ("r" / changes).mkdir()
    heading = changes if isinstance(changes, str) else ""
    Path("r/config.yaml").write_text(heading + yaml.safe_dump(config))
    assert "pass --trust" in cli.refused("train --resume r")
    with pytest.raises(rbtool.InputError, match="trust=True"):
        rbtool.train(resume="r")


def test_a_new_logger_needs_no_trust_and_drops_the_old_ones_keys(cli, data):
    notes = "logger._target_=tests.jobs.support.Notes logger.name=notes.txt"
    cli.ok(f"train {QUICK} agent.hidden_sizes=[8] {notes} out=r")
    cli.ok("train --resume r logger=csv train.steps=3")
    assert config_of("r")["logger"] == {"_target_": "rbtool.CsvLogger"}


def test_built_in_parts_resume_without_trust(cli, data):
    clip = "{_target_: rbtool.transforms.RewardClipping, clamp_min: -8, clamp_max: 0}"
    limit = "{_target_: gymnasium.wrappers.TimeLimit, max_episode_steps: 5}"
    parts = f"sampler=prioritized 'buffer.transforms=[{clip}]' 'env.wrappers=[{limit}]'"
    cli.ok(f"train data=d {QUICK_TRAINING} {parts} out=r")
    assert rbtool.train("train.steps=4", resume="r").updates == 4


@pytest.fixture
def plant(cli):
    """Data that records Plant-v1, with arguments and scores, from a module that registers it."""
    register = "gymnasium.register('Plant-v1', Counter, disable_env_checker=True)"
    Path("plant.py").write_text(f"import gymnasium\nfrom tests.helpers import Counter\n{register}")
    gymnasium.register("Plant-v1", Counter, disable_env_checker=True)
    options = "env.kwargs.length=50 env.kwargs.max_episode_steps=8"
    scores = "env.ref_min_score=0 env.ref_max_score=16"
    cli.ok(f"collect env.id=Plant-v1 {options} {scores} collector.total_frames=40 out=d")
    yield
    gymnasium.registry.pop("Plant-v1")
    sys.modules.pop("plant", None)


@pytest.mark.parametrize("env", ["plant:Plant-v1", "plant:Plant", "Plant"])
@pytest.mark.slow
def test_another_spelling_of_the_id_keeps_what_was_recorded(cli, plant, env):
    if ":" in env:
        del gymnasium.registry["Plant-v1"]
    run = rbtool.train(QUICK_TRAINING.split(), f"env.id={env}", data="d", agent="bc", out="r")
    assert (run.final_return, run.metrics["eval_normalized_return"]) == (8, 50)
    for given in ("plant:Plant-v1" if ":" in env else "Plant-v1", "Plant"):
        report = cli.json(f"evaluate r --env {given} --episodes 1")
        assert (report["return"]["mean"], report["normalized_return"]["mean"]) == (8, 50)

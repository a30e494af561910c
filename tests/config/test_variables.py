"""What comes from an environment variable is used, and never saved."""

from pathlib import Path
from typing import ClassVar

import gymnasium
import pytest
import yaml
from omegaconf import OmegaConf

import rbtool
from rbtool.config.resolved import ResolvedConfig, concealed, read_reference
from tests.helpers import QUICK_TRAINING, Counter

SECRET = "made up=7f3a9c"
KEY = "${oc.env:KEY}"
ENV = f"env.id=Locked-v0 'env.kwargs.key={KEY}'"


class Locked(Counter):
    def __init__(self, key):
        super().__init__()
        if key != SECRET:
            raise RuntimeError(f"{key} is the wrong key")


class Keyed(gymnasium.Wrapper):
    def __init__(self, env, address):
        super().__init__(env)
        assert address == f"user:{SECRET}/0"


class Tracker:
    tokens: ClassVar = []

    def __init__(self, token: str, mirrors=(f"u:{SECRET}@h",)):
        self.tokens.append(token)

    def log(self, step, metrics):
        pass


class Licensed(rbtool.CQL):
    def __init__(self, task, licence: str = "", url=f"u:{SECRET}@h", note=None, **options):
        super().__init__(task, **options)
        self.url = url
        assert licence == SECRET

    @property
    def settings(self):
        return super().settings | {"url": self.url, "note": self.url}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    gymnasium.register("Locked-v0", Locked, disable_env_checker=True)
    yield
    del gymnasium.registry["Locked-v0"]


def leaks(secret=SECRET):
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files
    return [str(path) for path in files if secret.encode() in path.read_bytes()]


def config_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize(
    ("text", "saved"),
    [
        ("${oc.env:KEY,fallback}", KEY),
        ("${oc.env:UNSET,${key}}", "${oc.env:UNSET,${oc.env:KEY}}"),
        ("${oc.env:UNSET,fallback}", None),
        ("${oc.env:${name}}", KEY),
        ("a,${key}/${seed}", "a,${oc.env:KEY}/3"),
        ("${nested.list[0]}", "x-${oc.env:KEY}"),
        ("${ oc.env : 'KEY' }", KEY),
        ("${.key}", KEY),
        ("${alias.list.0}", "x-${oc.env:KEY}"),
        ("${${resolver}:KEY}", KEY),
        ("${oc.env:KEY,${key}}", KEY),
        (r"\${key} ${key}", r"\${key} ${oc.env:KEY}"),
        ("${oc.decode:${oc.env:COUNT}}", "${oc.decode:${oc.env:COUNT}}"),
        ("${oc.create:[${seed},${nested.list.0}]}", "${oc.create:[3,x-${oc.env:KEY}]}"),
        ("${seed}", None),
    ],
)
def test_a_reference_needs_only_the_environment(monkeypatch, text, saved):
    monkeypatch.setenv("COUNT", "12")
    others = {"seed": 3, "name": "KEY", "key": KEY, "nested": {"list": ["x-${key}"]}}
    others |= {"alias": "${nested}", "resolver": "oc.env"}
    config = ResolvedConfig.of(OmegaConf.create(others | {"it": text}))
    assert config.variables["alias", "list", 0].reference == f"x-{KEY}"
    source = config.variables.get(("it",))
    assert (source and source.reference) == saved
    assert saved is None or read_reference(saved, "it") == config.values["it"]


@pytest.mark.parametrize(
    "text",
    [
        "${oc.select:key}",
        "${oc.dict.values:nested}",
        "${oc.env:${oc.decode:KEY}}",
        "${oc.${oc.decode:env}:KEY}",
        r"${oc.decode:'\${key}'}",
        "${made.key}",
    ],
)
def test_an_indirect_route_to_a_variable_is_refused(text):
    others = {"key": KEY, "nested": {"key": KEY}, "made": "${oc.create:{key:${key}}}"}
    with pytest.raises(rbtool.InputError, match=r"^it may read .* \$\{oc.env:NAME\}"):
        ResolvedConfig.of(OmegaConf.create(others | {"it": text}))


def test_a_config_without_variables_may_use_any_resolver():
    assert ResolvedConfig.of(OmegaConf.create({"a": 1, "b": "${oc.select:a}"})).values == {
        "a": 1,
        "b": 1,
    }


def test_the_time_is_saved_beside_a_variable(cli):
    cli.ok("collect collector.total_frames=9 'out=\"${oc.env:KEY}/${now:%f}\"'")
    (folder,) = Path(SECRET).iterdir()
    assert config_of(folder)["out"] == f"{KEY}/{folder.name}"


@pytest.mark.slow
def test_runs_with_a_setting_from_a_variable_are_neither_pooled_nor_changed(cli, monkeypatch):
    cli.ok("collect collector.total_frames=60 out=d")
    names = {"agent.gamma": "G", "buffer.frame_stack": "F"}
    keys = " ".join(f"'{key}=\"${{oc.decode:${{oc.env:{one}}}}}\"'" for key, one in names.items())
    monkeypatch.setenv("F", "2")
    for seed, gamma in enumerate(("0.5", "0.9")):
        monkeypatch.setenv("G", gamma)
        cli.ok(f"train data=d {QUICK_TRAINING} {keys} seed={seed} out=r{seed}")
    groups = cli.json("evaluate r0 r1 --episodes 1")["groups"]
    assert [group["runs"] for group in groups] == [["r0"], ["r1"]]
    assert "agent.gamma=0.5" in cli.refused("train --resume r0 --trust train.steps=5")
    cli.ok("train --resume r1 --trust train.steps=5")
    monkeypatch.setenv("F", "3")
    assert "buffer.frame_stack=2" in cli.refused("train --resume r1 --trust train.steps=6")


def test_trusting_a_run_asks_for_no_rollouts(cli, hasty_judging):
    cli.ok("collect collector.total_frames=60 out=d")
    cli.ok(f"train data=d {QUICK_TRAINING} out=r")
    assert "return" not in rbtool.evaluate("r", data="d", trust=True)
    assert "return" in rbtool.evaluate("r", data="d", trust=True, episodes=1)


def test_an_error_is_concealed():
    ResolvedConfig.of(OmegaConf.create({"key": KEY}))
    assert concealed(f"'{SECRET}' is wrong") == f"'{KEY}' is wrong"


def test_a_variable_that_only_a_trusted_file_names_is_concealed(monkeypatch):
    monkeypatch.setenv("FILES_KEY", "another secret")
    assert (
        concealed(read_reference("${oc.env:FILES_KEY}", "env.kwargs.key")) == "${oc.env:FILES_KEY}"
    )


def test_a_decoded_variable_needs_no_quotes(cli, monkeypatch):
    monkeypatch.setenv("COUNT", "12")
    count = "${oc.decode:${oc.env:COUNT}}"
    clip = f"[{{_target_:rbtool.transforms.RewardScaling,loc:0,scale:{count}}}]"
    data = rbtool.collect(f"collector.total_frames={count}", f"env.transforms={clip}")
    assert rbtool.load_dataset(data)["next", "reward"].flatten().tolist() == [12] * 12


@pytest.mark.slow
def test_no_output_holds_the_secret(cli):
    address = 'address: "user:${env.kwargs.key}/${seed}"'
    env = f"{ENV} 'env.wrappers=[{{_target_: {__name__}.Keyed, {address}}}]'"
    own = (
        f"agent._target_={__name__}.Licensed 'agent.licence={KEY}' "
        f"logger._target_={__name__}.Tracker 'logger.token=${{agent.licence}}' {QUICK_TRAINING}"
    )
    online = "mode=online collector.init_random_frames=20 collector.frames_per_batch=10"
    lines = [
        f"collect {env} collector.total_frames=60 out=d",
        f"collect {env} collector.total_frames=30 out=d append=true",
        "collect --config-dir d --config-name config out=again",
        f"train data=d {own} --trust out=offline",
        "train --resume offline --trust train.steps=5",
        "train --config-dir offline --config-name config out=rerun",
        "train init_from=offline --trust train.steps=2 out=next",
        f"train {online} {env} {own} out=online",
        f"train -m agent.gamma=0.5,0.9 data=d {env} {own} out=sweep",
        "convert d copy",
        "convert d d.parquet",
        "convert d d.h5 --to d4rl",
        "convert d locked-v0 --to minari",
        "inspect-buffer d --html report.html --json",
        "export offline policy.pt2",
        "evaluate offline --trust --episodes 1 --json",
    ]
    for line in lines:
        outcome = cli.ok(line)
        assert SECRET not in outcome.out + outcome.err, line
    assert leaks() == []
    assert set(Tracker.tokens) == {SECRET}
    for run in ("offline", "rerun", "next", "online", "sweep/1"):
        assert config_of(run)["env"]["wrappers"][0]["address"] == f"user:{KEY}/0"
        assert config_of(run)["agent"]["licence"] == KEY


@pytest.mark.slow
def test_a_failed_job_of_a_sweep_keeps_no_secret(cli, monkeypatch):
    monkeypatch.setenv("KEY", "another-made-up-key")
    assert cli.run(f"collect -m seed=0,1 {ENV} out=s").code == 1
    assert cli.run("collect -m 'seed=${nope},${oc.env:KEY}' out=t").code == 1
    assert "nope" in Path("t/sweep.json").read_text()
    unreadable = f"'policy._target_=rbtool.RandomPolicy,{KEY}'"
    assert cli.run(f"collect -m {unreadable} collector.total_frames=9 out=u").code == 1
    assert cli.run("collect -m seed=0,1 collector.total_frames=9 'out=${oc.env:KEY}'").code == 0
    assert leaks("another-made-up-key") == []


@pytest.mark.slow
def test_a_file_reads_no_variable_unasked(cli, monkeypatch):
    cli.ok(f"collect {ENV} collector.total_frames=60 out=d")
    assert "without an environment" in cli.ok(f"train data=d {QUICK_TRAINING} out=blind").err
    assert f"'env.kwargs.key={KEY}'" in cli.refused("train data=d env.id=Locked-v0")
    cli.ok(f"train data=d 'env.kwargs.key={KEY}' {QUICK_TRAINING} out=r")
    with pytest.raises(rbtool.InputError, match="never reads"):
        rbtool.Collector(rbtool.load_dataset("d").metadata.env, frames_per_batch=1)
    for line in ("evaluate r", "evaluate r --env Locked-v0", "train --resume r"):
        assert "never reads your environment variables" in cli.refused(line)
    assert cli.json("evaluate r --trust --episodes 1")["return"]["mean"] == 3

    monkeypatch.delenv("KEY")
    again = "collect --config-dir d --config-name config out=e"
    for line in ("evaluate r --trust", "train --resume r --trust", "train data=d --trust", again):
        assert "env.kwargs.key comes from the environment variable KEY" in cli.refused(line)
    assert leaks() == []


def test_paths_numbers_and_ids_are_saved_as_references(cli, monkeypatch):
    for name, value in {"PLACE": SECRET, "TASK": "Counter-v0", "LENGTH": "7"}.items():
        monkeypatch.setenv(name, value)
    keys = {"env.id": "${oc.env:TASK}", "env.kwargs.length": "${oc.decode:${oc.env:LENGTH}}"}
    data = "${oc.env:PLACE}/d"
    assert rbtool.collect(keys, "collector.total_frames=70", out=data).returns["mean"] == 7
    run = rbtool.train(QUICK_TRAINING.split(), data=data, trust=True, out="${oc.env:PLACE}/r")
    assert run.final_return == 7
    assert config_of(run)["data"] == f"{Path.cwd()}/{data}"
    assert "never reads" in cli.refused(f"train \"init_from='{SECRET}/r'\" out=next")
    assert rbtool.train("train.steps=1", init_from=run.out, trust=True, out="n").final_return == 7
    assert [leak for leak in leaks() if not leak.startswith("n/")] == leaks("Counter-v0") == []

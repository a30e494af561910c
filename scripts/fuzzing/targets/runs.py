"""The rest of a run's folder: its config, record, metrics, best policy and replay buffer."""

import json
from pathlib import Path

import yaml

import rbtool
from scripts.fuzzing.cases import Case
from scripts.fuzzing.changes import change_file, change_value, to_text
from scripts.fuzzing.samples import MODES, going_on, trained_run
from scripts.fuzzing.targets.buffers import change_save
from scripts.fuzzing.targets.policies import change_tensor_file

# A config that asks for much work or memory is valid, and is not what is looked for here.
_SMALL = ("train.steps=4", "train.eval_episodes=1", "train.batch_size=4", "agent.hidden_sizes=[4]")
_AMOUNTS = ("env.kwargs.max_episode_steps", "collector.init_random", "train.updates_per_frame")


def samples(folder: Path) -> list[Path]:
    return [trained_run(folder, mode) for mode in MODES]


def change(case: Case) -> None:
    names = ["config.yaml", "config.yaml", "run.json", "metrics.csv", "policy-best.safetensors"]
    names += ["replay"] * 3 * (case.sample.name == "online")
    path = case.folder / case.random.choice(names)
    if path.name == "replay":
        change_save(case, path)
    elif path.suffix == ".safetensors":
        change_tensor_file(case, path)
    elif path.suffix == ".csv" or not case.random.randrange(3):
        case.changed(change_file(path, case.random), is_content_known=False)
    else:
        while True:
            content = yaml.safe_load(path.read_text())
            if not (description := change_value(content, case.random)).startswith(_AMOUNTS):
                break
        path.write_text(to_text(content))  # JSON is YAML too.
        case.changed(f"{path.name}, {description}", is_content_known=False)


def use(case: Case) -> None:
    with case.using("evaluate"):
        json.dumps(rbtool.evaluate([case.folder, case.sample], episodes=1))
    if case.result.number == 0 or "config.yaml" in case.result.change:
        with case.using("init_from"), going_on():
            rbtool.train(*_SMALL, init_from=case.folder, out=case.folder.with_name("new"))
    with case.using("resume"), going_on():
        rbtool.train(*_SMALL, resume=case.folder)

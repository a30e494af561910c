"""Scenarios in which `rbtool train` saves frequent checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path

from rbtool import load_policy
from rbtool.cli.main import run
from rbtool.config.earlier_runs import saved_config
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE, REPLACEMENT_FOLDER, REPLAY_FOLDER, RUN_FILE
from rbtool.models.policy_file import POLICY_FILES
from rbtool.training.checkpoint import CHECKPOINT_FILE, Checkpoint
from rbtool.training.loggers import METRICS_FILE, read_metrics
from rbtool.training.loop import save
from rbtool.training.run import promote
from scripts.fault_campaign.clock import ENV_ID, check_rows
from scripts.fault_campaign.scenarios.base import OUT, Scenario, read_rows, require_strict, succeed

_UPDATES, _EVERY, _OLD_SEED, _SEED = 12, 4, 1, 2
_WARM_UP, _FRAMES_PER_UPDATE = 40, 5
_ONLINE = (
    f"mode=online agent=dqn collector.init_random_frames={_WARM_UP} collector.frames_per_batch=10 "
    f"train.updates_per_frame={1 / _FRAMES_PER_UPDATE}"
)


@dataclass
class Train(Scenario):
    name: str
    is_online: bool = False
    overwrite: bool = False

    family = "checkpoints"
    saves = (save, promote)

    def prepare(self) -> None:
        if not self.is_online:
            succeed(f"collect env.id={ENV_ID} collector.total_frames=140 out=data")
        if self.overwrite:
            succeed(self._line(_OLD_SEED))
            self._old = _outcome(OUT)

    def act(self) -> int:
        return run(self._line(_SEED, self.overwrite).split())

    def remember(self) -> None:
        self._whole = _outcome(OUT)

    def progress(self) -> int:
        folder = _resumable()
        if folder is None or not (folder / CHECKPOINT_FILE).exists():
            return 0
        return Checkpoint.load(folder).step

    def check(self, saves: int, is_finished: bool) -> None:
        updates = self.progress()
        assert updates >= min(saves * _EVERY, _UPDATES), f"{updates} updates are saved"
        if self.overwrite and updates < _UPDATES:
            assert _outcome(OUT) == self._old, "the earlier run was changed too soon"
        for folder in (OUT, OUT / REPLACEMENT_FOLDER):
            for which, file in POLICY_FILES.items():
                if (folder / file).exists():
                    assert load_policy(folder, which)([0.0, 0.0, 0.0]) in (0, 1)
        if self.is_online and updates:
            assert sum(map(len, _replay(_resumable()).values())) >= _frames_for(updates)
        if is_finished:
            self._require_finished()

    def go_on(self) -> None:
        folder = _resumable()
        saved = _replay(folder)
        if folder is None:  # It had not begun.
            succeed(self._line(_SEED, overwrite=True))
        else:
            succeed(f"train --resume {folder}")
        self._require_finished()
        assert saved.items() <= _replay(OUT).items(), "saved steps were lost"

    def _require_finished(self) -> None:
        record, outcome = json.loads((OUT / RUN_FILE).read_text()), _outcome(OUT)
        assert (record["status"], record["updates"]) == ("finished", _UPDATES)
        assert saved_config(OUT)["seed"] == _SEED
        # An online run resumes in new episodes, and so learns other weights.
        for name in ("logged",) if self.is_online else outcome:
            assert outcome[name] == self._whole[name], f"its {name} differ from an unbroken run's"
        if self.is_online:
            assert sum(map(len, _replay(OUT).values())) == _frames_for(_UPDATES)

    def _line(self, seed: int, overwrite: bool = False) -> str:
        return (
            f"train {_ONLINE if self.is_online else 'data=data'} env.id={ENV_ID} out={OUT} "
            f"seed={seed} overwrite={overwrite} sampler=prioritized agent.hidden_sizes=[8] "
            f"train.steps={_UPDATES} train.checkpoint_every={_EVERY} train.batch_size=16 "
            "train.log_every=2 train.eval_every=6 train.eval_episodes=1 device=cpu"
        )


def _resumable() -> Path | None:
    for folder in (OUT / REPLACEMENT_FOLDER, OUT):
        if (folder / CONFIG_FILE).exists() and saved_config(folder)["seed"] == _SEED:
            return folder
    return None


def _replay(run: Path | None) -> dict[int, range]:
    if run is None or not (run / REPLAY_FOLDER / MANIFEST_FILE).exists():
        return {}
    require_strict(run / REPLAY_FOLDER)
    return check_rows(read_rows(run / REPLAY_FOLDER))


def _frames_for(updates: int) -> int:
    return _WARM_UP + updates * _FRAMES_PER_UPDATE


def _outcome(run: Path) -> dict[str, object]:
    rows = read_metrics(run / METRICS_FILE)
    return {
        "logged": [(row["step"], bool(row["eval_return"])) for row in rows],
        "metrics": [(row["td_loss"], row["eval_return"]) for row in rows],
        **{
            f"{which} weights": [w.tolist() for w in load_policy(run, which).state_dict().values()]
            for which in POLICY_FILES
        },
    }


SCENARIOS = [
    Train("train-offline"),
    Train("train-online", is_online=True),
    Train("train-overwrite", overwrite=True),
    Train("train-online-overwrite", is_online=True, overwrite=True),
]

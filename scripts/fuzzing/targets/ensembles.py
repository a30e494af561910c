"""Saved ensembles: the top manifest, and the members' saves."""

from pathlib import Path

import rbtool
from rbtool.buffers.trees import steps_to_tensordict
from scripts.fuzzing.cases import Case
from scripts.fuzzing.samples import make_steps
from scripts.fuzzing.targets.buffers import change_save, exercise


def samples(folder: Path) -> list[Path]:
    choices = {"weighted": {"p": [1, 3], "num_buffer_sampled": 2}, "all": {"sample_from_all": True}}
    for name, choice in choices.items():
        _ensemble(**choice).dumps(folder / name)
    return [folder / name for name in choices]


def change(case: Case) -> None:
    members = sorted(case.folder.glob("members-*/*"))
    change_save(case, case.random.choice([case.folder, case.random.choice(members)]))


def use(case: Case) -> None:
    with case.using("loads"):
        (ensemble := _ensemble()).loads(case.folder)
        ensemble.sample(8)
    with case.using("load, sample and append"):
        ensemble = rbtool.ReplayBufferEnsemble.load(case.folder)
        ensemble.sample(8)
        for member in ensemble.members:
            exercise(member, "plain")
        ensemble.dumps(case.folder)
        again = rbtool.ReplayBufferEnsemble.load(case.folder)
        case.require(len(again) == len(ensemble), "Rows were lost.")


def _ensemble(**choice: object) -> rbtool.ReplayBufferEnsemble:
    members = [
        rbtool.ReplayBuffer(storage=rbtool.LazyTensorStorage(20), sampler=sampler)
        for sampler in (rbtool.RandomSampler(), rbtool.PrioritizedSampler())
    ]
    for member in members:
        member.extend(steps_to_tensordict(make_steps(0, 24)))
    return rbtool.ReplayBufferEnsemble(*members, **choice, batch_size=8, seed=0)

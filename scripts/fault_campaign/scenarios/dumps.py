"""Scenarios in which a buffer `dumps`, and is compared with a twin that was never saved."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rbtool import (
    CompressedStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
)
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.cli.output import report_error
from rbtool.data.disk.manifest import read_manifest
from scripts.fault_campaign.clock import check_rows, stream_steps
from scripts.fault_campaign.scenarios.base import OUT, Scenario, read_rows, require_strict

AnyBuffer = ReplayBuffer | ReplayBufferEnsemble
_ROWS = 60
"""How many rows are added before each save."""


@dataclass
class Dumps(Scenario):
    name: str
    build: Callable[[], AnyBuffer]
    rounds: int
    pixels: bool = False

    family = "dumps"
    saves = (ReplayBuffer.dumps, ReplayBufferEnsemble.dumps)

    def prepare(self) -> None:
        self._twin(0).dumps(OUT)

    def act(self) -> int:
        try:
            buffer = self._load()
            for number in range(1, self.rounds + 1):
                self._use(buffer, number)
                buffer.dumps(OUT)
        except Exception as error:
            return report_error(error)
        return 0

    def progress(self) -> int:
        return int(_members(self._load())[0].write_count) // _ROWS - 1

    def check(self, saves: int, is_finished: bool) -> None:
        done = self.progress()
        assert done in ([self.rounds] if is_finished else [saves, saves + 1]), f"{done} rounds"
        loaded, twin = self._load(), self._twin(done)
        for folder, member in zip(_member_folders(), _members(twin), strict=True):
            require_strict(folder)
            (span,) = check_rows(read_rows(folder)).values()
            assert (len(span), span.stop) == (len(member), (done + 1) * _ROWS)
        assert (loaded.sample() == twin.sample()).all(), "it samples unlike its twin"

    def go_on(self) -> None:
        buffer, done = self._load(), self.progress()
        self._use(buffer, done + 1)
        buffer.dumps(OUT)
        assert self.progress() == done + 1
        self.check(done + 1, is_finished=False)

    def _load(self) -> AnyBuffer:
        return type(self.build()).load(OUT)

    def _twin(self, rounds: int) -> AnyBuffer:
        buffer = self.build()
        for number in range(rounds + 1):
            self._use(buffer, number)
        return buffer

    def _use(self, buffer: AnyBuffer, number: int) -> None:
        for stream, member in enumerate(_members(buffer)):
            steps = stream_steps(stream, number * _ROWS, (number + 1) * _ROWS, self.pixels)
            member.extend(steps_to_tensordict(steps))
            batch = member.sample(8)
            if isinstance(member.sampler, PrioritizedSampler):
                member.update_priority(batch["index"], torch.arange(8.0) + number)


def _members(buffer: AnyBuffer) -> list[ReplayBuffer]:
    return buffer.members if isinstance(buffer, ReplayBufferEnsemble) else [buffer]


def _member_folders() -> list[Path]:
    members = read_manifest(OUT).buffer.get("members")
    return sorted((OUT / members["folder"]).iterdir()) if members else [OUT]


def _prioritized_ring() -> ReplayBuffer:
    """Its first save adds rows, and its second starts a new generation."""
    storage, sampler = LazyTensorStorage(80), PrioritizedSampler(alpha=0.6, beta=0.4)
    return ReplayBuffer(storage=storage, sampler=sampler, batch_size=16, seed=0)


def _compressed_ring() -> ReplayBuffer:
    return ReplayBuffer(storage=CompressedStorage(80), batch_size=16, seed=0)


def _ensemble() -> ReplayBufferEnsemble:
    return ReplayBufferEnsemble(_prioritized_ring(), _prioritized_ring(), batch_size=16, seed=0)


SCENARIOS = [
    Dumps("dumps-prioritized", _prioritized_ring, rounds=2),
    Dumps("dumps-compressed", _compressed_ring, rounds=2, pixels=True),
    Dumps("dumps-ensemble", _ensemble, rounds=1),
]

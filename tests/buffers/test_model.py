"""Random histories of a buffer, against a plain list."""

import pickle
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rbtool
from tests.helpers import steps_of

SLICE = 3


class Model(RuleBasedStateMachine):
    """Several buffers share one storage. `self.rows` holds its rows, oldest first."""

    @initialize(
        storage=st.sampled_from([rbtool.LazyTensorStorage, rbtool.ListStorage]),
        capacity=st.none() | st.integers(1, 12),
    )
    def start(self, storage, capacity):
        self.capacity, self.rows, self.written = capacity, [], 0
        self.folder = tempfile.TemporaryDirectory()
        storage = storage(capacity)
        samplers = {
            "prioritized": rbtool.PrioritizedSampler(alpha=1, beta=1),
            "strict": rbtool.SliceSampler(slice_len=SLICE),
            "loose": rbtool.PrioritizedSliceSampler(alpha=0, slice_len=SLICE, strict_length=False),
            "passes": rbtool.SliceSamplerWithoutReplacement(slice_len=SLICE),
        }
        self.buffers = {
            name: rbtool.ReplayBuffer(storage=storage, sampler=sampler, seed=0)
            for name, sampler in samplers.items()
        }
        self.buffers["n_step"] = rbtool.ReplayBuffer(
            storage=storage, n_step=SLICE, gamma=0.5, seed=0
        )
        self.highest, self.old_sample = 0.0, None

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    @property
    def main(self):
        return self.buffers["prioritized"]

    def new_rows(self, steps):
        ends = [position for position, (_, end) in enumerate(steps) if end]
        batch = steps_of([episode for episode, _ in steps], ends, start=self.written)
        self.highest = self.highest or 1.0
        rows = [
            {"n": self.written + position, "id": episode, "end": end, "priority": self.highest}
            for position, (episode, end) in enumerate(steps)
        ]
        self.written += len(steps)
        return batch, rows

    step = st.tuples(st.integers(0, 2), st.sampled_from([False, False, False, True]))

    @rule(
        steps=st.lists(step, min_size=1, max_size=14), writer=st.sampled_from(["strict", "n_step"])
    )
    def extend(self, steps, writer):
        batch, rows = self.new_rows(steps)
        slots = self.buffers[writer].extend(batch).tolist()
        self.rows += [row | {"slot": slot} for row, slot in zip(rows, slots, strict=True)]
        self.rows = self.rows[-(self.capacity or len(self.rows)) :]

    @precondition(lambda self: self.rows)
    @rule(position=st.integers(0, 100), step=st.none() | step)
    def assign(self, position, step):
        old = self.rows[position % len(self.rows)]
        batch, (row,) = self.new_rows([step or (old["id"], old["end"])])
        self.main[old["slot"]] = batch[0]
        old |= row

    @precondition(lambda self: self.rows)
    @rule(scale=st.sampled_from([1e-3, 1, 1e3]))
    def update_from_an_earlier_sample(self, scale):
        sample, self.old_sample = self.old_sample, self.main.sample(5)
        if sample is not None:
            self.main.update_priority(sample, (sample["n"].double() + 1) * scale)
            for row in self.rows:
                if row["n"] in sample["n"]:
                    row["priority"] = (row["n"] + 1) * scale
                    self.highest = max(self.highest, row["priority"])

    @rule()
    def save_and_load(self):
        self.main.dumps(self.folder.name)
        self.main.loads(self.folder.name)

    @rule()
    def pickle(self):
        self.buffers = pickle.loads(pickle.dumps(self.buffers))

    @precondition(lambda self: len(self.rows) > 5)
    @rule()
    def empty(self):
        self.main.empty()
        self.rows, self.highest = [], 0.0

    def episodes(self):
        found, unfinished = [], {}
        for row in self.rows:
            if row["id"] not in unfinished:
                found.append(unfinished.setdefault(row["id"], []))
            unfinished[row["id"]].append(row["n"])
            if row["end"]:
                del unfinished[row["id"]]
        return found

    def drawn_slices(self, name, count):
        sample = self.buffers[name].sample(SLICE * count)
        return {
            tuple(n[mask].tolist()) for n, mask in zip(sample["n"], sample["mask"], strict=True)
        }

    @precondition(lambda self: self.rows)
    @invariant()
    def rows_and_priorities_agree(self):
        by_slot = sorted(self.rows, key=lambda row: row["slot"])
        assert self.main["n"].tolist() == [row["n"] for row in by_slot]
        priorities = torch.tensor([row["priority"] for row in by_slot], dtype=torch.float64)
        torch.testing.assert_close(self.main.sampler.priorities, priorities)
        sample = self.main.sample(8)
        expected = priorities.min() / priorities[sample["index"]]
        torch.testing.assert_close(sample["priority_weight"], expected.float(), rtol=1e-4, atol=0)

    @precondition(lambda self: self.rows)
    @invariant()
    def slices_agree(self):
        episodes = self.episodes()
        whole = {tuple(e[i : i + SLICE]) for e in episodes for i in range(len(e) - SLICE + 1)}
        short = {tuple(episode) for episode in episodes if len(episode) < SLICE}
        assert self.drawn_slices("loose", 4) <= whole | short
        for name, expected in {"loose": whole | short, "strict": whole}.items():
            if expected:
                self.drawn_slices(name, 1)
                starts = np.flatnonzero(self.buffers[name].sampler._tree.weights)
                assert set(self.main[starts]["n"].tolist()) == {numbers[0] for numbers in expected}
        for name in ("strict", "passes"):
            if whole:
                assert self.drawn_slices(name, 2) <= whole
            else:
                with pytest.raises(rbtool.InputError, match="No episode"):
                    self.drawn_slices(name, 2)

    @precondition(lambda self: self.rows)
    @invariant()
    def n_step_agrees(self):
        ahead = {e[i]: e[i : i + SLICE] for e in self.episodes() for i in range(len(e))}
        sample = self.buffers["n_step"].sample(6)
        windows = [ahead[n] for n in sample["n"].tolist()]
        assert sample["next", "observation"][:, 0].tolist() == [w[-1] + 0.5 for w in windows]
        assert sample["next", "reward"][:, 0].tolist() == [2 - 2 * 0.5 ** len(w) for w in windows]


@pytest.mark.parametrize("histories", [5, pytest.param(100, marks=pytest.mark.campaign)])
def test_random_histories_agree_with_a_list(histories):
    limits = settings(
        max_examples=histories,
        stateful_step_count=20,
        deadline=None,
        derandomize=True,
        database=None,
    )
    run_state_machine_as_test(Model, settings=limits)

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rbtool.data import values
from rbtool.errors import InputError
from rbtool.training.attributes import Attributes
from rbtool.training.checkpoint import _with_tensors, _without_tensors


class Agent:
    def __init__(self, lr=0.1, noise=1.0, pin=1234):
        self.noise, self.pin, self.half_rate = noise, pin, lr / 2
        self.policy = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.counts, self.recent, self.losses = {"updates": 0}, deque(maxlen=2), []
        self.total = np.zeros(2)
        self.new, self.old = np.random.default_rng(0), np.random.RandomState(0)
        self.plain = random.Random(0)

    def update(self):
        loss = self.policy(torch.ones(1)).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.noise *= 0.5
        self.counts["updates"] += 1
        self.recent.append(self.counts["updates"])
        self.losses.append(loss.detach())
        self.total += self.new.random() + self.old.random() + self.plain.random()

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]


def after_two_updates():
    """Return an agent, and its state as a checkpoint gives it back."""
    agent, tensors = Agent(), {}
    attributes = Attributes(agent)
    agent.update(), agent.update()
    text = values.to_text(_without_tensors(attributes.state_dict(), "", tensors))
    assert "1234" not in text
    return agent, _with_tensors(values.from_text(text), tensors)


def going_on(state, as_new_run=False, **options):
    agent = Agent(**options)
    attributes = Attributes(agent)
    attributes.load_state_dict(attributes.to_go_on_from(state, as_new_run))
    return agent


def test_decays_counts_arrays_and_generators_carry_on():
    first, state = after_two_updates()
    second = going_on(state)
    first.update(), second.update()
    assert (second.noise, second.rate, second.counts) == (0.125, 0.0125, {"updates": 3})
    assert list(second.recent) == [2, 3] and second.losses == first.losses
    assert second.total.tolist() == first.total.tolist()
    assert second.policy.weight.item() == first.policy.weight.item()


def test_changed_options_win_over_the_saved_state():
    resumed = going_on(after_two_updates()[1], lr=0.02, noise=3.0)
    assert (resumed.rate, resumed.half_rate, resumed.noise) == pytest.approx((0.005, 0.01, 3.0))
    assert resumed.schedule.last_epoch == 2 and len(resumed.optimizer.state) == 2


def test_a_new_run_takes_the_weights_and_starts_its_schedule_again():
    first, state = after_two_updates()
    second = going_on(state, as_new_run=True)
    assert second.policy.weight.item() == first.policy.weight.item()
    assert (second.rate, second.schedule.last_epoch) == (0.1, 0)


def test_state_that_cannot_be_saved_or_restored_is_named(caplog):
    agent = SimpleNamespace(helper=SimpleNamespace(network=nn.Linear(1, 1)), later=None)
    attributes = Attributes(agent)
    assert "helper" not in attributes.state_dict() | attributes.state_dict()
    assert caplog.text.count("cannot hold SimpleNamespace.helper") == 1
    with pytest.raises(InputError, match="'later', which the constructor does not make"):
        attributes.load_state_dict({"later": nn.Linear(1, 1).state_dict()})
